"""Networks that classify a sequence of tokens."""

import torch
from torch import nn
from torch.nn import functional as F


class Recurrent(nn.Module):
    def __init__(self, info, cell, width, **options):
        super().__init__()
        self.embedding = nn.Embedding(len(info.vocabulary), width)
        self.layers = cell(width, width, batch_first=True, **options)
        self.out = nn.Linear((1 + self.layers.bidirectional) * width, info.classes)

    def forward(self, x):
        return self.out(self.layers(self.embedding(x))[0].mean(1))


class TemporalConvolutions(nn.Module):
    """Causal, dilated and gated."""

    def __init__(self, info, width=96, dilations=(1, 2, 4, 8, 16)):
        super().__init__()
        self.embedding = nn.Embedding(len(info.vocabulary), width)
        self.layers = nn.ModuleList(nn.Conv1d(width, 2 * width, 3, dilation=d) for d in dilations)
        self.out = nn.Linear(width, info.classes)

    def forward(self, x):
        x = self.embedding(x).transpose(1, 2)
        for layer in self.layers:
            x = x + F.glu(layer(F.pad(x, (2 * layer.dilation[0], 0))), 1)
        return self.out(x.amax(2))


class DecoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.project(x).chunk(3, -1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Decoder(nn.Module):
    """After GPT-2."""

    def __init__(self, info, width=192, layers=3, heads=6):
        super().__init__()
        self.embedding = nn.Embedding(len(info.vocabulary), width)
        self.positions = nn.Parameter(torch.randn(info.shape[0], width) / 50)
        self.blocks = nn.Sequential(*(DecoderLayer(width, heads) for _ in range(layers)))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, info.classes))

    def forward(self, x):
        return self.out(self.blocks(self.embedding(x) + self.positions).mean(1))
