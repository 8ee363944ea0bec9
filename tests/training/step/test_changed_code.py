"""A compiled program follows changes to the Python values that it was traced from."""

import copy
import gc
import weakref
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import onward
from onward import nn, optim
from onward.errors import OnwardWarning

X = np.ones((2, 1), np.float32)
FACTOR = 1.0
config = ModuleType("config")


class Times(nn.Module):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Chain(nn.Module):
    scale = 1

    def __init__(self):
        self.layers = [Times(2), nn.Identity(), Times(3)]
        self.named = {"blocks": [Times(5)]}
        self.options = SimpleNamespace(shifts=[0])
        self.history = []

    def forward(self, x):
        for layer in self.layers + self.named["blocks"]:
            x = layer(x)
        return self.finish(x)

    def finish(self, x):
        return x * self.scale + sum(self.options.shifts) + getattr(self.options, "extra", 0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: model.layers.pop(), 10),
        (lambda model: model.layers.append(model.layers[0]), 60),
        (lambda model: model.layers.__setitem__(1, nn.Tanh()), 15 * np.tanh(2)),
        (lambda model: model.named["blocks"].clear(), 6),
        (lambda model: model.named.update(blocks=model.layers), 36),
        (lambda model: model.options.shifts.append(1), 31),
        (lambda model: setattr(model.options, "extra", 2), 32),
        (lambda model: setattr(type(model), "scale", 2), 60),
    ],
)
def test_a_shape_that_was_seen_follows_the_model(change, expected):
    model = type("Own", (Chain,), {})()
    assert model(X)[0, 0] == 30
    change(model)
    assert model(X)[0, 0] == pytest.approx(expected)


def test_a_deleted_layer_is_gone():
    model = nn.Sequential(Times(2), Times(3))
    assert model(X)[0, 0] == 6
    delattr(model, "1")
    assert model(X)[0, 0] == 2


def scaled(output, target, factor=1.0):
    return output * factor


def in_closure():
    factor = 1.0

    def change():
        nonlocal factor
        factor = 3.0

    return lambda output, _: output * factor, change


def in_global():
    def helper(output):
        return output * FACTOR

    globals()["FACTOR"] = 1.0
    return lambda output, _: helper(output), lambda: globals().update(FACTOR=3.0)


def in_python_module():
    config.factor = 1.0
    return lambda output, _: output * config.factor, lambda: setattr(config, "factor", 3.0)


def in_default_dict():
    held = {"factor": 1.0}
    return lambda output, _, held=held: output * held["factor"], lambda: held.update(factor=3.0)


def in_array():
    factor = np.ones(1, np.float32)
    return lambda output, _: output * factor, lambda: factor.fill(3)


def in_partial():
    loss = partial(scaled)
    return loss, lambda: loss.keywords.update(factor=3.0)


def in_object(slots=False):
    @dataclass(slots=slots)
    class Loss:
        factor: float

        def __call__(self, output, target):
            return output * self.factor

    loss = Loss(1.0)
    return loss.__call__ if slots else loss, lambda: setattr(loss, "factor", 3.0)


def in_other_model():
    teacher = Times(nn.Parameter(np.ones(1))).freeze()
    return lambda output, _: teacher(output), lambda: teacher.load_state_dict({"factor": [3.0]})


@pytest.mark.parametrize(
    "make",
    [
        *(in_closure, in_global, in_python_module, in_default_dict, in_array, in_partial, in_object),
        *(partial(in_object, slots=True), in_other_model),
    ],
)
def test_steps_and_scores_follow_the_loss(make):
    loss, change = make()
    trainer = onward.Trainer(Times(nn.Parameter(np.ones(1))), loss, optim.SGD(0.0))
    assert [trainer.step(X, X), trainer.step(X, X), trainer.evaluate((X, X)).loss] == [1, 1, 1]
    change()
    assert [trainer.step(X, X), trainer.evaluate((X, X)).loss] == [3, 3]


def test_what_changes_no_result_compiles_nothing():
    traces, factor, buffer = [], 1.5, nn.Buffer(np.float32(1))

    def loss(output, _):
        traces.append(None)
        return output * factor * buffer

    model = Chain()
    model.layers[0].factor = nn.Parameter(np.full(1, 2.0))
    trainer = onward.Trainer(model, loss, optim.SGD(0.0))
    for step in range(1, 4):
        factor = float("1.5")
        buffer.assign(np.float32(step))
        model.history.append(trainer.step(X, X))
    assert (model.history, len(traces)) == ([45, 90, 135], 1)


def test_what_a_forward_changes_itself_compiles_nothing():
    traces, factors = [], [2.0]

    class Counted(Times):
        def forward(self, x):
            traces.append(None)
            return x * self.factor * factors[0]

    model = Counted(nn.Parameter(np.ones(1)))
    trainer = onward.Trainer(model, lambda output, _: output, optim.SGD(0.0))
    assert [(trainer.step(X, X), model(X)[0, 0]) for _ in range(3)] == [(2, 2)] * 3
    assert len(traces) == 2
    factors[0] = 3.0
    assert (trainer.step(X, X), model(X)[0, 0]) == (3, 3)


def test_a_value_that_changes_at_every_call_gets_a_warning():
    model = Chain()
    with pytest.warns(OnwardWarning, match="nn.Buffer"):
        for shift in range(22):
            model.options.shifts[0] = shift
            assert model(X)[0, 0] == 30 + shift


def test_a_model_that_refers_to_itself_is_copied_and_freed():
    def make():
        model = Chain()
        model.layers.append(lambda x: x * model.scale)
        return model

    model = make()
    assert model(X)[0, 0] == copy.deepcopy(model)(X)[0, 0] == 30
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
