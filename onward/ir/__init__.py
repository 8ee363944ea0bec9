"""The graph: typed values, a builder, and reading and writing ONNX. Internal."""

# First, because `value` imports the builder only after it has defined what the builder needs.
from onward.ir.value import Node, Operand, Value, constant, full, placeholder, scope  # isort: skip
from onward.ir.builder import emit, op, replay
from onward.ir.constants import array_of, ints_of, scalar_of
from onward.ir.graph import Graph, Rewrite, ancestors
from onward.ir.ops.window import Window
from onward.ir.types import Array, DType, Shape, TensorType, inverse_permutation, type_of
from onward.ir.writing import to_model, to_proto
