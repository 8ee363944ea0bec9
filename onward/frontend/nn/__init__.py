"""Layers, with PyTorch's arguments and weight names."""

from onward.frontend.losses.binary import BCELoss as BCELoss, BCEWithLogitsLoss as BCEWithLogitsLoss
from onward.frontend.losses.classes import CrossEntropyLoss as CrossEntropyLoss
from onward.frontend.losses.ranking import MarginRankingLoss as MarginRankingLoss
from onward.frontend.losses.regression import HuberLoss as HuberLoss, L1Loss as L1Loss, MSELoss as MSELoss
from onward.frontend.nn import functional as functional, init as init
from onward.frontend.nn.container import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    Sequential as Sequential,
)
from onward.frontend.nn.layers.activation import (
    ELU as ELU,
    GELU as GELU,
    Hardsigmoid as Hardsigmoid,
    Hardswish as Hardswish,
    LeakyReLU as LeakyReLU,
    LogSoftmax as LogSoftmax,
    Mish as Mish,
    PReLU as PReLU,
    ReLU as ReLU,
    ReLU6 as ReLU6,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    Tanh as Tanh,
)
from onward.frontend.nn.layers.attention import MultiheadAttention as MultiheadAttention
from onward.frontend.nn.layers.convolution import (
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    Conv3d as Conv3d,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose2d as ConvTranspose2d,
    ConvTranspose3d as ConvTranspose3d,
    SeparableConv2d as SeparableConv2d,
)
from onward.frontend.nn.layers.dropout import Dropout as Dropout, Dropout2d as Dropout2d
from onward.frontend.nn.layers.embedding import Embedding as Embedding
from onward.frontend.nn.layers.linear import Linear as Linear
from onward.frontend.nn.layers.normalization import (
    BatchNorm1d as BatchNorm1d,
    BatchNorm2d as BatchNorm2d,
    BatchNorm3d as BatchNorm3d,
    GroupNorm as GroupNorm,
    InstanceNorm1d as InstanceNorm1d,
    InstanceNorm2d as InstanceNorm2d,
    InstanceNorm3d as InstanceNorm3d,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
)
from onward.frontend.nn.layers.pooling import (
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AdaptiveAvgPool3d as AdaptiveAvgPool3d,
    AdaptiveMaxPool1d as AdaptiveMaxPool1d,
    AdaptiveMaxPool2d as AdaptiveMaxPool2d,
    AdaptiveMaxPool3d as AdaptiveMaxPool3d,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    AvgPool3d as AvgPool3d,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
    MaxPool3d as MaxPool3d,
)
from onward.frontend.nn.layers.recurrent import GRU as GRU, LSTM as LSTM, RNN as RNN
from onward.frontend.nn.layers.resampling import Upsample as Upsample
from onward.frontend.nn.layers.shaping import Flatten as Flatten, Identity as Identity, Unflatten as Unflatten
from onward.frontend.nn.layers.transformer import (
    TransformerEncoder as TransformerEncoder,
    TransformerEncoderLayer as TransformerEncoderLayer,
)
from onward.frontend.nn.module import Module as Module
from onward.frontend.state import Buffer as Buffer, Parameter as Parameter

__all__ = ["functional", "init", *(name for name in dir() if name[0].isupper())]
