"""A backend whose kernels must prove themselves is held against standard ops, once."""

import warnings
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import ir, nn, optim
from onward.backends import PORTABLE
from onward.backends.portable import Portable
from onward.errors import OnwardError, OnwardWarning, OutOfMemoryError
from onward.frontend.tensor import Tensor
from onward.runtime import Program
from onward.training.step import loss_scale

X, Y = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32), np.arange(8) % 3


@dataclass(frozen=True)
class Unproven(Portable):
    """Scales the result of each `op`."""

    name = "native"

    folder: Path
    op: str | None = None
    factor: float = 1.5

    def lower_node(self, node, inputs):
        if node.op == self.op:
            return ir.replay(node, inputs)[0] * self.factor
        return super().lower_node(node, inputs)

    def receipt(self, program):
        return self.folder / str(sum(len(stage.graph.nodes) for stage in program.stages))

    def without_kernels(self):
        return PORTABLE


@dataclass(frozen=True, kw_only=True)
class Cramped(Portable):
    """A program of too many rows fails when it runs, and fills the memory for as long as it lives."""

    most_rows: int
    full: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    def program(self, stages, state, threads):
        program, inputs = Program(stages, state, threads), stages[0].graph.inputs
        rows = next(x.shape[0] for name, x in inputs.items() if name not in state)

        def fail(feeds):
            self.full.add(program)
            raise OutOfMemoryError("Out of memory.")

        if rows > self.most_rows or self.full:
            program.run = fail
        return program


def normalised():
    return [nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.3), nn.Linear(9, 3)]


def trainer_on(backend, target="auto", layers=normalised, **settings):
    onward.manual_seed(0)
    trainer = onward.Trainer(nn.Sequential(*layers()), "cross_entropy", optim.Adam(0.01), **settings)
    choice = trainer._stepper.jit.choice
    choice.backend, choice._target = backend, target
    return trainer


def trained(trainer):
    return [trainer.step(X, Y) for _ in range(4)], trainer.model.state_dict()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_sound_kernels_are_checked_once_and_the_check_leaves_no_trace(tmp_path, monkeypatch, accumulate):
    expected = trained(trainer_on(PORTABLE, accumulate=accumulate))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(trained(trainer_on(Unproven(tmp_path), accumulate=accumulate)), expected)
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.delattr(Unproven, "without_kernels")
    monkeypatch.setattr(Portable, "without_kernels", None)
    np.testing.assert_equal(trained(trainer_on(Unproven(tmp_path), accumulate=accumulate)), expected)


@pytest.mark.parametrize(
    ("op", "factor", "fault"),
    [
        ("Tanh", 1.5, "in the loss"),
        ("ScatterElements", 1.1, "in the gradient of '4"),
        ("Tanh", np.nan, "entirely"),
    ],
)
def test_wrong_kernels_give_way_to_standard_ops_with_one_warning(tmp_path, op, factor, fault):
    with pytest.warns(OnwardWarning, match=f"portable target: .*{fault}") as caught:
        found = trained(trainer_on(Unproven(tmp_path, op, factor)))
    assert (len(caught), list(tmp_path.iterdir())) == (1, [])
    np.testing.assert_equal(found, trained(trainer_on(PORTABLE)))


def test_the_native_target_refuses_to_fall_back(tmp_path):
    with pytest.raises(OnwardError, match=r"differ from standard ops.*--target portable"):
        trainer_on(Unproven(tmp_path, "Tanh"), "native").step(X, Y)


@pytest.mark.parametrize(
    "use", [lambda trainer: trainer.model(X), lambda trainer: trainer.evaluate((X, Y)).loss]
)
def test_inference_is_checked_too(tmp_path, use):
    with pytest.warns(OnwardWarning, match="differ from standard ops"):
        found = use(trainer_on(Unproven(tmp_path, "Tanh", 3)))
    np.testing.assert_array_equal(found, use(trainer_on(PORTABLE)))


def test_fewer_rows_are_checked_if_standard_ops_run_out_of_memory(tmp_path, monkeypatch):
    cramped = Cramped(most_rows=2)
    monkeypatch.setattr(Unproven, "without_kernels", lambda _: cramped)
    trainer = trainer_on(Unproven(tmp_path))
    assert trainer.step(X, Y) == trainer_on(PORTABLE).step(X, Y)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("use", [lambda trainer: trainer.step(X, Y), lambda trainer: trainer.model(X)])
def test_kernels_run_with_a_warning_if_standard_ops_never_fit(tmp_path, monkeypatch, use):
    monkeypatch.setattr(Unproven, "without_kernels", lambda _: Cramped(most_rows=0))
    with pytest.warns(OnwardWarning, match="without their self-check: the step is too large") as caught:
        found = use(trainer_on(Unproven(tmp_path), layers=lambda: [nn.Linear(6, 3)]))
    assert (len(caught), list(tmp_path.iterdir())) == (1, [])
    np.testing.assert_array_equal(found, use(trainer_on(PORTABLE, layers=lambda: [nn.Linear(6, 3)])))


@pytest.mark.filterwarnings("ignore:.* brings no speed")
@pytest.mark.parametrize("op", [None, "ScatterElements"])
def test_gradients_that_overflow_at_the_first_loss_scale_are_still_compared(tmp_path, monkeypatch, op):
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 2.0**30)
    trainer = trainer_on(Unproven(tmp_path, op), precision="fp16")
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.step(X, Y)
    assert ["differ from standard ops" in str(each.message) for each in caught] == [True] * bool(op)
    assert len(list(tmp_path.iterdir())) == (op is None)
    assert trainer._stepper.state.loss_scale.factor.numpy() == 2.0**29


def test_a_batch_that_gives_nan_proves_nothing(tmp_path):
    with pytest.warns(OnwardWarning, match="without their self-check: .*the loss is not finite"):
        trainer_on(Unproven(tmp_path)).step(X * np.nan, Y)
    assert not list(tmp_path.iterdir())


def test_a_random_op_is_no_reason_to_fall_back(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + Tensor(ir.op.RandomNormalLike(x.value))

    trainer = trainer_on(backend := Unproven(tmp_path), layers=lambda: [nn.Linear(6, 3), Noisy()])
    with pytest.warns(OnwardWarning, match="without their self-check: the model's random ops"):
        trainer.model(X)
    assert trainer._stepper.jit.choice.backend is backend and not list(tmp_path.iterdir())
