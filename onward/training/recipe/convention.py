"""Finds out how a pretrained file wants its pixels scaled."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onward.data import Samples
from onward.errors import warn
from onward.frontend.imported.model import ImportedModel, analysis_of, path_of
from onward.frontend.imported.wrapper import Wrapper
from onward.training.preparation.card import Card, card_of
from onward.training.preparation.image_config import (
    BYTES,
    IMAGENET,
    RANGES,
    UNIT,
    Convention,
    ImageConfig,
    read_config,
)
from onward.training.preparation.inputs import prepare_samples
from onward.training.recipe.probe import Prober, draw_batches
from onward.training.step.stepper import Stepper

_MIN_ROWS, _MAX_ROWS, _ROWS_PER_CLASS = 320, 1024, 8
_MIN_GAIN = 0.03  # relative to the loss
_ROUNDING = 0.01


def with_convention(
    stepper: Stepper, rows: Samples, card: Card, origin: str, notes: Mapping[str, Any]
) -> tuple[Card, str]:
    """Returns `card` with a mean and a std, and a line that says why. A resumed run has them in `notes`."""
    model = stepper.model.model if isinstance(stepper.model, Wrapper) else stepper.model
    assert isinstance(model, ImportedModel) and card.info is not None

    def rows_for(convention: Convention) -> Samples:
        return prepare_samples(rows, model, replace(card, mean=convention.mean, std=convention.std), origin)

    if "mean" in notes:
        mean, std = (notes[key] and tuple(notes[key]) for key in ("mean", "std"))
        found, reason = Convention(mean, std), "as when the run began"
    elif not _is_in_unit_range(rows):
        return card, "as they are in the data, which has scaled them already"
    elif "int" in analysis_of(model).inputs[0].dtype:
        found, reason = BYTES, "since the file takes integers"
    elif config := _usable_config(model, rows_for):
        found, reason = config.convention, f"from {config.path.name}"
    else:
        found, reason = _probed(stepper, rows_for, card.info.classes)
    return replace(card, mean=found.mean, std=found.std), f"{found}: {reason}"


def _is_in_unit_range(rows: Samples) -> bool:
    """Images that were saved as floats may have been normalised already."""
    pixels = next(iter(rows.take(np.linspace(0, len(rows) - 1, 32)).inputs.values()))
    return bool(pixels.min() >= -_ROUNDING and pixels.max() <= 1 + _ROUNDING)


def _has_channels(rows: Samples, count: int) -> bool:
    return count == 1 or count in next(iter(rows.take([0]).inputs.values())).shape[1:]


def _usable_config(model: ImportedModel, rows_for: Callable[[Convention], Samples]) -> ImageConfig | None:
    config = read_config(path) if (path := path_of(model)) else None
    if config and not _has_channels(rows_for(UNIT), count := len(config.convention.mean or [0])):
        warn(f"{config.path} is for {count} channels, which the model does not take, so it is not used.")
        return None
    return config


def store_convention(
    stepper: Stepper, rows: Samples, notes: Mapping[str, Any], say: Callable[[str], None]
) -> dict[str, Any] | None:
    """Stores the convention in a file that has no card yet, so that `evaluate` and the commands follow it.

    Returns the notes for a checkpoint, or None unless the rows are images from a reader.
    """
    model, info = stepper.model, rows.read_as
    if not (isinstance(model, ImportedModel) and info and info.kind == "image"):
        return None
    if (card := card_of(model)) == Card() and not stepper.updates:
        card, line = with_convention(stepper, rows, Card(replace(info, class_names=None)), "The data", notes)
        analysis_of(model).original.metadata_props.update(card.to_metadata())
        say(f"Pixels: {line}.")
    return {"mean": card.mean, "std": card.std}


def _probed(
    stepper: Stepper, rows_for: Callable[[Convention], Samples], classes: int | None
) -> tuple[Convention, str]:
    """Picks the convention under which a linear probe does best, if it clearly beats 0..1, and says why."""
    count = min(max(_MIN_ROWS, _ROWS_PER_CLASS * (classes or 0)), _MAX_ROWS)
    prober = Prober(stepper, next(draw_batches(rows_for(UNIT), count))[0])
    candidates = [*RANGES, IMAGENET] if _has_channels(rows_for(UNIT), 3) else [*RANGES]
    probes = ((each, prober.probe(draw_batches(rows_for(each), count))) for each in candidates)
    fits = {each: probe.fit for each, probe in probes if probe}
    if UNIT not in fits:
        return UNIT, "assumed, as this model and its targets allow no probe; see --mean and --std"
    best = min(fits, key=lambda each: fits[each].losses.mean())
    gains = fits[UNIT].losses - fits[best].losses
    noise = 2 * gains.std() / math.sqrt(len(gains))
    is_clear = gains.mean() > max(noise, _MIN_GAIN * fits[UNIT].losses.mean())
    best = candidates[stepper.world.share(candidates.index(best) if is_clear else 0)[0]]
    if best == UNIT:
        return UNIT, "no other convention did clearly better in a probe"
    found, plain = (
        f"a loss of {fit.losses.mean():.3g}" if fit.accuracy is None else f"{fit.accuracy:.0%}"
        for fit in (fits[best], fits[UNIT])
    )
    return best, f"a probe got {found} with that, and {plain} with 0..1"
