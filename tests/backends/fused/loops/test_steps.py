"""Whole training steps under the interpreter, against the portable target's in float32."""

import warnings
from functools import cache

import numpy as np
import pytest

import onward
from benchmarks.gpu.estimate import Bert, final_graphs
from onward import nn, optim
from onward.ir.ops.kernel import kernel_of
from onward.ir.types import FLOAT32
from onward.training.step import loss_scale
from onward.training.trainer import stepper_of
from tests.backends.cuda.cases import model_and_batch
from tests.backends.fused.interpreter import Interpreted
from tests.backends.fused.loops.harness import FUSED, assert_compiles, kernels

TOLERANCES = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.005}
MODELS = ("mlp", "cnn", "lstm", "transformer", "resnet", "resnet50", "xception")
QUICK = {("mlp", "fp16"), ("cnn", "fp32"), ("transformer", "bf16")}
CASES = [
    pytest.param(name, precision, marks=() if (name, precision) in QUICK else pytest.mark.long)
    for name in MODELS
    for precision in TOLERANCES
]


def trained(model, batches, optimizer, precision="fp32", backend=None, **settings):
    """The losses, and how far each weight has moved."""
    before = model.state_dict()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* brings no speed on the CPU")
        trainer = onward.Trainer(
            model, "cross_entropy", optimizer, device="cpu", precision=precision, **settings
        )
    if backend:
        stepper_of(trainer).jit.choice.backend = backend
    losses = [float(trainer.step(x, y)) for x, y in batches]
    return losses, {name: after - before[name] for name, after in model.state_dict().items()}


@cache
def first_step(name, *settings):
    model, x, y = model_and_batch(name)
    return trained(model, [(x, y)], optim.SGD(1, 0.9), *settings)


def errors_of(found, expected):
    """The relative error of all moves together, and of each. A tiny move counts against the median one."""
    distances = np.array([np.linalg.norm(found[1][name] - move) for name, move in expected[1].items()])
    sizes = np.array([np.linalg.norm(move) for move in expected[1].values()])
    each = distances / np.maximum(sizes, np.median(sizes[sizes > 0]))
    return np.linalg.norm(distances) / np.linalg.norm(sizes), dict(zip(expected[1], each, strict=True))


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance)
    overall, each = errors_of(found, expected)
    assert overall < tolerance
    assert not {name: error for name, error in each.items() if not error < 4 * tolerance}


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_a_step_of_a_built_in_model_agrees(name, precision, monkeypatch):
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 2.0**8)  # or the deep models would skip the update
    exact, tolerance = first_step(name), TOLERANCES[precision]
    if name == "cnn":  # without BatchNorm to prevent it, rounding flips some ReLUs on the portable target too
        tolerance = max(tolerance, 1.5 * errors_of(first_step(name, precision), exact)[0])
    assert_close(first_step(name, precision, Interpreted()), exact, tolerance)


def small_steps(precision, backend=None, *, scale=1, **settings):
    onward.manual_seed(0)
    layers = nn.Linear(6, 20), nn.LayerNorm(20), nn.GELU(), nn.Dropout(0.3), nn.Linear(20, 3)
    rng = np.random.default_rng(0)
    batches = [(scale * rng.standard_normal((8, 6), np.float32), rng.integers(0, 3, 8)) for _ in range(4)]
    optimizer = optim.AdamW(0.01, eps=1e-3, clip_norm=0.5)
    return trained(nn.Sequential(*layers), batches, optimizer, precision, backend, **settings)


@pytest.mark.parametrize(("precision", "accumulate"), [("fp32", 2), ("fp16", 1)])
def test_clipping_dropout_and_adam_agree_over_several_steps(precision, accumulate):
    found = small_steps(precision, Interpreted(), accumulate=accumulate)
    assert_close(found, small_steps("fp32", accumulate=accumulate), TOLERANCES[precision])


def test_an_overflow_in_float16_skips_the_update():
    _, moves = small_steps("fp16", Interpreted(), scale=1e6)
    assert not any(move.any() for move in moves.values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_no_float32_activation_is_stored_between_the_layers_of_a_transformer(precision):
    def wide_activations(layers):
        ids = np.ones((16, 64), np.int64)
        model, batch = Bert(32, layers, 2), ((ids, ids, ids), ids[:, 0])
        (graph,) = final_graphs(FUSED, model, optim.AdamW(), *batch, precision)
        results = [y for node in graph.nodes if kernel_of(node) for y in node.outputs]
        return sum(y.dtype == FLOAT32 and y.size >= ids.size * 32 for y in results)

    assert wide_activations(1) == wide_activations(3)


def test_the_updates_of_many_weights_share_a_few_launches():
    def launches(layers):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        batch = np.ones((4, 8), np.float32), np.zeros(4, np.int64)
        (graph,) = final_graphs(FUSED, model, optim.AdamW(), *batch)
        return sum(bool(kernel.in_place) for kernel in kernels(graph))

    assert launches(40) <= 8  # for 80 weights, each with two averages and a count


def test_loss_scaling_and_clipping_take_one_more_pass_over_the_gradients():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(40)))
    batch = np.ones((4, 100), np.float32), np.zeros(4, np.int64)
    (graph,) = final_graphs(FUSED, model, optim.AdamW(clip_norm=1), *batch, "fp16")
    touched = [x for node in graph.nodes if kernel_of(node) for x in (*node.operands, *node.outputs)]
    # For each weight: its cast, the gradient's sums, and an update that reads four tensors and writes three.
    assert sum(x.size == 100 * 100 for x in touched) == 40 * (2 + 1 + 7)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_of_a_step_compiles(name, capability):
    for precision in TOLERANCES:
        model, x, y = model_and_batch(name)
        assert_compiles(final_graphs(FUSED, model, optim.AdamW(clip_norm=1), x, y, precision), capability)
