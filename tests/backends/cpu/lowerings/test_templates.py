"""The kernels that are templates: pooling, the gradient of an embedding, and Concat."""

import numpy as np
import pytest

from onward import passes
from onward.ir import op
from onward.ir.ops.indexing import segment_sum
from onward.ir.ops.kernel import kernel_of
from onward.ir.types import BFLOAT16, FLOAT32
from tests.backends.cpu.harness import MACHINES, assert_agrees, finished, graph_for, needs_native, run, seeds

pytestmark = needs_native


def random_pooling(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel, name = rng.integers(1, 5, rank), rng.choice(["MaxPool", "AveragePool"])
    attrs, size = {"kernel_shape": kernel, "strides": kernel}, kernel * rng.integers(1, 6, rank)
    if rng.random() < 0.7:
        dilations = rng.integers(1, 3, rank)
        size = (kernel - 1) * dilations + rng.integers(1, 9, rank)
        attrs |= {"strides": rng.integers(1, 4, rank), "dilations": dilations, "ceil_mode": rng.integers(2)}
        attrs["pads"] = rng.integers(0, np.tile(kernel, 2) // 2 + 1)
    if name == "AveragePool":
        attrs["count_include_pad"] = rng.integers(2)
    shape = (rng.integers(1, 6), rng.choice([1, 3, 8, 20, 37, 64]), *size)
    return lambda x: op[str(name)](x, **{key: np.asarray(a).tolist() for key, a in attrs.items()}), shape


def with_gradient(pool):
    def function(x):
        y = pool(x)
        return [y, *passes.gradients({y: y * 0.5 + 3}, [x])]

    return function


@pytest.mark.parametrize("seed", seeds(10, 60))
def test_pooling_agrees_with_the_portable_target(seed):
    rng = np.random.default_rng(seed)
    pool, shape = random_pooling(rng)
    arrays = {"x": rng.integers(-3, 3, shape).astype(np.float32)}  # with many ties
    native = assert_agrees(graph_for(with_gradient(pool), arrays), arrays, MACHINES[seed % len(MACHINES)])
    assert sum("Pool" in kernel.name for kernel in map(kernel_of, native.nodes) if kernel) == 2


def test_pooling_reads_and_writes_bfloat16():
    arrays = {"x": np.random.default_rng(0).integers(-9, 9, (2, 11, 6, 6)).astype(np.float32)}
    function = with_gradient(lambda x: op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    narrow = graph_for(lambda x: [y.astype(FLOAT32) for y in function(x.astype(BFLOAT16))], arrays)
    actual, expected = (run(finished(g, MACHINES[0]), arrays) for g in (narrow, graph_for(function, arrays)))
    np.testing.assert_equal(actual, expected)


def test_a_nan_wins_its_window():
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
    x[..., 1] = np.nan
    graph = graph_for(lambda x: op.MaxPool(x, kernel_shape=[4], strides=[4]), {"x": x})
    np.testing.assert_equal(run(finished(graph, MACHINES[0]), {"x": x})["y0"], [[[np.nan, 7]]])


@pytest.mark.parametrize("seed", seeds(3, 15))
def test_segment_sums_agree_with_the_portable_target(seed):
    rng = np.random.default_rng(seed)
    rows, count, width = rng.choice([1, 50, 3000]), int(rng.choice([1, 7, 2001])), rng.choice([1, 21, 64])
    arrays = {"rows": rng.standard_normal((rows, width), np.float32), "ids": rng.integers(0, count, rows)}
    graph = graph_for(lambda rows, ids: segment_sum(rows, ids, count), arrays)
    (node,) = assert_agrees(graph, arrays, MACHINES[seed % len(MACHINES)]).nodes
    assert kernel_of(node).name == "SegmentSum"


@pytest.mark.parametrize("seed", seeds(8, 40))
def test_concatenations_agree_with_the_portable_target(seed):
    rng = np.random.default_rng(seed)
    shape, axis = rng.permutation([1, 5, 7, 4001])[: rng.integers(3, 5)], int(rng.integers(-3, 3))
    shape[axis] = 1
    widths = [*rng.choice([0, 1, 2, 9], rng.integers(1, 4)), 2 ** (17 if seed % 3 else 8) // shape.prod() + 1]
    arrays, dtype = {}, rng.choice([np.float32, np.int64, np.uint8])
    for i, shape[axis] in enumerate(rng.permutation(widths)):
        arrays[f"x{i}"] = rng.integers(0, 250, shape).astype(dtype)
    graph = graph_for(lambda *pieces: op.Concat(*pieces, axis=axis), arrays)
    (node,) = assert_agrees(graph, arrays, MACHINES[seed % 2], tolerance=0).nodes
    assert kernel_of(node).name == "Concat"
