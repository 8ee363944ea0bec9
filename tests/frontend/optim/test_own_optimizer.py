"""An optimizer that a user writes."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import onward
from onward import optim
from tests.training.small import assert_same_weights, make_trainer, rows


class Adamax(optim.Optimizer):
    def __init__(self, lr, betas=(0.9, 0.999), **common):
        super().__init__(lr, **common)
        self.betas = betas

    def init(self, weight):
        return {"step": 0, "mean": onward.zeros_like(weight), "peak": onward.zeros_like(weight)}

    def update(self, weight, grad, state):
        first, second = self.betas
        state["step"] += 1
        state["mean"] = first * state["mean"] + (1 - first) * grad
        state["peak"] = (second * state["peak"]).maximum(grad.abs() + 1e-8)
        return weight - self.lr / (1 - first ** state["step"]) * state["mean"] / state["peak"]


@dataclass
class Anchored(optim.Optimizer):
    """SGD that is pulled back to the first weights, so its state does not start at zero."""

    pull: float = 0.5

    def init(self, weight):
        return {"anchor": weight}

    def update(self, weight, grad, state):
        return weight - self.lr * (grad + self.pull * (weight - state["anchor"]))


def twin_of(model):
    layers = torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Linear(8, 3)
    twin = torch.nn.Sequential(*layers)
    twin.load_state_dict({name: torch.tensor(array) for name, array in model.state_dict().items()})
    return twin


def assert_like(model, twin):
    for name, array in model.state_dict().items():
        np.testing.assert_allclose(array, twin.state_dict()[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"graph": False}, {"accumulate": 2}], ids=str)
def test_it_follows_pytorch_with_groups_clipping_and_a_schedule(options):
    groups, schedule = {"3": {"lr": 0.02, "betas": (0.5, 0.9)}}, optim.ExponentialDecay(0.8)
    trainer = make_trainer(optimizer=Adamax(0.01, groups=groups, clip_norm=0.1, schedule=schedule), **options)
    twin, (x, y) = twin_of(trainer.model), rows(16)
    theirs = [{"params": twin[0].parameters()}, {"params": twin[3].parameters(), **groups["3"]}]
    optimizer = torch.optim.Adamax(theirs, 0.01)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(4):
        for part in np.split(np.arange(16), options.get("accumulate", 1)):
            trainer.step(x[part], y[part])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(y)).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        optimizer.step()
        decay.step()
    assert_like(trainer.model, twin)


def test_state_may_start_from_the_weight_and_a_setting_may_change():
    trainer, (x, y) = make_trainer(optimizer=Anchored(0.5)), rows(16)
    twin, first = twin_of(trainer.model), twin_of(trainer.model)
    for pull in (0.5, 0.5, 2.0):
        trainer.optimizer.pull = pull
        trainer.step(x, y)
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(y))
        gradients = torch.autograd.grad(loss, list(twin.parameters()))
        for weight, anchor, g in zip(twin.parameters(), first.parameters(), gradients, strict=True):
            weight.data -= 0.5 * (g + pull * (weight.data - anchor.data))
    assert_like(trainer.model, twin)


@pytest.mark.parametrize("kind", [Adamax, Anchored])
def test_a_resumed_run_has_its_state(kind, tmp_path):
    plain, stopped, resumed = (make_trainer(optimizer=kind(0.05)) for _ in range(3))
    plain.fit(rows(), 3, 25, verbose=False)
    stopped.fit(rows(), 1, 25, out=tmp_path, verbose=False)
    resumed.fit(rows(), 3, 25, out=tmp_path, resume=True, verbose=False)
    assert_same_weights(plain, resumed)


def counts_in_python(self, weight, grad, state):
    self.steps = 1
    return weight


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self: None}, "has no `update"),
        ({"update": lambda self, w, g, state: None}, "The new weight that Own.update returns"),
        ({"update": lambda self, w, g, state: w.sum()}, "The new weight that Own.update returns"),
        ({"update": lambda self, w, g, state: state.setdefault("mean", g)}, "whether 'mean' is state"),
        ({"update": lambda self, w, g, state: w + onward.randn_like(w)}, "cannot draw random numbers"),
        ({"update": counts_in_python}, "Keep what changes in `state`"),
        ({"init": lambda self, w: [w]}, "must return a dict"),
    ],
)
def test_a_mistake_is_named(members, message):
    with pytest.raises(onward.OnwardError, match=message):
        make_trainer(optimizer=type("Own", (optim.Optimizer,), members)(0.1)).step(*rows(4))
