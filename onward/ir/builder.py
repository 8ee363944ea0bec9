"""Adding nodes: `op.Relu(x)` for one output, `emit` for the general case."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from onward.ir.inference import DynamicShapeError, infer, infer_from_data
from onward.ir.schema import OWN_DOMAIN, RANDOM, default_attributes, plain, split_domain, type_variables
from onward.ir.types import FLOAT32, INT64, Array, DType, Shape, TensorType
from onward.ir.value import Node, Operand, Value, constant

# Set while ops run one by one, where a shape may depend on elements.
elements_of: ContextVar[Callable[[Value], Array] | None] = ContextVar("elements_of", default=None)


def emit(
    name: str,
    inputs: Sequence[Operand | None],
    attrs: Mapping[str, Any] | None = None,
    *,
    outputs: int = 1,
    types: Sequence[TensorType] | None = None,
) -> tuple[Value, ...]:
    """Adds a node and returns its outputs.

    Attributes that are absent or None take their defaults. `types` states the outputs of an op that ONNX
    cannot infer: Onward's own ops, control flow, and ops whose shape operands are not static.
    """
    operands = _as_values(name, inputs)
    attributes = default_attributes(name)
    if attrs:
        attributes = attributes | {key: plain(value) for key, value in attrs.items() if value is not None}
    if types is None:
        try:
            types = infer(name, operands, attributes, outputs)
        except DynamicShapeError:
            if (look := elements_of.get()) is None:
                raise
            operands, types = infer_from_data(name, operands, attributes, outputs, look)
    return _add(name, operands, attributes, types)


def own_op(name: str, shape: Shape, *inputs: Value, **attrs: Any) -> Value:
    """Adds the op `onward.<name>`, with one output of `shape` and the dtype of the first input."""
    return emit(f"{OWN_DOMAIN}.{name}", inputs, attrs, types=[TensorType(inputs[0].dtype, shape)])[0]


def replay(node: Node, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
    """Adds a copy of `node` that reads `inputs`."""
    for old, new in zip(node.inputs, inputs, strict=True):
        if old is not None and new is not None and old.type is not new.type and old.type != new.type:
            return emit(node.op, inputs, node.attrs, outputs=len(node.outputs))
    outputs = node.outputs
    return _add(node.op, inputs, node.attrs, [y.type for y in outputs] if outputs[1:] else (outputs[0].type,))


def _add(
    name: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], types: Sequence[TensorType]
) -> tuple[Value, ...]:
    for operand in inputs:
        if operand is not None and not operand.static:
            static = name in ("Shape", "Size")
            break
    else:
        static = name not in RANDOM and "captured" not in attrs and not split_domain(name)[0]
    return Node(name, inputs, attrs, types, static).outputs


def _as_values(name: str, inputs: Sequence[Operand | None]) -> list[Value | None]:
    values = [
        operand
        if operand is None or isinstance(operand, Value)
        else constant(operand, _literal_dtype(name, inputs, position))
        for position, operand in enumerate(inputs)
    ]
    while values and values[-1] is None:
        values.pop()
    return values


def _literal_dtype(name: str, inputs: Sequence[Operand | None], position: int) -> DType:
    """The dtype of the operand that a literal must agree with. Without one, float32 or int64."""
    variables = type_variables(name)
    last = len(variables) - 1  # a variadic input repeats
    for other, operand in enumerate(inputs if variables else ()):
        if isinstance(operand, Value) and variables[min(other, last)] == variables[min(position, last)]:
            return operand.dtype
    literal = np.asarray(inputs[position])
    if isinstance(inputs[position], np.ndarray) or literal.dtype.kind == "b":
        return literal.dtype
    return FLOAT32 if literal.dtype.kind == "f" and literal.size else INT64


class _Op(Protocol):
    def __call__(self, *inputs: Operand | None, **attrs: Any) -> Value: ...


class _Ops:
    """Every standard op as a function of its inputs and attributes, which returns its first output."""

    def __getitem__(self, name: str) -> _Op:
        return lambda *inputs, **attrs: emit(name, inputs, attrs)[0]

    def __getattr__(self, name: str) -> _Op:
        function = vars(self)[name] = self[name]
        return function


op = _Ops()
