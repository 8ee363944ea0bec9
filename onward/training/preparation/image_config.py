"""How a pretrained file expects its pixels to be scaled, and the configuration files that say so."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.readers.files import opened
from onward.errors import DataError, warn
from onward.training.preparation.folder import CONFIG, PREPROCESSOR_CONFIG, ModelFolder


@dataclass(frozen=True)
class Convention:
    """The file takes `(pixels - mean) / std` of pixels in 0..1."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __str__(self) -> str:
        if self in RANGES:
            return f"pixels in {RANGES[self]}"
        mean, std = (",".join(f"{x:.6g}" for x in numbers) for numbers in (self.mean or [0], self.std or [1]))
        return f"(x - mean) / std of pixels x in 0..1, with mean {mean} and std {std}"


UNIT, BYTES = Convention(), Convention(None, (1 / 255,))
IMAGENET = Convention((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
RANGES = {UNIT: "0..1", Convention((0.5,), (0.5,)): "-1..1", BYTES: "0..255"}


@dataclass(frozen=True)
class ImageConfig:
    path: Path
    convention: Convention
    size: int | None  # if it is a square


def read_config(model: Path) -> ImageConfig | None:
    for name, parse in ((PREPROCESSOR_CONFIG, _of_transformers), (CONFIG, _of_timm)):
        if (path := ModelFolder(model).find(name)) is None:
            continue
        try:
            with opened(path) as file:
                found = parse(json.load(file), path)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise DataError(
                f"{path} does not say how to prepare images ({error}). Correct it or move it away."
            ) from None
        if found:
            return found
    return None


def _of_transformers(config: dict[str, Any], path: Path) -> ImageConfig | None:
    if not config.keys() & {"image_mean", "do_rescale", "do_normalize"}:
        return None
    for key in ("do_flip_channel_order", "rescale_offset", "include_top"):
        if config.get(key):
            warn(f"{path} sets {key}, which is not applied. The model may need more training for that.")
    top = 255 * float(config.get("rescale_factor") or 1 / 255) if config.get("do_rescale", True) else 255
    normalises = config.get("do_normalize", "image_mean" in config)
    mean, std = (config["image_mean"], config["image_std"]) if normalises else (0, 1)
    size = (config.get("do_center_crop", True) and config.get("crop_size")) or config.get("size")
    if isinstance(size, dict):
        size = [size.get(side, size.get("shortest_edge")) for side in ("height", "width")]
    return ImageConfig(path, _convention(mean, std, top), _square(size))


def _of_timm(config: dict[str, Any], path: Path) -> ImageConfig | None:
    config = config.get("pretrained_cfg", config)
    if not {"mean", "std"} <= config.keys():
        return None
    return ImageConfig(path, _convention(config["mean"], config["std"], 1), _square(config.get("input_size")))


def _convention(mean: Any, std: Any, top: float) -> Convention:
    """`mean` and `std` are for pixels from 0 to `top`."""
    means, stds = (tuple(round(float(x) / top, 9) for x in np.ravel(numbers)) for numbers in (mean, std))
    if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise ValueError("the mean must be finite, and the deviation above 0")
    return Convention(means, stds)


def _square(size: Any) -> int | None:
    sides = set(size[-2:]) if isinstance(size, list) else {size}
    side = sides.pop() if len(sides) == 1 else None
    return int(float(side)) if side and float(side) >= 1 else None
