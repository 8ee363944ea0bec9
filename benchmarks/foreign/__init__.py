"""Networks that Onward has no model of, in PyTorch. They are timed as imported files only."""

from functools import partial

from torch import nn

from benchmarks.foreign import images, text

FOREIGN = {
    "mobilenet": images.mobilenet,
    "densenet": images.densenet,
    "unet": images.UNet,
    "vit": images.VisionTransformer,
    "convnext": images.convnext,
    "resnext": images.resnext,
    "odd": images.odd_channels,
    "volumes": images.volumes,
    "wide-mlp": images.wide_mlp,
    "gru": partial(text.Recurrent, cell=nn.GRU, width=96, bidirectional=True),
    "wide-gru": partial(text.Recurrent, cell=nn.GRU, width=512),
    "wide-lstm": partial(text.Recurrent, cell=nn.LSTM, width=650, num_layers=2),
    "lone-lstm": partial(text.Recurrent, cell=nn.LSTM, width=384),
    "tcn": text.TemporalConvolutions,
    "decoder": text.Decoder,
}
