"""A backend whose kernels must prove themselves is held against standard ops, once."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import ir, nn, optim
from onward.backends import PORTABLE
from onward.backends.portable import Portable
from onward.errors import OnwardError, OnwardWarning, OutOfMemoryError
from onward.runtime import Program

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


def trainer_on(backend, target="auto", **settings):
    onward.manual_seed(0)
    layers = [nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.3), nn.Linear(9, 3)]
    trainer = onward.Trainer(nn.Sequential(*layers), "cross_entropy", optim.Adam(0.01), **settings)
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
    class Cramped(Portable):
        def program(self, stages, state, threads):
            if any(x.shape == X.shape for x in stages[0].graph.inputs.values()):
                raise OutOfMemoryError("Out of memory.")
            return Program(stages, state, threads)

    monkeypatch.setattr(Unproven, "without_kernels", lambda _: Cramped())
    trainer = trainer_on(Unproven(tmp_path))
    assert trainer.step(X, Y) == trainer_on(PORTABLE).step(X, Y)
    assert len(list(tmp_path.iterdir())) == 1
