"""Runs with a folder, and jobs that the ranks disagree on."""

import shutil
import warnings

import numpy as np
import onnx

import onward
from onward import nn, optim
from onward.runtime import current_world
from onward.training.checkpoint.files import Checkpoints
from tests.training.ranks.scenarios import batches, deep

X, Y, _ = next(batches((8,), [(22, 0, 0)]))
ON_CPU = {"device": "cpu", "target": "portable"}


def fitted(option, out, **plan):
    onward.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(8), deep(0.2))
    trainer = onward.Trainer(model, "cross_entropy", optim.SGD(0.01, 0.9), dist_option=option, **ON_CPU)
    with warnings.catch_warnings(action="ignore", category=onward.OnwardWarning):
        trainer.fit((X, Y), plan.pop("epochs", 1), 2, out=out, verbose=False, **plan)
    return trainer


def resumed(option, folder):
    """The weights of an unbroken run, and of one that is resumed from the middle of its epoch."""
    save = Checkpoints.save

    def keep_the_second(self, facts, parts):
        save(self, facts, parts)
        if facts["progress"]["updates"] == 2:
            shutil.copytree(folder / option, folder / f"{option}-broken")

    Checkpoints.save = keep_the_second
    unbroken = fitted(option, folder / option, checkpoint_every=0).model.state_dict()
    Checkpoints.save = save
    again = fitted(option, folder / f"{option}-broken", resume=True).model.state_dict()
    return {f"unbroken/{k}": v for k, v in unbroken.items()} | {f"resumed/{k}": v for k, v in again.items()}


def reported(folder):
    """The held-out rows do not divide among the ranks."""
    model = fitted("fp32", folder / "reported", val=(X[:15], Y[:15])).model
    return {"wanted": Y[:15], "chosen": model(X[:15]).argmax(axis=1)}


def exported_without_flush(folder):
    model = deep()
    trainer = onward.Trainer(model, "cross_entropy", optim.SGD(0.1), dist_option="partialUpdate", **ON_CPU)
    rank = trainer.global_rank
    trainer.step(X[2 * rank : 2 * rank + 2], Y[2 * rank : 2 * rank + 2])
    before, path = model.state_dict()["0.weight"], folder / f"exported{rank}.onnx"
    onward.export(model, path)
    stored = (
        {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer} if not rank else {}
    )
    return {"before": before, "stored": stored.get("0.weight", 0), "written": np.array(path.exists())}


def refusals():
    rank = current_world().global_rank

    def trainer(width=3, lr=0.1, **settings):
        return onward.Trainer(nn.Linear(8, width), "cross_entropy", optim.SGD(lr), **ON_CPU, **settings)

    def change_the_rate():
        running = trainer()
        running.optimizer.lr += rank
        running.step(X[:2], Y[:2])

    def freeze_the_bias():
        running = trainer()
        if rank:
            running.model.freeze("bias")
        running.step(X[:2], Y[:2])

    jobs = {
        "shape": lambda: trainer(3 + rank),
        "option": lambda: trainer(dist_option="fp16" if rank else "fp32"),
        "optimizer": lambda: trainer(lr=0.1 + rank),
        "data": lambda: trainer().fit((X + rank, Y), verbose=False),
        "epochs": lambda: trainer().fit((X, Y), 1 + rank, verbose=False),
        "evaluation": lambda: trainer().evaluate((X[rank:], Y[rank:])),
        "loader": lambda: trainer().fit([(X[:4], np.roll([0, 1, 2, 2], rank))] * 3, verbose=False),
        "rate": change_the_rate,
        "frozen": freeze_the_bias,
        "diverging": lambda: trainer(lr=1e38).fit((X * 100, Y), 2, 8, verbose=False),
    }
    return {name: np.array(_message(job)) for name, job in jobs.items()}


def _message(job):
    try:
        job()
    except onward.OnwardError as error:
        return str(error)
    return "no error"
