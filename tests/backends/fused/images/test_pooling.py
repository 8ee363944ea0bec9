from functools import partial

import numpy as np
import pytest

from onward.backends.cuda.kernels import windows
from onward.ir import op
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu.harness import kernel_names, seeds, standard_ops
from tests.backends.cpu.lowerings.test_templates import random_pooling
from tests.backends.fused.images.harness import DTYPES, assert_agrees, small_integers, with_gradients
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED, assert_compiles, kernels

OVERLAPPING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}


def pooling_kernels(graph):
    return [name for name in kernel_names(graph) if "Pool" in name]


@pytest.mark.parametrize("seed", seeds(15, 150))
def test_a_random_pooling_agrees_with_the_portable_target(seed):
    rng = np.random.default_rng(seed)
    pool, (batch, channels, *image) = random_pooling(rng)
    # The interpreter's time grows with the number of tiles.
    shape = (min(batch, 2), channels if np.prod(image) < 40 else min(channels, 3), *image)
    fused = assert_agrees(pool, small_integers(rng, x=shape), DTYPES[seed % 3])
    assert not standard_ops(fused)


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_channels_in_several_blocks_with_64_bit_offsets(name, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_INT32_ELEMENTS", 0)
    arrays = small_integers(np.random.default_rng(0), x=(1, 130, 3, 4))
    fused = assert_agrees(partial(op[name], **OVERLAPPING), arrays, BFLOAT16)
    assert pooling_kernels(fused) == [name, f"{name}Gradient"]
    assert all("int64" in kernel.source for kernel in kernels(fused) if "Pool" in kernel.name)


def test_a_window_of_more_taps_than_a_byte_counts():
    x = np.arange(261, dtype=np.float32).reshape(1, 1, 261)
    assert_agrees(partial(op.MaxPool, kernel_shape=[260]), {"x": x}, FLOAT32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_global_pooling_is_left_to_the_loops(name, dtype):
    arrays = small_integers(np.random.default_rng(0), x=(2, 5, 4, 3))
    assert not pooling_kernels(assert_agrees(partial(op[name], kernel_shape=[4, 3]), arrays, dtype))


@pytest.mark.parametrize("shape", [(1, 1, 12), (1, 3, 4)], ids=["windows", "global"])
def test_the_first_nan_wins_its_window_and_minus_infinity_can(shape):
    nan, inf = np.nan, np.inf
    arrays = {"x": np.float32([9, nan, inf, nan, -inf, -inf, -inf, -inf, 1, inf, 2, inf]).reshape(shape)}
    graph = with_gradients(partial(op.MaxPool, kernel_shape=[4], strides=[4]), arrays)
    y, dx = run(FUSED.finish(graph), arrays).values()
    np.testing.assert_equal(y.ravel(), [nan, -inf, inf])
    expected = np.zeros(12)
    expected[[1, 4, 9]] = small_integers(np.random.default_rng(0), g=3)["g"]
    assert np.count_nonzero(expected) > 1
    np.testing.assert_equal(dx.ravel(), expected)


def test_the_gradient_of_max_pooling_reads_one_byte_for_each_window_in_place_of_the_images():
    arrays = small_integers(np.random.default_rng(0), x=(2, 8, 6, 6))
    fused = FUSED.finish(with_gradients(partial(op.MaxPool, **OVERLAPPING), arrays))
    (node,) = (n for n in fused.nodes if "kernel" in n.attrs and n.attrs["kernel"].name == "MaxPoolGradient")
    assert [x.nbytes for x in node.operands] == [4 * 144, 144]


@pytest.mark.parametrize("capability", [90, *(pytest.param(n, marks=pytest.mark.long) for n in (80, 120))])
def test_the_kernels_compile(capability, monkeypatch):
    def finished(function, dtype, **shapes):
        return FUSED.finish(
            with_gradients(function, small_integers(np.random.default_rng(0), **shapes), dtype)
        )

    large = {"kernel_shape": [7, 7, 7], "dilations": [1, 2, 1], "pads": [2] * 6}
    graphs = [
        finished(partial(op.MaxPool, **OVERLAPPING), BFLOAT16, x=(2, 64, 12, 12)),
        finished(partial(op.MaxPool, **large), FLOAT32, x=(1, 1, 8, 12, 8)),
        finished(partial(op.AveragePool, **large), FLOAT16, x=(1, 130, 8, 12, 8)),
        finished(partial(op.Conv, pads=[0, 1]), BFLOAT16, x=(2, 3, 9), w=(8, 3, 2)),
    ]
    monkeypatch.setattr(windows, "_MAX_INT32_ELEMENTS", 0)
    graphs.append(finished(partial(op.MaxPool, kernel_shape=[20]), FLOAT16, x=(1, 3, 30)))
    graphs.append(finished(partial(op.AveragePool, kernel_shape=[2], strides=[2]), FLOAT32, x=(1, 8, 6)))
    assert_compiles(graphs, capability)
