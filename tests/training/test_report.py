import json
import math
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import onward
from onward import nn, optim
from onward.cli import main
from onward.data import DataInfo, Dataset, Samples
from onward.training import evaluation
from onward.training.checkpoint.run_folder import RunFolder
from onward.training.plan import Plan
from onward.training.progress import Progress
from onward.training.report import Report
from onward.training.report.subject import Subject
from tests.training.report_page import Page, counted
from tests.training.small import make_trainer, rows

X, Y = rows(70, seed=1)


def fit(out, epochs=2, trainer=None, data=None, **options):
    trainer = trainer or make_trainer()
    trainer.fit(data or rows(), epochs, 10, out=out, verbose=False, **{"val": (X, Y), **options})
    return trainer


def linear(outputs, loss):
    onward.manual_seed(0)
    return onward.Trainer(nn.Linear(6, outputs), loss, optim.SGD(0.1))


@pytest.mark.parametrize("graph", [True, False])
def test_the_report_shows_the_last_epoch_and_needs_nothing_else(tmp_path, graph):
    trainer = fit(tmp_path, trainer=make_trainer(graph=graph))
    page = Page(tmp_path)
    assert page.headings == ["Loss", "Accuracy", "Confusion matrix", "Settings", "Epochs"]
    assert page.matrix == counted(Y, trainer.model(X).argmax(axis=1))
    assert f"held-out accuracy {trainer.evaluate((X, Y)).accuracy:.2%}" in page.text
    assert "Finished after 2 epochs" in page.text
    assert "learning rate 0.1 momentum 0.9" in page.text
    assert not any(word in page.source for word in ("<script", "<link", "src=", "href=", "url(", "//"))


def test_the_matrix_is_that_of_the_kept_weights_also_after_a_resume(tmp_path):
    wrong = (Y + 1) % 3
    for epochs in (2, 4, 4):
        (tmp_path / "report.html").unlink(missing_ok=True)
        trainer = fit(tmp_path, epochs, val=(X, wrong), keep_best=True, resume=True)
        page = Page(tmp_path)
        assert page.matrix == counted(wrong, trainer.model(X).argmax(axis=1))
        assert "after epoch 1." in page.text
        assert [row[0] for row in page.table("Epochs")] == ["1, kept", "2", "3", "4"][:epochs]


def test_an_early_stop_is_told(tmp_path):
    fit(tmp_path, 9, val=(X, (Y + 1) % 3), patience=1)
    assert "Stopped early after 2 of 9 epochs" in Page(tmp_path).text


def test_ignored_labels_are_not_counted_and_many_batches_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_PENDING", 30)
    trainer = make_trainer(loss=nn.CrossEntropyLoss(ignore_index=1))
    fit(tmp_path, 1, trainer, val=[(X[i : i + 10], Y[i : i + 10]) for i in range(0, 70, 10)])
    assert Page(tmp_path).matrix == counted(Y[Y != 1], trainer.model(X).argmax(axis=1)[Y != 1])


def test_class_probabilities_and_one_score_have_a_matrix(tmp_path):
    soft = (X, np.eye(3, dtype=np.float32)[Y])
    trainer = fit(tmp_path / "soft", 1, data=soft, val=soft)
    assert Page(tmp_path / "soft").matrix == counted(Y, trainer.model(X).argmax(axis=1))
    binary = (X, (Y == 0).astype(np.float32))
    trainer = fit(tmp_path / "binary", 1, linear(1, "bce"), binary, val=binary)
    assert Page(tmp_path / "binary").matrix == counted(Y == 0, trainer.model(X) > 0)


def test_many_classes_get_a_picture_and_lists(tmp_path):
    data = (np.tile(X, (20, 1)), np.r_[np.arange(1000), np.full(400, 777)])
    trainer = fit(tmp_path, 1, linear(1000, "cross_entropy"), (X, Y), val=data)
    page = Page(tmp_path)
    wrong = {k: n for k, n in counted(data[1], trainer.model(data[0]).argmax(axis=1)).items() if k[0] != k[1]}
    wanted, chosen, count = page.table("Most frequent mistakes")[0]
    assert wrong[wanted, chosen] == int(count) == max(wrong.values())
    assert page.table("Hardest classes")[0] == ["777", "401", "0.0%"]
    assert "1,000 classes occur, and a square pools 10" in page.text
    assert len(page.source) < 100_000


def test_what_does_not_apply_is_left_out(tmp_path):
    fit(tmp_path / "regression", 1, linear(6, "mse"), (X, X), val=(X, X))
    assert Page(tmp_path / "regression").headings == ["Loss", "Settings", "Epochs"]
    several = (X, (X > 0).astype(np.float32))
    fit(tmp_path / "several", 1, linear(6, "bce"), several, val=several)
    assert Page(tmp_path / "several").headings == ["Loss", "Accuracy", "Settings", "Epochs"]
    fit(tmp_path / "alone", 1, val=None)
    assert Page(tmp_path / "alone").headings == ["Loss", "Accuracy", "No held-out rows", "Settings", "Epochs"]


def test_the_users_text_stays_text(tmp_path):
    names = ("<script>alert(1)</script>", '" onclick="x', "a &amp; b \N{SNOWMAN}")
    samples = Samples({"x": X}, Y)
    data = Dataset("</style><b>\x1b\udc80", samples, samples, DataInfo("array", (6,), 3, names))
    trainer = fit(tmp_path / "<i>&", 1, data=data, val=None)
    page = Page(tmp_path / "<i>&")
    assert page.matrix == counted(Y, trainer.model(X).argmax(axis=1), names.__getitem__)
    assert "<i>& Sequential on </style><b>\\x1b?" in page.text
    assert not any(markup in page.source for markup in ("<script", "<b>", "<i>", '" onclick'))


@pytest.mark.parametrize(
    "values", [[0.0], [1.0, 1.0], [-3.0, 2.0], [1e38, 1e-38], [math.inf, 0.5, math.nan], [*range(2000)]]
)
def test_any_losses_are_drawn_inside_the_frame(tmp_path, values):
    rest = {"train_accuracy": None, "val_loss": None, "val_accuracy": None, "seconds": 1}
    history = [{"epoch": i, "train_loss": v, **rest} for i, v in enumerate(values, 1)]
    plan = Plan(len(history), 1, True, False, 0, None, False, None)
    Report(RunFolder(tmp_path), Subject("run", "", {}, [], None), plan).write(Progress(history=history))
    line = Page(tmp_path).body.find(".//g[@class='train']/path").get("d")
    points = np.array(line.removeprefix("M").split(), float).reshape(-1, 2)
    assert len(points) == np.isfinite(values).sum()
    assert ((points >= 0) & (points <= (480, 260))).all()


def test_a_foreign_report_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(onward.OnwardError, match=r"report.html.*would overwrite"):
        fit(tmp_path)


def test_tensorboard_reads_each_epoch_once_after_resuming(tmp_path):
    for flags in ("--epochs 1", "--epochs 2 --tensorboard", "--epochs 3 --tensorboard"):
        with pytest.raises(SystemExit, match="0"):
            main([*f"train mlp digits --limit 64 --resume -q {flags} --out".split(), str(tmp_path)])
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    history = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for key in history[0].keys() - {"epoch"}:
        scalars = events.Scalars("/".join(reversed(key.split("_"))))
        assert [scalar.step for scalar in scalars] == [1, 2, 3]
        assert [scalar.value for scalar in scalars] == pytest.approx([metrics[key] for metrics in history])


def test_tensorboard_needs_its_extra_and_a_folder(tmp_path, monkeypatch):
    with pytest.raises(onward.OnwardError, match="`tensorboard` needs `out`"):
        fit(None, tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(onward.OnwardError, match=r"pip install 'onward\[tensorboard\]'"):
        fit(tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()
