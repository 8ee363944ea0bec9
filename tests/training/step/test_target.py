import warnings
from functools import partial

import numpy as np
import pytest

import onward
from onward import models, nn, optim
from onward.data import DataInfo, Vocabulary
from onward.errors import OnwardError, OnwardWarning
from onward.ir.ops.kernel import KERNEL
from onward.runtime.in_place import order_writes_last
from tests.backends.cpu.harness import needs_native
from tests.graphs import peak_bytes
from tests.kinks import away_from_kinks
from tests.launching import launch
from tests.training.ranks import scenarios

pytestmark = needs_native
IMAGES = DataInfo("image", (3, 16, 16), 5, None, (0.4,) * 3, (0.3,) * 3)
TEXT = DataInfo("text", (9,), 5, vocabulary=Vocabulary(tuple("abcdefgh"), 9))
ROWS = DataInfo("array", (37,), 5)
LONG = pytest.mark.long
ON_EACH_RANK = """
import sys, numpy, onward
from onward.runtime import current_world
from tests.training.ranks.scenarios import AS_ONE_PROCESS
for scenario in AS_ONE_PROCESS:
    onward.manual_seed(0)
    numpy.savez(f"{sys.argv[1]}/{scenario.__name__}.{current_world().global_rank}.npz", **scenario())
"""


def batch(info, rows=6, seed=0):
    rng = np.random.default_rng(seed)
    shape = (rows, *info.shape)
    x = rng.integers(0, 10, shape) if info.kind == "text" else rng.random(shape, np.float32)
    return x, rng.integers(0, 5, rows)


def trainer_for(make, target, optimizer=None, **settings):
    onward.manual_seed(0)
    rule = optimizer() if optimizer else optim.SGD(1e-2, 0.9, weight_decay=1e-3)
    return onward.Trainer(make(), "cross_entropy", rule, target=target, device="cpu", **settings)


def step_graph(trainer):
    return next(iter(trainer._stepper.jit.cache.values())).program.stages[-1].graph


def assert_trains_alike(make, info, steps=2, tolerance=1e-3, seed=0, **settings):
    """Each tensor's change is held against its largest, or against a hundredth of the model's."""
    trainers = [
        trainer_for(make, target, threads=2, **settings) for target in ("portable", "native", "native")
    ]
    start = trainers[0].model.state_dict()
    losses = [[trainer.step(*batch(info, seed=seed)) for _ in range(steps)] for trainer in trainers]
    expected, first, second = (trainer.model.state_dict() for trainer in trainers)
    np.testing.assert_allclose(losses[1], losses[0], rtol=tolerance / 10)
    np.testing.assert_equal(second, first)
    changes = {name: np.abs(expected[name] - start[name]).max() for name in start}
    least = max(change for name, change in changes.items() if name.endswith("weight")) / 100
    assert least > 0
    for name, change in changes.items():
        margin = tolerance * max(change, least) + 2e-7 * np.abs(start[name]).max()
        np.testing.assert_allclose(first[name], expected[name], rtol=0, atol=margin, err_msg=name)
    assert any(node.op == KERNEL for node in step_graph(trainers[1]).nodes)
    return trainers[1]


def dense():
    layers = [nn.Linear(37, 450), nn.BatchNorm1d(450), nn.GELU(), nn.Dropout(0.3), nn.Linear(450, 5)]
    return nn.Sequential(*layers)


def convolutional():
    blocks = [nn.Sequential(nn.Conv2d(c, 11, 3, 1, 1), nn.BatchNorm2d(11), nn.Tanh()) for c in (3, 11, 11)]
    return nn.Sequential(*blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(176, 5))


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("mlp", IMAGES),
        ("cnn", IMAGES),
        ("lstm", TEXT),
        ("transformer", TEXT),
        pytest.param("resnet", IMAGES, marks=LONG),
        pytest.param("xception", IMAGES, marks=LONG),
    ],
)
def test_a_built_in_model_trains_as_on_the_portable_target(name, info):
    limits = {"steps": 1} if name in ("resnet", "xception") else {}
    compare = partial(assert_trains_alike, lambda: away_from_kinks(models.build(name, info)), info, **limits)
    try:
        native = compare()
    except AssertionError:  # on some processor one batch may lie on a kink; a wrong gradient fails on both
        native = compare(seed=1)
    assert "Identity" not in [node.op for node in order_writes_last(step_graph(native)).nodes]


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate": 2, "optimizer": lambda: optim.AdamW(1e-2, eps=1e-3, clip_norm=0.5)},
        pytest.param({"sequential": True, "optimizer": lambda: optim.RMSprop(1e-3, eps=1e-3)}, marks=LONG),
        pytest.param({"precision": "fp16", "tolerance": 5e-2}, marks=LONG),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_dropout_and_the_trainers_options_agree(settings):
    assert_trains_alike(dense, ROWS, steps=4, **settings)


def test_a_frozen_part_runs_in_the_kernels_too():
    def partly_frozen():
        model = dense()
        model.freeze("0.*")
        return model

    native = assert_trains_alike(partly_frozen, ROWS)
    assert len(next(iter(native._stepper.jit.cache.values())).program.stages) == 1
    assert "Gemm" not in [node.op for node in step_graph(native).nodes]


def test_recomputation_agrees_and_still_saves_memory():
    lean = assert_trains_alike(convolutional, IMAGES, recompute=True)
    plain = trainer_for(convolutional, "native", threads=2)
    plain.step(*batch(IMAGES))
    assert peak_bytes(step_graph(lean)) < peak_bytes(step_graph(plain))


def test_kernels_run_inside_control_flow():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.cell, self.out = (
                nn.Embedding(10, 6),
                nn.GRU(6, 7, batch_first=True),
                nn.Linear(7, 5),
            )

        def forward(self, x):
            return self.out(self.cell(self.words(x))[0].mean(1))

    graph = step_graph(assert_trains_alike(Recurrent, TEXT))
    bodies = [node.attrs["body"] for node in graph.nodes if "body" in node.attrs]
    assert any(node.op == KERNEL for body in bodies for node in body.nodes)


def small():
    return nn.Linear(37, 5)


def test_auto_is_native_and_says_nothing(monkeypatch):
    monkeypatch.delenv("ONWARD_TARGET")
    with warnings.catch_warnings(action="error"):
        assert trainer_for(small, None)._stepper.jit.choice.backend.name == "native"
        assert trainer_for(small, None, graph=False)._stepper.jit.choice.backend.name == "portable"


@pytest.mark.parametrize(
    ("variable", "setting", "reason"),
    [
        ("CC", "no-such-compiler", "no C compiler called no-such-compiler"),
        ("ONWARD_CFLAGS", "-Dnest0=0", "failed: .*error"),  # the library compiles, and then a kernel does not
        ("ONWARD_KERNEL_CACHE", "/dev/null/cache", "kernel cache cannot be used"),
    ],
)
def test_auto_falls_back_with_one_line_and_native_refuses(monkeypatch, variable, setting, reason):
    monkeypatch.setenv(variable, setting)
    with pytest.warns(OnwardWarning, match=f"portable target: .*{reason}") as caught:
        trainer = trainer_for(small, "auto")
        losses = [trainer.step(*batch(ROWS, rows)) for rows in (6, 3)]
    assert [str(warning.message).count("\n") for warning in caught] == [0]
    portable = trainer_for(small, "portable")
    assert losses == [portable.step(*batch(ROWS, rows)) for rows in (6, 3)]
    with pytest.raises(OnwardError, match=f"{reason}.*--target portable"):
        trainer_for(small, "native").step(*batch(ROWS))


def test_a_wrong_target_is_refused(monkeypatch):
    with pytest.raises(OnwardError, match="no target 'fast'"):
        trainer_for(small, "fast")
    with pytest.raises(OnwardError, match="--no-graph"):
        trainer_for(small, "native", graph=False)
    monkeypatch.setenv("ONWARD_TARGET", "quick")
    with pytest.raises(OnwardError, match="ONWARD_TARGET"):
        trainer_for(small, None)


@LONG
def test_ranks_end_as_one_portable_process_does(tmp_path):
    assert launch(2, "-c", ON_EACH_RANK, tmp_path, ONWARD_TARGET="native") == (0, "")
    for scenario in scenarios.AS_ONE_PROCESS:
        onward.manual_seed(0)
        first, second = (dict(np.load(tmp_path / f"{scenario.__name__}.{rank}.npz")) for rank in range(2))
        np.testing.assert_equal(second, first)
        for name, expected in scenario().items():
            np.testing.assert_allclose(first[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


def test_calling_a_model_uses_the_kernels_unless_its_trainer_does_not(monkeypatch):
    def has_kernels(model):
        model(batch(ROWS)[0])
        (compiled,) = model._jit.cache.values()
        return any(node.op == KERNEL for node in compiled.program.stages[0].graph.nodes)

    monkeypatch.delenv("ONWARD_TARGET")
    assert has_kernels(small())
    assert not has_kernels(trainer_for(small, "portable").model)
    monkeypatch.setenv("CC", "no-such-compiler")
    with warnings.catch_warnings(action="error"):
        assert not has_kernels(small())
