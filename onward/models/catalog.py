"""The built-in models by name: what each takes, and how it is trained by default."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onward.data import DataInfo
from onward.errors import DataError, OnwardError
from onward.frontend import nn
from onward.models.resnet import ResNet
from onward.models.small import CNN, MLP
from onward.models.text import LSTMClassifier, TransformerClassifier
from onward.models.xception import Xception


@dataclass(frozen=True)
class TrainingDefaults:
    optimizer: str = "sgd"
    lr: float = 0.005
    momentum: float = 0.9
    weight_decay: float = 1e-5
    batch_size: int = 64
    epochs: int = 10


@dataclass(frozen=True)
class _Entry:
    make: Callable[..., nn.Module]  # takes the DataInfo, and for images the size to resize to
    kinds: tuple[str, ...] = ("image",)
    defaults: TrainingDefaults = TrainingDefaults()


_CATALOG = {
    "mlp": _Entry(MLP, ("image", "array")),
    "cnn": _Entry(CNN),
    "resnet": _Entry(ResNet),
    **{f"resnet{depth}": _Entry(partial(ResNet, depth=depth)) for depth in (18, 34, 50)},
    "xception": _Entry(Xception),
    "xceptionnet": _Entry(Xception),
    "lstm": _Entry(LSTMClassifier, ("text",), TrainingDefaults("adam", 3e-3, weight_decay=0, epochs=3)),
    "transformer": _Entry(
        TransformerClassifier, ("text",), TrainingDefaults("adam", 2e-3, weight_decay=0, epochs=3)
    ),
}
_KINDS = {"image": "images", "text": "text", "array": "plain arrays"}

MODELS = tuple(_CATALOG)
# A table is often a few hundred rows, so that ten epochs are too few updates for SGD.
TABLE_DEFAULTS = TrainingDefaults("adam", 1e-2, weight_decay=0)


def build(name: str, info: DataInfo, *, image_size: int | None = None) -> nn.Module:
    """A new model for the data that `info` describes. With `image_size`, it resizes images to that square."""
    entry = _find(name)
    if info.kind not in entry.kinds:
        takes = " or ".join(_KINDS[kind] for kind in entry.kinds)
        fitting = ", ".join(other for other, found in _CATALOG.items() if info.kind in found.kinds)
        raise DataError(
            f"{name} takes {takes}, but the data holds {_KINDS[info.kind]} with rows of shape "
            f"{list(info.shape)}. Models that fit: {fitting}."
        )
    if image_size is None:
        return entry.make(info)
    if info.kind != "image":
        raise DataError(f"An image size was given, but the data holds {_KINDS[info.kind]}. Leave it out.")
    if image_size < 1:
        raise OnwardError(f"The image size must be at least 1, not {image_size}.")
    return entry.make(info, image_size)


def defaults(name: str) -> TrainingDefaults:
    return _find(name).defaults


def takes_only_images(name: str) -> bool:
    return set(_find(name).kinds) == {"image"}


def takes_text(name: str) -> bool:
    return "text" in _find(name).kinds


def _find(name: str) -> _Entry:
    if name not in _CATALOG:
        raise OnwardError(f"There is no built-in model {name!r}. Use one of {', '.join(MODELS)}.")
    return _CATALOG[name]
