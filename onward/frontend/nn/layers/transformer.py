"""The transformer's encoder block, and a stack of them."""

import copy
from collections.abc import Callable

from onward.frontend.nn.arguments import one_of, whole
from onward.frontend.nn.container import ModuleList
from onward.frontend.nn.layers.activation import gelu
from onward.frontend.nn.layers.attention import MultiheadAttention
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.layers.linear import Linear
from onward.frontend.nn.layers.normalization import LayerNorm
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor

_Function = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, _Function] = {"relu": Tensor.relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        if not callable(activation):
            activation = _ACTIVATIONS[one_of("activation", activation, _ACTIVATIONS)]
        self.activation = activation
        self.dropout, self.norm_first = dropout, norm_first

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attention(x: Tensor) -> Tensor:
            masks = {"attn_mask": src_mask, "key_padding_mask": src_key_padding_mask, "is_causal": is_causal}
            return self._drop(self.self_attn(x, x, x, need_weights=False, **masks)[0])

        def feed_forward(x: Tensor) -> Tensor:
            return self._drop(self.linear2(self._drop(self.activation(self.linear1(x)))))

        x = src
        for branch, norm in (attention, self.norm1), (feed_forward, self.norm2):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, self.training, batch_axis=int(not self.self_attn.batch_first))


class TransformerEncoder(Module):
    """Stacks copies of one layer. As in PyTorch, they start with equal weights."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(whole("num_layers", num_layers)))
        self.norm = norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, is_causal)
        return src if self.norm is None else self.norm(src)
