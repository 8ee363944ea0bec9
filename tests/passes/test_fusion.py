import numpy as np
import pytest

from onward import ir, passes
from onward.backends import PORTABLE
from onward.ir import op
from onward.ir.ops.normalization import BATCH_NORM, BATCH_NORM_GRADIENT, per_channel, training_batch_norm
from onward.ir.ort import run_once
from onward.passes.fusion.batch_norm import fuse_batch_norms

SHAPES = {"x": (4, 3, 2, 2), "other": (4, 3, 2, 2), "scale": (3,), "bias": (3,)}
FEEDS = {
    name: np.random.default_rng(i).normal(size=s).astype("f") for i, (name, s) in enumerate(SHAPES.items())
}


def graph_of(tail):
    """The statistics are read before the tail is built, as the running ones are."""
    inputs = {name: ir.placeholder(ir.type_of(array)) for name, array in FEEDS.items()}
    x, other, *vectors = inputs.values()
    y, mean, variance = training_batch_norm(x, *vectors, epsilon=1e-5)
    statistics = mean + variance
    return ir.Graph(inputs, {"statistics": statistics, "y": tail(y, other, statistics)})


def with_gradients(graph):
    found = passes.gradients({graph.outputs["y"]: graph.inputs["other"]}, list(graph.inputs.values()))
    return ir.Graph(graph.inputs, graph.outputs | {f"d{i}": g for i, g in enumerate(found) if g is not None})


def shortcut(x, vector):
    return training_batch_norm(x, vector, vector, epsilon=1e-5)[0]


TAILS = {
    "relu": (lambda y, other, s: op.Relu(y), True),
    "later residual": (lambda y, other, s: op.Relu(y + op.Tanh(other)), True),
    "residual first": (lambda y, other, s: op.Relu(other + y), True),
    "normalised residual": (lambda y, other, s: op.Relu(y + shortcut(other, other.mean([0, 2, 3]))), True),
    "second reader": (lambda y, other, s: op.Relu(y) * y, False),
    "second reader of the sum": (lambda y, other, s: op.Relu(total := y + other) * total, False),
    "added to itself": (lambda y, other, s: op.Relu(y + y), False),
    "broadcast": (lambda y, other, s: op.Relu(y + other.mean(0)), False),
    "residual from the statistics": (lambda y, other, s: op.Relu(y + other * per_channel(s, y)), False),
}


@pytest.mark.parametrize(("tail", "fuses"), TAILS.values(), ids=TAILS)
def test_fusion_changes_no_result(tail, fuses):
    plain = graph_of(tail)
    fused = fuse_batch_norms(plain)
    assert any(node.op == "Relu" for node in fused.nodes) != fuses
    assert sum(node.op == BATCH_NORM for node in fused.nodes) == sum(
        node.op == BATCH_NORM for node in plain.nodes
    )
    results = [run_once(ir.to_proto(PORTABLE.finish(with_gradients(g))), FEEDS) for g in (plain, fused)]
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_each_direction_is_one_op():
    graph = with_gradients(passes.prepare(graph_of(TAILS["residual first"][0])))
    assert [node.op for node in graph.nodes if node.outputs[0].ndim == 4] == [BATCH_NORM, BATCH_NORM_GRADIENT]
