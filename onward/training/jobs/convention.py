"""How a pretrained file wants its images: read from the configuration beside it, or found by trying."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onward.data import Samples
from onward.data.files import opened, warn
from onward.errors import DataError
from onward.training.recipe.probe import Prober, draw_batches
from onward.training.trainer import Trainer

_FEWEST_ROWS, _MOST_ROWS, _ROWS_PER_CLASS = 320, 1024, 8
_LEAST_GAIN = 0.03  # of the loss


@dataclass(frozen=True)
class Convention:
    """The file takes `(pixels - mean) / std` of pixels in 0..1."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __str__(self) -> str:
        if self in _RANGES:
            return f"pixels in {_RANGES[self]}"
        mean, std = (",".join(f"{x:.6g}" for x in numbers) for numbers in (self.mean or [0], self.std or [1]))
        return f"(pixels in 0..1 - {mean}) / {std}"


UNIT = Convention()
_IMAGENET = Convention((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_RANGES = {UNIT: "0..1", Convention((0.5,), (0.5,)): "-1..1", Convention(None, (1 / 255,)): "0..255"}


@dataclass(frozen=True)
class ImageConfig:
    path: Path
    convention: Convention
    size: int | None  # if it is a square


def file_beside(model: Path, name: str) -> Path | None:
    """A Hugging Face repository keeps its ONNX files in a folder `onnx`, below its configuration."""
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / name for each in folders if (each / name).is_file()), None)


def read_config(model: Path) -> ImageConfig | None:
    for name, parse in (("preprocessor_config.json", _of_transformers), ("config.json", _of_timm)):
        if (path := file_beside(model, name)) is None:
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
    return side if isinstance(side, int) and side > 0 else None


def find_convention(
    trainer: Trainer, rows_for: Callable[[Convention], Samples], classes: int | None
) -> tuple[Convention, str]:
    """The convention under which a linear probe does best, if that is clearly not 0..1, and the evidence."""
    first = rows_for(UNIT).take([0]).inputs
    has_colour = 3 in next(iter(first.values())).shape[1:]
    count = min(max(_FEWEST_ROWS, _ROWS_PER_CLASS * (classes or 0)), _MOST_ROWS)
    prober = Prober(trainer, next(draw_batches(rows_for(UNIT), count))[0])
    candidates = [*_RANGES, _IMAGENET] if has_colour else [*_RANGES]
    fits = {
        each: probe.fit for each in candidates if (probe := prober.probe(draw_batches(rows_for(each), count)))
    }
    if UNIT not in fits:
        return UNIT, "assumed, as this model and its targets allow no probe; see --mean and --std"
    best = min(fits, key=lambda each: fits[each].losses.mean())
    gains = fits[UNIT].losses - fits[best].losses
    is_clear = gains.mean() > max(
        2 * gains.std() / math.sqrt(len(gains)), _LEAST_GAIN * fits[UNIT].losses.mean()
    )
    best = candidates[trainer._world.share(candidates.index(best) if is_clear else 0)[0]]
    if best == UNIT:
        return UNIT, "no other convention did clearly better in a probe"
    found, plain = (
        f"a loss of {fit.losses.mean():.3g}" if fit.accuracy is None else f"{fit.accuracy:.0%}"
        for fit in (fits[best], fits[UNIT])
    )
    return best, f"a probe got {found} with that, and {plain} with 0..1"
