from collections import Counter

import numpy as np
from hypothesis import given, settings, strategies as st

from onward import ir, passes
from onward.backends import STANDARD
from onward.ir.ort import run_once
from onward.ir.types import FLOAT32

TYPE = ir.TensorType(FLOAT32, (6, 6))
STRETCHES = st.tuples(st.integers(0, 1), st.integers(0, 5), st.integers(1, 3))


def backward(cut):
    x = ir.placeholder(TYPE)
    parts = cut(x)
    seeds = {f"g{i}": ir.placeholder(part.type) for i, part in enumerate(parts)}
    (gradient,) = passes.gradients(zip(parts, seeds.values(), strict=True), [x])
    return STANDARD.finish(ir.Graph(seeds, {"dx": gradient}))


def test_the_rows_of_a_tensor_are_joined_without_sums():
    graph = backward(lambda x: [x.take(row) for row in (2, 0, 5, 1, 4, 3)])
    assert Counter(node.op for node in graph.nodes) == {"Reshape": 6, "Concat": 1}


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(STRETCHES, min_size=1, max_size=6))
def test_slices_with_gaps_and_overlaps_add_up(stretches):
    graph = backward(lambda x: [x.slice(axis, start, start + length) for axis, start, length in stretches])
    rng = np.random.default_rng(0)
    feeds = {name: rng.integers(1, 99, g.shape).astype(FLOAT32) for name, g in graph.inputs.items()}
    expected = np.zeros(TYPE.shape, FLOAT32)
    for (axis, start, length), g in zip(stretches, feeds.values(), strict=True):
        expected[(slice(None),) * axis + (slice(start, start + length),)] += g
    np.testing.assert_array_equal(run_once(ir.to_proto(graph), feeds)[0], expected)
