"""The BERT of estimate.py in PyTorch, with the same names for its weights."""

from torch import nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.rate = heads, dropout
        for name in ("query", "key", "value", "mix"):
            self.add_module(name, nn.Linear(width, width))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norm1, self.norm2 = (nn.LayerNorm(width, 1e-12) for _ in range(2))

    def forward(self, x, mask):
        rate = self.rate if self.training else 0.0
        q, k, v = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = self.mix(F.scaled_dot_product_attention(q, k, v, mask, rate).transpose(1, 2).flatten(2))
        x = self.norm1(x + F.dropout(mixed, rate))
        return self.norm2(x + F.dropout(self.feed(x), rate))


class TorchBert(nn.Module):
    def __init__(self, width=768, layers=12, heads=12, dropout=0.1):
        super().__init__()
        self.words = nn.Embedding(30_522, width, padding_idx=0)
        self.positions, self.segments = (nn.Embedding(count, width) for count in (512, 2))
        self.embedded = nn.Sequential(nn.LayerNorm(width, 1e-12), nn.Dropout(dropout))
        self.layers = nn.ModuleList([Layer(width, heads, dropout) for _ in range(layers)])
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 2)
        )

    def forward(self, ids, segments, mask):
        keys = mask[:, None, None] != 0
        x = self.embedded(self.words(ids) + self.segments(segments) + self.positions.weight[: ids.size(1)])
        for layer in self.layers:
            x = layer(x, keys)
        return self.head(x[:, 0])
