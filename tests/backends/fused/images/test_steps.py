"""Steps of small networks with the blocks of the built-in ones, and what such blocks cost."""

import numpy as np
import pytest

import onward
from benchmarks.gpu import estimate
from onward import nn, optim
from onward.frontend.nn.layers import normalization
from onward.models import resnet, xception
from onward.training.exchange import single
from onward.training.step import loss_scale
from tests.backends.cpu.harness import kernel_names
from tests.backends.fused.interpreter import Interpreted
from tests.backends.fused.loops.harness import FUSED, assert_compiles
from tests.backends.fused.loops.test_steps import TOLERANCES, assert_close, trained
from tests.kinks import away_from_kinks


def grouped(width):
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width), nn.SiLU())


BLOCKS = {
    "resnet": lambda width: resnet.Bottleneck(width, width // 4, 1),
    "xception": lambda width: xception.Block(width, width, width),
    "group norm": grouped,
}
# Each ReLU follows a BatchNorm, which keeps it away from its kink.
DOWN = {
    "resnet": lambda: [nn.MaxPool2d(3, 2, 1), resnet.BasicBlock(8, 8, 2)],
    "xception": lambda: [nn.Conv2d(8, 4, 1), xception.Block(4, 8, first_relu=False)],
    "group norm": lambda: [nn.AvgPool2d(2), nn.ConvTranspose2d(8, 8, 2, 2)],
}


def network(*layers, width=8):
    stem = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
    return nn.Sequential(*stem, *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))


def batch(rows=4, size=8):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 3, size, size), np.float32), rng.integers(0, 3, rows)


def small(name):
    onward.manual_seed(0)
    return away_from_kinks(network(*DOWN[name](), BLOCKS[name](8)))


def first_step(name, *settings, **options):
    return trained(small(name), [batch()], optim.SGD(1, 0.9), *settings, **options)


@pytest.fixture
def synchronized(monkeypatch):
    """The statistics take the way that they do across ranks, of which this is the only one."""
    monkeypatch.setattr(single, "TRAINING", single.TRAINING._replace(sync_batchnorm=True))
    monkeypatch.setattr(normalization, "sum_over_ranks", lambda x: x)


QUICK = {("resnet", "bf16"), ("xception", "fp32"), ("group norm", "fp16")}


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if (name, precision) in QUICK else pytest.mark.long)
        for name in BLOCKS
        for precision in TOLERANCES
    ],
)
def test_a_step_agrees_with_the_portable_target(name, precision, monkeypatch):
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 2.0**10)  # some gradients reach 10, and would overflow
    assert_close(first_step(name, precision, Interpreted()), first_step(name), TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_a_step_with_synchronized_statistics_agrees(precision, request):
    expected = first_step("resnet")
    request.getfixturevalue("synchronized")
    assert_close(first_step("resnet", precision, Interpreted()), expected, TOLERANCES[precision])


def test_a_step_that_recomputes_its_blocks_agrees():
    found = first_step("resnet", "fp32", Interpreted(), recompute=True)
    assert_close(found, first_step("resnet"), TOLERANCES["fp32"])


def test_a_float32_gradient_does_not_make_a_16_bit_pooling_run_twice():
    model = network(nn.MaxPool2d(2), nn.GroupNorm(4, 8))
    (graph,) = estimate.final_graphs(FUSED, model, optim.SGD(0.1), *batch())
    assert kernel_names(graph).count("MaxPool") == 1


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_the_kernels_of_both_normalisations_compile(capability):
    model = network(nn.MaxPool2d(3, 2, 1), grouped(64), width=64)
    assert_compiles(estimate.final_graphs(FUSED, model, optim.SGD(0.1, 0.9), *batch(16, 56)), capability)


def cost_of_a_block(name):
    """What one more block adds: its kernels, and its traffic in passes over the block's input."""
    x, y = batch(16, 56)
    counts = []
    for blocks in (2, 3):
        model = network(*(BLOCKS[name](64) for _ in range(blocks)), width=64)
        (graph,) = estimate.final_graphs(FUSED, model, optim.SGD(0.1), x, y)
        sizes = [size for _, size in estimate.kernels_of(graph)]
        counts.append(np.array([len(sizes), sum(sizes) / (16 * 64 * 56 * 56 * 2)]))
    return counts[1] - counts[0]


# A convolution and its gradients are 3 kernels and 6 passes, and a BatchNorm is 6 kernels and 8 passes. A
# residual costs 4 more passes. The rest is for weights and partial sums.
@pytest.mark.parametrize(
    ("name", "kernels", "passes"), [("resnet", 28, 26), ("xception", 24, 46), ("group norm", 13, 17)]
)
def test_a_block_takes_few_kernels_and_passes(name, kernels, passes):
    assert (cost_of_a_block(name) <= (kernels, passes)).all()
