"""Attention, as a function and as a layer."""

import numpy as np

from onward.errors import OnwardError, ShapeError
from onward.frontend.nn import init
from onward.frontend.nn.arguments import whole
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.layers.linear import Linear, linear
from onward.frontend.nn.module import Module
from onward.frontend.state import Parameter
from onward.frontend.tensor import Tensor, as_value
from onward.frontend.tensor.base import broadcast_shape
from onward.ir import Shape, Value
from onward.ir.ops.attention import Attended, attend, band_mask, merge_heads, split_heads
from onward.ir.types import BOOL


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """On [batch, heads, length, size]. A boolean mask is true where a query may look."""
    q, k, v = query.value, key.value, value.value
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ShapeError(
            f"Query {q.type}, key {k.type} and value {v.type} do not fit [batch, heads, length, size]."
        )
    masks = [] if attn_mask is None else [_as_mask(attn_mask)]
    scores = (*q.shape[:3], k.shape[2])
    if masks and broadcast_shape(scores, masks[0].shape) != scores:
        raise ShapeError(f"The mask is {masks[0].type}, which is larger than the scores, {list(scores)}.")
    return Tensor(_attend(q, k, v, masks, is_causal, dropout_p, scale).output)


def _attend(
    q: Value, k: Value, v: Value, masks: list[Value], causal: bool, p: float, scale: float | None = None
) -> Attended:
    masks = [*masks, band_mask(q.shape[2], k.shape[2])] if causal else masks
    return attend(q, k, v, masks, scale=scale, dropout=lambda w: dropout(Tensor(w), p, batch_axis=0).value)


def _as_mask(given: Tensor) -> Value:
    mask = as_value(given)
    if mask.dtype != BOOL and not mask.is_float:
        raise ShapeError(f"An attention mask holds booleans or floats, not {mask.type}. Use `.bool()`.")
    return mask


class MultiheadAttention(Module):
    """Its boolean masks are true where a query may not look, as those of PyTorch's layer are."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim, self.num_heads = whole("embed_dim", embed_dim), whole("num_heads", num_heads)
        if embed_dim % num_heads:
            raise OnwardError(f"num_heads={num_heads} must divide embed_dim={embed_dim}.")
        self.dropout, self.batch_first = dropout, batch_first
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.in_proj_weight = _projection(3 * embed_dim, embed_dim) if len(set(widths)) == 1 else None
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                _projection(embed_dim, width) for width in widths
            )
        self.in_proj_bias = Parameter(np.zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self._heads(query, key, value)
        masks = self._masks(key_padding_mask, attn_mask, (*q.shape[:3], k.shape[2]))
        attended = _attend(q, k, v, masks, is_causal, self.dropout if self.training else 0)
        output = self.out_proj(Tensor(merge_heads(attended.output).moveaxis(0, int(not self.batch_first))))
        weights = attended.weights.mean(1) if average_attn_weights else attended.weights
        return output, Tensor(weights) if need_weights else None

    def _heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Value]:
        """The three projections, as [batch, heads, length, size]."""
        batch = int(not self.batch_first)
        if not query.ndim == key.ndim == value.ndim == 3 or (
            key.shape[:2] != value.shape[:2] or query.shape[batch] != key.shape[batch]
        ):
            layout = "[batch, length, features]" if self.batch_first else "[length, batch, features]"
            found = f"Query {query.value.type}, key {key.value.type} and value {value.value.type}"
            raise ShapeError(f"{found} do not fit {layout}.")
        # Splitting the weights copies less than splitting the result of one joint matmul would.
        joint = self.in_proj_weight
        weights = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if joint is None else joint.chunk(3)
        )
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projected = map(linear, (query, key, value), weights, biases)
        return [split_heads(x.value.moveaxis(batch, 0), self.num_heads) for x in projected]

    def _masks(self, padding: Tensor | None, pairs: Tensor | None, scores: Shape) -> list[Value]:
        batch, heads, queries, keys = scores
        masks = []
        if padding is not None:
            masks.append(_allowing("key_padding_mask", padding, (batch, keys)).unsqueeze(1, 2))
        if pairs is not None:
            mask = _allowing("attn_mask", pairs, (queries, keys), (batch * heads, queries, keys))
            masks.append(mask if mask.ndim == 2 else mask.reshape(scores))
        return masks


def _allowing(name: str, given: Tensor, *shapes: Shape) -> Value:
    mask = _as_mask(given)
    if mask.shape not in shapes:
        raise ShapeError(f"{name} is {mask.type}, but must be {' or '.join(str(list(s)) for s in shapes)}.")
    return ~mask if mask.dtype == BOOL else mask


def _projection(rows: int, columns: int) -> Parameter:
    return init.xavier_uniform_(Parameter(np.zeros((rows, columns), np.float32)))
