"""Callbacks, the gradient norm, and the moving average of the weights."""

import numpy as np
import pytest
import torch

import onward
from tests.frontend.imported.files_and_runs import close, dense, normal

X, Y = normal(12, 6), np.arange(12) % 3


def new_trainer(**options):
    optimizer = onward.optim.SGD(0.1, momentum=0.9, schedule=lambda update: 0.9**update, clip_norm=0.5)
    return onward.Trainer(onward.load(dense()), "cross_entropy", optimizer, **options)


def fit(trainer, epochs=2, **options):
    return trainer.fit((X, Y), epochs, 4, val=(X, Y), shuffle=False, verbose=False, **options)


class Recorder(onward.Callback):
    def __init__(self):
        self.updates, self.epochs = [], []

    def after_update(self, event):
        self.updates.append(event)

    def after_epoch(self, event):
        self.epochs.append(event)


def test_a_callback_sees_the_loss_the_rate_and_the_norm_before_clipping():
    trainer, seen = new_trainer(accumulate=2), Recorder()
    w = {name: torch.tensor(a, requires_grad=True) for name, a in trainer.model.state_dict().items()}
    hidden = torch.tanh(torch.tensor(X[:8]) @ w["body.weight"].T + w["body.bias"])
    loss = torch.nn.functional.cross_entropy(hidden @ w["fc.weight"].T + w["fc.bias"], torch.tensor(Y[:8]))
    loss.backward()
    history = fit(trainer, callbacks=[seen])
    assert [(event.epoch, event.step) for event in seen.updates] == [(1, 1), (1, 2), (2, 3), (2, 4)]
    close([event.lr for event in seen.updates], 0.1 * 0.9 ** np.arange(4))
    close(seen.updates[0].loss, loss.item())
    close(seen.updates[0].grad_norm, torch.nn.utils.get_total_norm([each.grad for each in w.values()]))
    assert [event.metrics for event in seen.epochs] == history


def test_the_norm_is_measured_after_steps_without_it():
    trainer, seen = new_trainer(), Recorder()
    fit(trainer)
    fit(trainer, callbacks=seen)
    assert len({event.grad_norm for event in seen.updates}) == 6


@pytest.mark.parametrize("ema", [None, 0.5])
@pytest.mark.parametrize("stops", [lambda e: e.step == 2, lambda e: e.metrics])
def test_a_run_that_a_callback_stops_can_be_resumed(tmp_path, stops, ema):
    whole, resumed = new_trainer(ema=ema), new_trainer(ema=ema)
    fit(whole)
    assert len(fit(new_trainer(ema=ema), out=tmp_path, callbacks=lambda e: stops(e) and e.stop())) < 2
    assert (tmp_path / "model.onnx").exists()
    fit(resumed, out=tmp_path, resume=True)
    close(resumed.model(X), whole.model(X))


def test_the_average_is_scored_and_delivered_and_leaves_training_alone(tmp_path):
    plain, stepped, fitted, average = new_trainer(), new_trainer(ema=0.25), new_trainer(ema=0.25), 0
    for update, start in enumerate([0, 4, 8] * 2):
        for trainer in (plain, stepped):
            trainer.step(X[start : start + 4], Y[start : start + 4])
        average += (plain.model.state_dict()["fc.weight"] - average) * max(0.75, 10 / (10 + update))
    with stepped.averaged():
        close(stepped.model.state_dict()["fc.weight"], average)
        loss = stepped.evaluate((X, Y)).loss
    close(stepped.model(X), plain.model(X))
    close(fit(fitted, out=tmp_path, keep_best=True)[-1]["val_loss"], loss)
    close(onward.load(tmp_path).state_dict()["fc.weight"], average)


def test_mistakes_are_named():
    with pytest.raises(onward.OnwardError, match="between 0 and 1"):
        new_trainer(ema=1)
    with pytest.raises(onward.OnwardError, match="keeps no average"):
        new_trainer().averaged()
    with pytest.raises(onward.OnwardError, match="A callback is a function or an instance"):
        fit(new_trainer(), callbacks=[Recorder])
