"""The C expression for each element-wise op, by dtype. They call the functions of functions.h."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onward.ir import DType, Node, scalar_of
from onward.ir.types import BFLOAT16, BOOL, FLOAT32, INT32, INT64
from onward.passes.fusion.loops.expressions import CHECKED_INDEX


class Storage(NamedTuple):
    """How the C code spells a dtype."""

    name: str  # as in `gather_f32`
    element: str  # the type in memory
    register: str  # as in `f32v`


STORAGE = {
    FLOAT32: Storage("f32", "float", "f32"),
    BFLOAT16: Storage("bf16", "uint16_t", "f32"),
    INT32: Storage("i32", "int32_t", "i32"),
    INT64: Storage("i64", "int64_t", "i64"),
    BOOL: Storage("bool", "uint8_t", "i32"),
    np.dtype(np.uint8): Storage("u8", "uint8_t", "u8"),
}

_COMPARISONS = {"Equal": "==", "Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<="}
_NUMBERS = {"Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Div": "{0} / {1}", "Neg": "-{0}"} | {
    name: f"CONVERT({{0}} {sign} {{1}}, i32v)" for name, sign in _COMPARISONS.items()
}
_SLOW = ("Erf", "Exp", "Log", "Sigmoid", "Sqrt", "Tanh")
_FLOATS = {name: f"{name.lower()}_f32({{0}})" for name in (*_SLOW, "Abs", "Relu", "Sign")} | {
    "IsNaN": "{0} != {0}",
    "Max": "max_f32({0}, {1})",
    "Min": "min_f32({0}, {1})",
    "Reciprocal": "1 / {0}",
    "Where": "select_f32({0}, {1}, {2})",
}
_BOOLEANS = {"And": "{0} & {1}", "Or": "{0} | {1}", "Xor": "{0} ^ {1}", "Not": "~{0}", "Equal": "{0} == {1}"}


def _integers(register: str) -> dict[str, str]:
    return {
        "BitwiseAnd": "{0} & {1}",
        "BitwiseOr": "{0} | {1}",
        "BitwiseXor": "{0} ^ {1}",
        "Max": f"select_{register}(CONVERT({{0}} > {{1}}, i32v), {{0}}, {{1}})",
        "Min": f"select_{register}(CONVERT({{0}} < {{1}}, i32v), {{0}}, {{1}})",
        "Where": f"select_{register}({{0}}, {{1}}, {{2}})",
    }


_BY_DTYPE = {
    FLOAT32: _NUMBERS | _FLOATS,
    INT32: _NUMBERS | _integers("i32"),
    INT64: _NUMBERS | _integers("i64"),
    BOOL: _BOOLEANS,
}


def can_compute(node: Node) -> bool:
    dtype = node.operands[-1].dtype
    if node.op in ("Max", "Min") and len(node.operands) != 2:
        return False
    # Integer division traps on zero, even in an unused lane, so the divisor must be a positive constant.
    if node.op in ("Div", "Mod") and dtype in (INT32, INT64) and (scalar_of(node.operands[1]) or 0) <= 0:
        return False
    return formula(node.op, dtype, node.outputs[0].dtype, node.attrs) is not None


def formula(op: str, operand: DType, result: DType, attrs: Mapping[str, Any]) -> str | None:
    """A C expression with `{0}`, `{1}` for the operands and `{n}` for the number of lanes in use.

    `operand` is the dtype of the last operand, since the first of a Where is its condition.
    """
    if op == "Cast":
        return _cast(operand, result)
    if op == CHECKED_INDEX:
        return f"checked_index({{0}}, {int(attrs['size'])}, {{n}}, &failed)"
    if op == "Mod" and operand in (INT32, INT64):
        return "{0} % {1}" if attrs["fmod"] else "{0} % {1} + ({1} & ({0} % {1} < 0))"
    return _BY_DTYPE.get(operand, {}).get(op)


def op_cost(op: str) -> int:
    return 8 if op in (*_SLOW, "Div", "Mod", "Reciprocal") else 1


def literal(number: np.generic) -> str:
    """A vector with `number` in every lane."""
    register = STORAGE[number.dtype].register
    if register != "f32":
        whole = -int(bool(number)) if number.dtype == BOOL else int(number.item())
        return f"splat_{register}({'INT64_MIN' if whole == -(2**63) else whole})"
    real = float(number.item())
    if math.isfinite(real):
        return f"splat_f32({real.hex()}f)"
    return f"splat_f32({'NOT_A_NUMBER' if math.isnan(real) else 'INF' if real > 0 else '-INF'})"


def _cast(old: DType, new: DType) -> str | None:
    source, target = STORAGE[old].register, STORAGE[new].register
    if target == "u8":
        return None
    if new == BOOL:
        return "CONVERT({0} != 0, i32v)"
    if old == BOOL:
        return "(f32v)({0} & (i32v)splat_f32(1))" if target == "f32" else f"CONVERT({{0}} & 1, {target}v)"
    code = "{0}" if source == target else f"CONVERT({{0}}, {target}v)"
    return f"round_bf16({code})" if new == BFLOAT16 else code
