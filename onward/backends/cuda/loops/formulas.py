"""The Triton expression for each element-wise op, by dtype.

Triton's own `/`, `tl.sqrt` and `tl.exp` are approximations, so these use the rounded forms and libdevice.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.ir import DType, Node
from onward.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from onward.passes.fusion.loops.expressions import CHECKED_INDEX

TRITON_TYPES = {
    FLOAT64: "tl.float64",
    FLOAT32: "tl.float32",
    BFLOAT16: "tl.bfloat16",
    FLOAT16: "tl.float16",
    INT32: "tl.int32",
    INT64: "tl.int64",
    BOOL: "tl.int1",
    np.dtype(np.int8): "tl.int8",
    np.dtype(np.uint8): "tl.uint8",
}

_LIBDEVICE = ("Atan", "Cos", "Erf", "Exp", "Log", "Sin", "Tanh")
_SLOW = (*_LIBDEVICE, "Div", "Mod", "Pow", "Reciprocal", "Sigmoid", "Softplus", "Sqrt")
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Equal": "==", "Greater": ">", "Less": "<"}
_SIGNS |= {"GreaterOrEqual": ">=", "LessOrEqual": "<="}
_NUMBERS = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()} | {
    "Abs": "tl.abs({0})",
    "Max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "Min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "Neg": "{0} * -1",  # older versions compute `-x` as `0 - x`, which loses the sign of zero
    "Relu": "tl.where({0} < 0, 0, {0})",
    "Sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "Where": "tl.where({0}, {1}, {2})",
}
_FLOATS = {name: f"libdevice.{name.lower()}({{0}})" for name in _LIBDEVICE} | {
    "Ceil": "tl.ceil({0})",
    "Div": "tl.div_rn({0}, {1})",
    "Floor": "tl.floor({0})",
    "IsNaN": "{0} != {0}",
    "Pow": "libdevice.pow({0}, {1})",
    "Reciprocal": "tl.div_rn(1.0, {0})",
    "Round": "libdevice.rint({0})",
    "Sigmoid": "tl.div_rn(1.0, 1 + libdevice.exp(-{0}))",
    "Softplus": "tl.where({0} < 0, 0, {0}) + libdevice.log1p(libdevice.exp(-tl.abs({0})))",
    "Sqrt": "tl.sqrt_rn({0})",
}
# On tensors, Triton's `//` and `%` round toward zero, as in C.
_INTEGERS = {
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "Div": "{0} // {1}",
    "Mod": "{0} % {1}",
}
_FLOORED_MOD = "{0} % {1} + tl.where(({0} % {1} != 0) & (({0} < 0) ^ ({1} < 0)), {1}, 0)"
_BY_DTYPE = {
    FLOAT64: _NUMBERS | {"Div": "{0} / {1}"},  # which is rounded, in this dtype
    FLOAT32: _NUMBERS | _FLOATS,
    INT32: _NUMBERS | _INTEGERS,
    INT64: _NUMBERS | _INTEGERS,
    BOOL: {"And": "{0} & {1}", "Or": "{0} | {1}", "Xor": "{0} ^ {1}", "Not": "~{0}", "Equal": "{0} == {1}"},
}


def can_compute(node: Node) -> bool:
    dtype, result = node.operands[-1].dtype, node.outputs[0].dtype
    if node.op in ("Max", "Min", "Pow") and [x.dtype for x in node.operands] != [result, result]:
        return False
    return formula(node.op, dtype, result, node.attrs) is not None


def formula(op: str, operand: DType, result: DType, attrs: Mapping[str, Any]) -> str | None:
    """An expression with `{0}`, `{1}` for the operands, the last of which has the dtype `operand`."""
    if op == "Cast":
        return _cast(operand, result)
    if op == CHECKED_INDEX:  # it cannot fail, so the fusion turns what a wrong index picks into NaN
        return f"tl.where({{0}} < 0, {{0}} + {int(attrs['size'])}, {{0}}).to(tl.int32)"
    if op == "Mod" and operand in (INT32, INT64) and not attrs["fmod"]:
        return _FLOORED_MOD
    return _BY_DTYPE.get(operand, {}).get(op)


def op_cost(op: str) -> int:
    return 0 if op == "Cast" else 8 if op in _SLOW else 1


def literal(number: np.generic) -> str:
    """A scalar of the number's own dtype."""
    dtype = TRITON_TYPES[number.dtype]
    if number.dtype.kind in "biu":
        return f"tl.full((), {int(number.item())}, {dtype})"
    real, wide = float(number.item()), FLOAT64 if number.dtype == FLOAT64 else FLOAT32
    code = f"tl.full((), {real!r}, {TRITON_TYPES[wide]})"
    if not math.isfinite(real) or repr(real) == "-0.0":  # Triton has no literals for these
        bits = int(np.float32(real).view(INT32))
        code = f"tl.full((), {bits}, tl.int32).to(tl.float32, bitcast=True)"
    return code if number.dtype == FLOAT32 else f"{code}.to({dtype})"


def _cast(old: DType, new: DType) -> str:
    code = "{0}"
    if old != new and FLOAT32 not in (old, new) and {old, new} & {BFLOAT16, FLOAT16}:
        code += ".to(tl.float32)"
    if new == BOOL:
        return f"{code} != 0"
    if new.itemsize == 1 and old.kind not in "biu":  # wraps around, where a direct cast would saturate
        code += ".to(tl.int32)"
    return f"{code}.to({TRITON_TYPES[new]})"
