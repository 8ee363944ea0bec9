"""What the ONNX standard says about an op at the IR's opset."""

from functools import cache
from typing import Any

import numpy as np
import onnx

# Later opsets lack CUDA kernels for common ops.
OPSET = 21
IR_VERSION = 10
OWN_DOMAIN = "onward"
# Gives its operand unchanged, but keeps what is computed from it from being merged with an equal node.
BARRIER = "onward.Barrier"

# Ops that treat every element alike and broadcast their operands.
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh
    ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    f"Reduce{kind}"
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
# Ops that give their first operand another shape and move no data.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# Ops whose result shares the memory of their first operand.
VIEWS = RESHAPES | {"Identity"}
# Equal operands do not give equal results, so these are neither folded nor merged.
RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike"}
    | {"RandomUniform", "RandomUniformLike"}
)


def split_domain(op: str) -> tuple[str, str]:
    """`com.microsoft.FusedMatMul` is the op `FusedMatMul` of the domain `com.microsoft`."""
    domain, _, name = op.rpartition(".")
    return domain, name


@cache
def schema_of(op: str, opset: int = OPSET) -> onnx.defs.OpSchema | None:
    domain, name = split_domain(op)
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def default_attributes(op: str, opset: int = OPSET) -> dict[str, Any]:
    schema = schema_of(op, opset)
    return {
        name: plain(onnx.helper.get_attribute_value(attribute.default_value))
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type
    }


@cache
def type_variables(op: str) -> tuple[str, ...]:
    """The type variable of each formal input: operands that share one have the same dtype."""
    schema = schema_of(op)
    return tuple(formal.type_str for formal in schema.inputs) if schema else ()


def plain(attribute: Any) -> Any:
    """An attribute in plain Python types: bytes become text, and lists become tuples."""
    if type(attribute) in (int, float, str):
        return attribute
    if isinstance(attribute, bytes):
        return attribute.decode()
    if isinstance(attribute, list | tuple | range):
        return tuple(plain(item) for item in attribute)
    if isinstance(attribute, bool):
        return int(attribute)
    return attribute.item() if isinstance(attribute, np.generic) else attribute


def attribute_type(attribute: Any) -> int:
    """The type that a schema declares for an attribute, as in `AttributeProto`."""
    return int(attribute.type)
