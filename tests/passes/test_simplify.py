import numpy as np

from onward import passes
from onward.ir import op
from onward.passes.simplify import simplify
from tests.graphs import assert_same_results, graph_of, ops_of, random_arrays


def test_shape_arithmetic_folds_and_equal_nodes_merge():
    def function(x):
        rows = op.Shape(x).take([0])
        flat = op.Reshape(x, op.Concat(rows, [-1], axis=0))
        op.Exp(x)
        return op.Tanh(flat) * 1 + op.Tanh(flat)

    arrays = random_arrays(x=(2, 3, 4))
    graph = graph_of(function, arrays)
    assert ops_of(simplify(graph)) == {"Reshape": 1, "Tanh": 1, "Add": 1}
    assert_same_results(graph, simplify(graph), arrays)


def test_only_wanted_gradients_are_built():
    def function(x, w):
        y = (op.Tanh(x) @ w).sum()
        return passes.gradients({y: y * 0 + 1}, [w])[0]

    ops = ops_of(graph_of(function, random_arrays(x=(2, 3), w=(3, 4))))
    assert ops["MatMul"] == 2
    assert "Sub" not in ops


def test_pooling_moves_ahead_of_relu_and_bias():
    arrays = random_arrays(x=(2, 3, 8, 8), w=(4, 3, 3, 3), b=(4,))
    graph = graph_of(
        lambda x, w, b: op.MaxPool(op.Relu(op.Conv(x, w, b)), kernel_shape=[2, 2], strides=[2, 2]), arrays
    )
    prepared = passes.prepare(graph)
    assert [node.op for node in prepared.nodes if node.op != "Reshape"] == ["Conv", "MaxPool", "Add", "Relu"]
    assert_same_results(graph, prepared, arrays)


def test_a_narrow_frozen_weight_is_widened_again_for_each_reader():
    def function(x, w):
        wide = w.astype(np.float32)
        return op.Relu(x @ wide) @ wide.mT

    arrays = random_arrays(x=(2, 128), w=(128, 256))
    arrays["w"] = arrays["w"].astype(np.float16)
    graph = graph_of(function, arrays)
    again = passes.drop_marks(simplify(passes.widen_at_use(graph, {"x"})))
    assert ops_of(again) == {"Cast": 2, "MatMul": 2, "Relu": 1, "Transpose": 1}
    assert ops_of(passes.widen_at_use(graph, {"x", "w"})) == ops_of(graph)
    assert_same_results(graph, again, arrays)
