"""The C for each element-wise op, by dtype. The functions are those of `backends/cpu/c/functions.h`."""

import math
from typing import NamedTuple

import numpy as np

from onward.ir import DType, Node, scalar_of
from onward.ir.types import BFLOAT16, BOOL, FLOAT32, INT32, INT64

# An int64 index into an axis of `size`, checked, counted from the start and narrowed to int32.
CHECKED_INDEX = "native.CheckedIndex"


class Storage(NamedTuple):
    name: str  # as in `gather_f32`
    element: str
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
_NUMBERS = {"Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Neg": "-{0}"} | {
    name: f"CONVERT({{0}} {sign} {{1}}, i32v)" for name, sign in _COMPARISONS.items()
}
_SLOW = ("Erf", "Exp", "Log", "Sigmoid", "Sqrt", "Tanh")
_FLOATS = {name: f"{name.lower()}_f32({{0}})" for name in (*_SLOW, "Abs", "Relu", "Sign")} | {
    "Div": "{0} / {1}",
    "IsNaN": "{0} != {0}",
    "Max": "max_f32({0}, {1})",
    "Min": "min_f32({0}, {1})",
    "Reciprocal": "1 / {0}",
    "Where": "select_f32({0}, {1}, {2})",
}
_TRUTHS = {"And": "{0} & {1}", "Or": "{0} | {1}", "Xor": "{0} ^ {1}", "Not": "~{0}", "Equal": "{0} == {1}"}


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
    BOOL: _TRUTHS,
}


def code_of(node: Node) -> str | None:
    """None if no loop computes this node element by element."""
    if not node.operands or any(value.dtype not in STORAGE for value in (*node.operands, *node.outputs)):
        return None
    dtype = node.operands[-1].dtype
    if node.op == "Cast":
        return _cast(dtype, node.outputs[0].dtype)
    if node.op == CHECKED_INDEX:
        return f"checked_index({{0}}, {int(node.attrs['size'])}, {{n}}, &failed)"
    if node.op in ("Max", "Min") and len(node.operands) != 2:
        return None
    if node.op in ("Div", "Mod") and dtype in (INT32, INT64):
        return _integer_division(node)
    return _BY_DTYPE.get(dtype, {}).get(node.op)


def cost_of_op(node: Node) -> int:
    """Roughly in additions."""
    return 8 if node.op in (*_SLOW, "Div", "Mod", "Reciprocal") else 1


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


def _integer_division(node: Node) -> str | None:
    """Only by a positive constant, which no lane can trap on."""
    if (scalar_of(node.operands[1]) or 0) <= 0:
        return None
    if node.op == "Div":
        return "{0} / {1}"
    return "{0} % {1}" if node.attrs["fmod"] else "{0} % {1} + ({1} & ({0} % {1} < 0))"
