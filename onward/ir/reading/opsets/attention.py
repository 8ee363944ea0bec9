"""Attention and rotary embeddings, the standard's and ONNX Runtime's own, expanded into simpler ops."""

import math

import numpy as np

from onward.errors import ShapeError, UnsupportedError
from onward.ir.builder import emit, op
from onward.ir.ops.attention import Attended, attend, band_mask, merge_heads, rotate, split_heads
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import TensorType
from onward.ir.value import Value, constant, full


def _after_past(past: Value | None, new: Value) -> Value:
    return new if past is None or not past.shape[2] else op.Concat(past, new, axis=2)


def _within(lengths: Value, keys: int) -> Value:
    """[batch, 1, 1, keys]: true for the first `lengths[row]` keys of each row."""
    return constant(np.arange(keys), lengths.dtype) < lengths.reshape((-1, 1, 1, 1))


def _rotate_heads(x: Value, cos: Value, sin: Value, heads: int, interleaved: bool) -> Value:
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
def _attention(source: SourceNode, query: Value, key: Value, value: Value) -> list[Value]:
    """`softmax_precision` is ignored, since it changes only the rounding."""
    attrs = source.attrs
    mask, past_key, past_value, lengths = source.optionals(7)[3:]
    if merged := query.ndim == 3:
        query = split_heads(query, attrs.get("q_num_heads", 0))
        key, value = (split_heads(x, attrs.get("kv_num_heads", 0)) for x in (key, value))
    key, value = _after_past(past_key, key), _after_past(past_value, value)
    queries, keys = query.shape[2], key.shape[2]
    masks = [_lengthened(mask, keys), None if lengths is None else _within(lengths, keys)]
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
def _rotary_embedding(source: SourceNode, x: Value, cos: Value, sin: Value) -> Value:
    if (positions := source.optional(3)) is not None:
        cos, sin = cos.take(positions), sin.take(positions)
    return _rotate_heads(x, cos, sin, source.attrs.get("num_heads", 0), bool(source.attrs["interleaved"]))


def _refuse(source: SourceNode, **features: object) -> None:
    """Names the features that the node uses, of those that have no expansion."""
    if used := [name for name, given in features.items() if isinstance(given, Value) or given]:
        raise UnsupportedError(
            f"{source.op} with {' and '.join(used)} cannot be expanded into standard ops; "
            "use the model as it was before ONNX Runtime's optimizer fused it"
        )


def _split(x: Value, sizes: list[int]) -> tuple[Value, ...]:
    return emit("Split", [x, sizes], {"axis": -1}, outputs=len(sizes))


def _allowed(source: SourceNode, mask: Value, batch: int, keys: int) -> Value:
    """Reads a mask of ones and zeros, of lengths, or of ends followed by starts."""
    _refuse(source, a_4d_mask=mask.ndim > 3, packed_lengths=mask.ndim == 1 and mask.size > 2 * batch)
    if mask.ndim > 1:
        return mask.reshape((mask.shape[0], 1, -1, mask.shape[-1])) > 0
    allowed = _within(mask.slice(0, 0, batch), keys)
    return allowed if mask.size == batch else allowed & ~_within(mask.slice(0, batch, 2 * batch), keys)


def _attend(
    source: SourceNode,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    past: int,
) -> Attended:
    batch, _, queries, _ = query.shape
    masks = [bias]
    if mask is not None:  # a finite penalty, as in the kernel: a row without keys attends to them all
        penalty = source.attrs.get("mask_filter_value", -10000.0)
        masks.append(op.Where(_allowed(source, mask, batch, key.shape[2]), constant(0, query.dtype), penalty))
    if source.attrs.get("unidirectional") and queries > 1:
        _refuse(source, unidirectional_cross_attention=past + queries != key.shape[2])
        masks.append(band_mask(queries, key.shape[2], past))
    return attend(query, key, value, masks, scale=source.attrs.get("scale") or None)


@importer("com.microsoft.Attention")
def _fused_attention(source: SourceNode, x: Value, weights: Value) -> list[Value]:
    attrs = source.attrs
    _refuse(source, **{name: attrs.get(name) for name in ("do_rotary", "past_present_share_buffer")})
    bias, mask, past, score_bias = source.optionals(6)[2:]
    projected = x @ weights if bias is None else x @ weights + bias
    parts = _split(projected, attrs.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3)
    query, key, value = (split_heads(part, attrs["num_heads"]) for part in parts)
    if past is not None:
        key, value = _after_past(past.take(0), key), _after_past(past.take(1), value)
    attended = _attend(source, query, key, value, mask, score_bias, key.shape[2] - query.shape[2])
    present = [op.Concat(key.unsqueeze(0), value.unsqueeze(0), axis=0)] if source.outputs > 1 else []
    return [merge_heads(attended.output), *present]


@importer("com.microsoft.MultiHeadAttention")
def _multi_head_attention(source: SourceNode) -> list[Value]:
    _, _, value, bias, mask, score_bias, past_key, past_value, past_length, beams = source.optionals(10)
    _refuse(source, packed_operands=value is None, past_sequence_length=past_length, cache_indirection=beams)
    _refuse(source, the_qk_output=source.outputs > 3)
    operands = source.required(3)
    if bias is not None:  # keys and values that come split into heads hold their bias already
        width = operands[0].shape[2]
        biases = _split(bias, [width, width, bias.size - 2 * width])
        operands = [x + b if x.ndim == 3 else x for x, b in zip(operands, biases, strict=True)]
    query, key, value = (split_heads(x, source.attrs["num_heads"]) if x.ndim == 3 else x for x in operands)
    key, value = _after_past(past_key, key), _after_past(past_value, value)
    attended = _attend(
        source, query, key, value, mask, score_bias, 0 if past_key is None else past_key.shape[2]
    )
    return [merge_heads(attended.output), key, value]


@importer("com.microsoft.GroupQueryAttention")
def _group_query_attention(source: SourceNode, query: Value) -> list[Value]:
    """Training reads whole sequences, so the cache must be absent or empty."""
    attrs, heads, shared = source.attrs, source.attrs["num_heads"], source.attrs["kv_num_heads"]
    key, value, past, _, last, _, cos, sin, positions, bias = source.optionals(11)[1:]
    later = ("head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    _refuse(source, a_filled_cache=past is not None and past.size, the_qk_output=source.outputs > 3)
    _refuse(source, smooth_softmax=attrs.get("smooth_softmax") == 1)
    _refuse(source, **dict(zip(later, source.optionals(17)[11:], strict=True)))
    if key is None or value is None:
        size = query.shape[2] // (heads + 2 * shared)
        query, key, value = _split(query, [heads * size, shared * size, shared * size])
    query, key, value = split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)
    length = query.shape[2]
    if attrs.get("do_rotary") and cos is not None and sin is not None:
        cos, sin = (
            table.slice(0, 0, length).unsqueeze(0) if positions is None else table.take(positions)
            for table in (cos, sin)
        )
        query, key = (
            _rotate_heads(x, cos, sin, 0, bool(attrs.get("rotary_interleaved"))) for x in (query, key)
        )
    masks = [bias, None if last is None else _within(last + 1, key.shape[2])]
    if attrs.get("causal", 1):
        window = attrs.get("local_window_size", -1)
        masks.append(band_mask(length, key.shape[2], left=window - 1 if window > 0 else None))
    attended = attend(
        query, key, value, masks, scale=attrs.get("scale") or None, softcap=attrs.get("softcap", 0)
    )
    return [merge_heads(attended.output), key, value]


@importer("com.microsoft.RotaryEmbedding")
def _fused_rotary_embedding(source: SourceNode, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    attrs = source.attrs
    _refuse(source, is_packed_batching=attrs.get("is_packed_batching"), scale=attrs.get("scale", 1) != 1)
    if positions.ndim < 2:  # the first position of every row
        positions = positions.reshape((1, 1)) + np.arange(x.shape[-2])
    if pairs := attrs.get("rotary_embedding_dim", 0) // 2:
        cos, sin = cos.slice(1, 0, pairs), sin.slice(1, 0, pairs)
    heads = attrs.get("num_heads") or x.shape[-1] // (2 * cos.shape[1])
    return _rotate_heads(x, cos.take(positions), sin.take(positions), heads, bool(attrs.get("interleaved")))
