"""The standard's Attention and RotaryEmbedding, which are newer than the IR's opset."""

import math

import numpy as np

from onward.errors import ShapeError
from onward.ir.builder import op
from onward.ir.ops.attention import attend, band_mask, merge_heads, rotate, split_heads
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import TensorType
from onward.ir.value import Value, constant, full


def after_past(past: Value | None, new: Value) -> Value:
    return new if past is None or not past.shape[2] else op.Concat(past, new, axis=2)


def within(lengths: Value, keys: int) -> Value:
    """[batch, 1, 1, keys]: true for the first `lengths[row]` keys of each row."""
    return constant(np.arange(keys), lengths.dtype) < lengths.reshape((-1, 1, 1, 1))


def rotate_heads(x: Value, cos: Value, sin: Value, heads: int, interleaved: bool) -> Value:
    """Rotates `x`, whose heads are split or merged, by angles [batch, length, pairs]."""
    if x.ndim == 4:
        return rotate(x, cos.unsqueeze(1), sin.unsqueeze(1), interleaved=interleaved)
    if heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"{x.shape[2]} features cannot be split into {heads} heads; set num_heads")
    by_head = x.reshape((*x.shape[:2], heads, x.shape[2] // heads))
    return rotate(by_head, cos.unsqueeze(2), sin.unsqueeze(2), interleaved=interleaved).reshape(x.shape)


def _lengthened(mask: Value | None, keys: int) -> Value | None:
    """A mask that is too short hides the keys beyond it."""
    if mask is None or not mask.ndim or mask.shape[-1] >= keys:
        return mask
    mask = mask if mask.dtype == bool or mask.is_float else mask.astype(np.float32)
    rest = TensorType(mask.dtype, (*mask.shape[:-1], keys - mask.shape[-1]))
    return op.Concat(mask, full(rest, -math.inf if mask.is_float else 0), axis=-1)


@importer("Attention")
def _attention(source: SourceNode) -> list[Value]:
    """`softmax_precision` is ignored, since it changes only the rounding."""
    attrs = source.attrs
    query, key, value = source.required(3)
    mask, past_key, past_value, lengths = source.optionals(7)[3:]
    if merged := query.ndim == 3:
        query = split_heads(query, attrs.get("q_num_heads", 0))
        key, value = (split_heads(x, attrs.get("kv_num_heads", 0)) for x in (key, value))
    key, value = after_past(past_key, key), after_past(past_value, value)
    queries, keys = query.shape[2], key.shape[2]
    masks = [_lengthened(mask, keys), None if lengths is None else within(lengths, keys)]
    left, right = (attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if attrs["is_causal"] else right
    if max(left, right) >= 0:
        offset: Value | int = 0 if past_key is None else past_key.shape[2]
        offset = offset if lengths is None else lengths.reshape((-1, 1, 1, 1)) - queries
        left, right = (None if bound < 0 else bound for bound in (left, right))
        masks.append(band_mask(queries, keys, offset, left=left, right=right))
    output, *stages = attend(query, key, value, masks, scale=attrs.get("scale"), softcap=attrs["softcap"])
    return [merge_heads(output) if merged else output, key, value, stages[attrs["qk_matmul_output_mode"]]]


@importer("RotaryEmbedding")
def _rotary_embedding(source: SourceNode) -> Value:
    x, cos, sin = source.required(3)
    if (positions := source.optionals(4)[3]) is not None:
        cos, sin = cos.take(positions), sin.take(positions)
    return rotate_heads(x, cos, sin, source.attrs.get("num_heads", 0), bool(source.attrs["interleaved"]))
