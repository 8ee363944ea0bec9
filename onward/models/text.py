"""Classifiers of token ids. Rows are padded at the end with id 0, and the padding changes no result."""

from typing import Any

from onward.data import DataInfo
from onward.data.vocabulary import PADDING
from onward.errors import DataError, ShapeError
from onward.frontend import nn
from onward.frontend.tensor import Tensor
from onward.models.sizing import count_outputs


def _embedding(info: DataInfo, width: int) -> nn.Embedding:
    if info.vocabulary is None:
        raise DataError("The text has no vocabulary, which a text model needs to size its embedding.")
    return nn.Embedding(len(info.vocabulary), width, padding_idx=PADDING)


def _padding(ids: Tensor) -> Tensor:
    if ids.ndim != 2:
        raise ShapeError(
            f"The input is {ids.dtype}{list(ids.shape)}, but the model takes ids [batch, length]."
        )
    return ids == PADDING


class LSTMClassifier(nn.Module):
    def __init__(self, info: DataInfo, *, width: int = 64) -> None:
        self.embedding = _embedding(info, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.out = nn.Linear(width, count_outputs(info))

    def forward(self, x: Tensor) -> Any:
        # An LSTM's outputs lie between -1 and 1, so this keeps padding out of the maximum.
        penalty = _padding(x).unsqueeze(-1) * 2.0
        states, _ = self.lstm(self.embedding(x))
        return self.out((states - penalty).amax(1))


class TransformerClassifier(nn.Module):
    def __init__(self, info: DataInfo, *, width: int = 64, layers: int = 2, heads: int = 4) -> None:
        self.embedding = _embedding(info, width)
        self.positions = nn.Embedding(info.shape[0], width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, count_outputs(info))

    def forward(self, x: Tensor) -> Any:
        padding, longest = _padding(x), self.positions.num_embeddings
        if x.shape[1] > longest:
            raise ShapeError(f"The rows hold {x.shape[1]} ids, but the model has positions for {longest}.")
        states = self.embedding(x) + self.positions.weight[: x.shape[1]]
        for block in self.blocks:
            states = block(states, src_key_padding_mask=padding)
        words = (~padding).float()
        shares = words / words.sum(1, keepdim=True).clamp(1)
        return self.out((shares.unsqueeze(1) @ self.norm(states)).squeeze(1))
