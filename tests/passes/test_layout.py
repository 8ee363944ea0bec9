import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from onward.backends import PORTABLE, STANDARD
from onward.ir import op
from onward.passes.layout import sink_transposes
from onward.passes.simplify import simplify
from tests.graphs import assert_same_results, graph_of, ops_of, random_arrays

FIRST, LAST = (3, 0, 1, 2), (1, 2, 3, 0)
BETWEEN = {
    "activation": lambda x, b: op.Relu(x) * 2,
    "bias": lambda x, b: x + b.reshape((3, 1, 1)),
    "mean": lambda x, b: x - x.mean([0, 2], keepdims=True),
    "concat": lambda x, b: op.Concat(x, x * x, axis=1),
    "slice": lambda x, b: x.slice(2, 1, 4, 2),
    "pad": lambda x, b: op.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1]),
    "regroup": lambda x, b: x.reshape((2, 12, 1, 5)),
    "gather": lambda x, b: x.take([2, 0], axis=1),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_around_an_op_cancel(name):
    arrays = random_arrays(x=(3, 4, 5, 2), b=(3,))
    graph = graph_of(lambda x, b: BETWEEN[name](x.transpose(FIRST), b).transpose(LAST), arrays)
    finished = STANDARD.finish(graph)
    assert "Transpose" not in ops_of(finished)
    assert_same_results(graph, finished, arrays)


def test_a_product_absorbs_transposes_scales_and_sums():
    arrays = random_arrays(a=(4, 3), b=(5, 4), c=(3, 5))
    graph = graph_of(lambda a, b, c: 0.5 * ((a * 3).mT @ b.mT) + c * 2, arrays)
    finished = STANDARD.finish(graph)
    assert ops_of(finished)["Gemm"] == 1
    assert not ops_of(finished).keys() & {"Transpose", "Add", "MatMul"}
    assert_same_results(graph, finished, arrays)


def random_op(x, rng):
    axis = int(rng.integers(x.ndim))
    kind = rng.integers(8)
    if kind == 0:
        return x.transpose(rng.permutation(x.ndim).tolist())
    if kind == 1:
        factors = [f for size in x.shape for f in ([2, size // 2] if size % 2 == 0 else [size])]
        cuts = np.split(np.array(factors), np.sort(rng.integers(len(factors) + 1, size=rng.integers(4))))
        return x.reshape([int(cut.prod()) for cut in cuts])
    if kind == 2:
        return x.sum(axis, keepdims=x.ndim == 1 or bool(rng.integers(2)))
    if kind == 3:
        return x * rng.standard_normal(x.shape[axis:]).astype(np.float32)
    if kind == 4:
        return op.Concat(x, op.Tanh(x), axis=axis - x.ndim)
    if kind == 5:
        return x.slice(axis - x.ndim, -1, -100, -2)
    if kind == 6:
        return x.max(axis, keepdims=True).expand(x.shape) - x
    return x @ x.mT * 0.25 if x.ndim > 1 else x


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_random_chains_keep_their_results(seed):
    rng = np.random.default_rng(seed)

    def chain(x):
        x = x.transpose(rng.permutation(x.ndim).tolist())
        for _ in range(5):
            x = random_op(x, rng)
        return x + 1

    arrays = random_arrays(x=tuple(rng.integers(1, 5, size=rng.integers(2, 5))))
    graph = graph_of(chain, arrays)
    assert_same_results(graph, sink_transposes(simplify(graph)), arrays, 1e-3)
    assert_same_results(graph, PORTABLE.finish(graph), arrays, 1e-3)
