"""What is timed: a model, a batch size and an optimizer."""

from dataclasses import dataclass

import numpy as np

from onward.data import DataInfo, Vocabulary

SGD = {"lr": 0.005, "momentum": 0.9, "weight_decay": 1e-5}
ADAM = {"lr": 1e-3}
_DISTINCT_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    model: str
    info: DataInfo
    batch: int
    size: dict | None = None  # of a transformer other than the built-in one
    lr: float | None = None
    is_built_in: bool = True

    @property
    def uses_adam(self):
        return self.info.kind == "text"

    @property
    def optimizer_settings(self):
        return (ADAM if self.uses_adam else SGD) | ({"lr": self.lr} if self.lr else {})

    def batches(self):
        rng = np.random.default_rng(0)
        shape = (self.batch, *self.info.shape)
        for _ in range(_DISTINCT_BATCHES):
            text = self.info.kind == "text"
            x = rng.integers(1, len(self.info.vocabulary), shape) if text else rng.random(shape, np.float32)
            yield x, rng.integers(0, self.info.classes, self.batch)

    def onward_model(self):
        from onward.models import build, text

        return (
            text.TransformerClassifier(self.info, **self.size) if self.size else build(self.model, self.info)
        )

    def torch_model(self):
        from benchmarks import foreign, twins

        return (twins.TWINS | foreign.FOREIGN)[self.model](self.info, **self.size or {})


def _images(channels, size, classes=10):
    return DataInfo("image", (channels, size, size), classes, None, (0.45,) * channels, (0.25,) * channels)


def _text(tokens):
    return DataInfo("text", (tokens,), 2, vocabulary=Vocabulary(tuple(map(str, range(20_000))), tokens))


WORKLOADS = {
    "mlp": Workload("mlp", _images(1, 28), 64),
    "cnn": Workload("cnn", _images(1, 28), 64),
    "resnet18": Workload("resnet", _images(3, 32), 32),
    "lstm": Workload("lstm", _text(200), 64),
    "transformer": Workload("transformer", _text(128), 16, {"width": 256, "layers": 4}),
    "xception": Workload("xception", _images(3, 32), 32),
    # At the start, float32 gradients of this network are 2% from float64 ones, in PyTorch too. At the
    # usual rate the sides' losses would part after one update; the rate changes neither time nor memory.
    "resnet50": Workload("resnet50", _images(3, 224, 1000), 16, lr=1e-4),
    "mobilenet": Workload("mobilenet", _images(3, 128), 32, lr=1e-4, is_built_in=False),
    "densenet": Workload("densenet", _images(3, 32), 32, is_built_in=False),
    "unet": Workload("unet", _images(3, 96), 8, is_built_in=False),
    "vit": Workload("vit", _images(3, 32), 32, is_built_in=False),
    "convnext": Workload("convnext", _images(3, 128), 16, is_built_in=False),
    "resnext": Workload("resnext", _images(3, 32), 32, is_built_in=False),
    "odd": Workload("odd", _images(3, 45), 25, is_built_in=False),
    "volumes": Workload("volumes", _images(24, 32), 4, is_built_in=False),
    "wide-mlp": Workload("wide-mlp", _images(3, 32), 16, is_built_in=False),
    "gru": Workload("gru", _text(100), 32, is_built_in=False),
    "wide-gru": Workload("wide-gru", _text(50), 16, is_built_in=False),
    "wide-lstm": Workload("wide-lstm", _text(35), 20, is_built_in=False),
    "lone-lstm": Workload("lone-lstm", _text(200), 1, is_built_in=False),
    "tcn": Workload("tcn", _text(256), 16, is_built_in=False),
    "encoder": Workload("transformer", _text(1024), 2, {"width": 192, "layers": 3}),
    "decoder": Workload("decoder", _text(1024), 2, is_built_in=False),
}
