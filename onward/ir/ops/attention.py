"""Scaled dot-product attention and rotary embeddings, as formulas on values."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from onward.errors import ShapeError
from onward.ir.builder import op
from onward.ir.constants import array_of
from onward.ir.ops.indexing import flipped
from onward.ir.types import DType
from onward.ir.value import Value, constant


class Attended(NamedTuple):
    """The result, and the stages [batch, heads, queries, keys] on the way. Unused stages cost nothing."""

    output: Value
    products: Value
    capped: Value
    scores: Value  # with the masks added
    weights: Value  # after dropout


def attend(
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value | None] = (),
    *,
    scale: float | None = None,
    softcap: float = 0,
    dropout: Callable[[Value], Value] | None = None,
) -> Attended:
    """Attention over operands [batch, heads, length, size]. Query heads may share a key and value head.

    A mask broadcasts to [batch, heads, queries, keys]. A boolean one is true where a query may look, and any
    other is added to the scores. A query that may look nowhere gets zeros, and passes no gradient on.
    """
    if query.shape[1] % key.shape[1]:
        raise ShapeError(f"{query.shape[1]} query heads cannot share {key.shape[1]} key heads evenly")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    products = _by_shared_head(query * scale, key.mT)
    capped = op.Tanh(products * (1 / softcap)) * softcap if softcap else products
    bias = _as_bias([mask for mask in masks if mask is not None], query.dtype)
    scores = capped if bias is None else capped + bias
    # Fully masked queries are fixed in the mask and in the output, which are both smaller than the scores.
    sees = None if bias is None else _sees_a_key(bias)
    weights = op.Softmax(scores if sees is None else capped + op.Where(sees, bias, 0), axis=-1)
    weights = dropout(weights) if dropout else weights
    output = _by_shared_head(weights, value)
    if sees is not None:
        output, weights = output.masked(sees), weights.masked(sees)
    return Attended(output, products, capped, scores, weights)


def _by_shared_head(rows: Value, matrices: Value) -> Value:
    """`rows @ matrices` for grouped-query attention. Heads that share a matrix are stacked, not copied."""
    batch, heads, length, size = rows.shape
    shared = matrices.shape[1]
    product = rows.reshape((batch, shared, heads // shared * length, size)) @ matrices
    return product.reshape((batch, heads, length, matrices.shape[-1]))


def _as_bias(masks: Sequence[Value], dtype: DType) -> Value | None:
    terms = [
        op.Where(mask, constant(0, dtype), -math.inf) if mask.dtype == bool else mask.astype(dtype)
        for mask in masks
    ]
    return reduce(operator.add, terms) if terms else None


def _sees_a_key(bias: Value) -> Value | None:
    """Whether each query may look anywhere, or None where all are known to."""
    if bias.static:
        seeing = (np.atleast_1d(array_of(bias)) > -math.inf).any(-1, keepdims=True)
        return None if seeing.all() else constant(seeing)
    return bias.max(-1 if bias.ndim else None, keepdims=True) > -math.inf


def band_mask(
    queries: int, keys: int, offset: Value | int = 0, *, left: int | None = None, right: int | None = 0
) -> Value:
    """True where a key is at most `left` before and `right` after its query: the causal mask, by default.

    Query `i` stands at key `i + offset`. A bound of None means no limit.
    """
    distances = constant(np.arange(keys) - np.arange(queries)[:, None], np.int64) - offset
    bounds = [] if right is None else [distances <= right]
    bounds += [] if left is None else [distances >= -left]
    return reduce(operator.and_, bounds, constant(True))


def split_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] -> [batch, heads, length, size]"""
    batch, length, width = x.shape
    if heads < 1 or width % heads:
        raise ShapeError(f"{width} features cannot be split into {heads} heads")
    return x.reshape((batch, length, heads, width // heads)).moveaxis(2, 1)


def merge_heads(x: Value) -> Value:
    """The inverse of `split_heads`."""
    batch, heads, length, size = x.shape
    return x.moveaxis(1, 2).reshape((batch, length, heads * size))


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotates pairs of the leading features of `x` by angles [..., pairs], and keeps the other features.

    A pair is two neighbours if `interleaved`, else the same place in the two halves.
    """
    pairs, size = cos.shape[-1], x.shape[-1]
    if 2 * pairs > size:
        raise ShapeError(f"{pairs} angles need {2 * pairs} features, and a head has {size}")
    axis = -1 if interleaved else -2
    rotated = x.slice(-1, 0, 2 * pairs) if 2 * pairs < size else x
    paired = rotated.reshape((*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))))
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    swapped = flipped(paired, axis)
    rotated = (paired * cos + swapped * op.Concat(-sin, sin, axis=axis)).reshape(rotated.shape)
    return op.Concat(rotated, x.slice(-1, 2 * pairs, size), axis=-1) if 2 * pairs < size else rotated
