"""ONNX Runtime's own attention ops, expanded into standard ones."""

import numpy as np

from onward.errors import UnsupportedError
from onward.ir.builder import emit, op
from onward.ir.ops.attention import Attended, attend, band_mask, merge_heads, split_heads
from onward.ir.reading.opsets.attention import after_past, rotate_heads, within
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.value import Value, constant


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
    allowed = within(mask.slice(0, 0, batch), keys)
    return allowed if mask.size == batch else allowed & ~within(mask.slice(0, batch, 2 * batch), keys)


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
def _attention(source: SourceNode) -> list[Value]:
    attrs = source.attrs
    _refuse(source, **{name: attrs.get(name) for name in ("do_rotary", "past_present_share_buffer")})
    x, weights = source.required(2)
    bias, mask, past, score_bias = source.optionals(6)[2:]
    projected = x @ weights if bias is None else x @ weights + bias
    parts = _split(projected, attrs.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3)
    query, key, value = (split_heads(part, attrs["num_heads"]) for part in parts)
    if past is not None:
        key, value = after_past(past.take(0), key), after_past(past.take(1), value)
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
    key, value = after_past(past_key, key), after_past(past_value, value)
    attended = _attend(
        source, query, key, value, mask, score_bias, 0 if past_key is None else past_key.shape[2]
    )
    return [merge_heads(attended.output), key, value]


@importer("com.microsoft.GroupQueryAttention")
def _group_query_attention(source: SourceNode) -> list[Value]:
    """Training reads whole sequences, so the cache must be absent or empty."""
    attrs, heads, shared = source.attrs, source.attrs["num_heads"], source.attrs["kv_num_heads"]
    (query,) = source.required(1)
    key, value, past, _, last, _, cos, sin, positions, bias = source.optionals(11)[1:]
    later = ("head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    _refuse(source, a_filled_cache=past is not None and past.size, the_qk_output=source.outputs > 3)
    _refuse(source, smooth_softmax=attrs.get("smooth_softmax") == 1, position_ids=positions)
    _refuse(source, **dict(zip(later, source.optionals(17)[11:], strict=True)))
    if key is None or value is None:
        size = query.shape[2] // (heads + 2 * shared)
        query, key, value = _split(query, [heads * size, shared * size, shared * size])
    query, key, value = split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)
    length = query.shape[2]
    if attrs.get("do_rotary") and cos is not None and sin is not None:
        cos, sin = (table.slice(0, 0, length).unsqueeze(0) for table in (cos, sin))
        query, key = (
            rotate_heads(x, cos, sin, 0, bool(attrs.get("rotary_interleaved"))) for x in (query, key)
        )
    masks = [bias, None if last is None else within(last + 1, key.shape[2])]
    if attrs.get("causal", 1):
        window = attrs.get("local_window_size", -1)
        masks.append(band_mask(length, key.shape[2], left=window - 1 if window > 0 else None))
    attended = attend(
        query, key, value, masks, scale=attrs.get("scale") or None, softcap=attrs.get("softcap", 0)
    )
    return [merge_heads(attended.output), key, value]


@importer("com.microsoft.RotaryEmbedding")
def _rotary_embedding(source: SourceNode) -> Value:
    attrs = source.attrs
    _refuse(source, is_packed_batching=attrs.get("is_packed_batching"), scale=attrs.get("scale", 1) != 1)
    x, positions, cos, sin = source.required(4)
    if positions.ndim < 2:  # the first position of every row
        positions = positions.reshape((1, 1)) + np.arange(x.shape[-2])
    if pairs := attrs.get("rotary_embedding_dim", 0) // 2:
        cos, sin = cos.slice(1, 0, pairs), sin.slice(1, 0, pairs)
    heads = attrs.get("num_heads") or x.shape[-1] // (2 * cos.shape[1])
    return rotate_heads(x, cos.take(positions), sin.take(positions), heads, bool(attrs.get("interleaved")))
