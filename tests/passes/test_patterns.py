import pytest

from onward import ir
from onward.ir import op
from onward.ir.types import FLOAT32
from onward.passes.patterns import AnyOf, Capture, Op, Scalar

X, Y = (ir.placeholder(ir.TensorType(FLOAT32, shape)) for shape in [(2, 3), (3,)])


def test_nested_operands_are_captured():
    total = X + Y
    found = Op(("Relu", "Tanh"), Op("Add", "a", "b", name="sum")).match(op.Tanh(total))
    assert found == {"a": X, "b": Y, "sum": total}
    assert found.node("sum") is total.node


def test_a_match_without_captures_is_true():
    assert Op("Add").match(X + Y)
    assert Op("Add", "_", "_").match(X + Y) == {}


@pytest.mark.parametrize("value", [X, X * Y, op.Max(X, Y, X)], ids=["input", "other op", "more operands"])
def test_other_values_do_not_match(value):
    assert Op(("Add", "Max"), "a", "b").match(value) is None


def test_only_commutative_operands_are_swapped():
    pattern = Op(("Mul", "Div"), "x", Scalar("factor"))
    found = pattern.match(2 * X)
    assert (found["x"], found.scalar("factor")) == (X, 2)
    assert pattern.match(X / 2)
    assert pattern.match(2 / X) is None
    assert [found["a"] for found in Op("Add", "a", "b").matches(X + Y)] == [X, Y]


def test_a_scalar_is_a_constant_of_one_element():
    pattern = Op("Add", "_", Scalar(where=lambda number: number > 0))
    assert pattern.match(X + 1)
    for value in (X + -1, X + Y, X + ir.constant([1, 1, 1], FLOAT32)):
        assert pattern.match(value) is None


def test_a_repeated_name_is_one_value_and_the_search_backtracks():
    pattern = Op("Sub", Op("Add", "a", "b"), "a")
    assert pattern.match((X + Y) - Y) == {"a": Y, "b": X}
    assert pattern.match((X + X) - Y) is None


def test_options_are_tried_in_order():
    pattern = AnyOf(Op("Relu", "x"), Capture("x", where=lambda x: x.ndim == 2))
    y = op.Relu(X)
    assert [found["x"] for found in pattern.matches(y)] == [X, y]
    assert pattern.match(Y) is None


def test_single_use_counts_readers_and_outputs():
    pattern = Op("Relu", Op("Add", single_use=True))
    total = X + Y
    y = op.Relu(total)
    for others, expected in [({}, True), ({"z": total}, False), ({"z": -total}, False)]:
        graph = ir.Graph({"x": X, "y": Y}, {"y": y, **others})
        assert bool(pattern.match(y, graph)) == expected
