"""Describes a run for its report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.data import DataInfo, Dataset
from onward.frontend.losses import IGNORED
from onward.training.evaluation import info_of
from onward.training.feeds import Feed, RowFeed
from onward.training.plan import Plan
from onward.training.step.stepper import Stepper

_LONGEST_VALUE = 160
_TITLES = {"lr": "learning rate", "weight": "loss weights"}


@dataclass(frozen=True)
class Subject:
    """The parts of a report that stay the same from epoch to epoch."""

    name: str
    about: str
    settings: Mapping[str, str]
    class_names: Sequence[str]
    info: DataInfo | None


def describe_run(
    name: str, about: str | None, stepper: Stepper, data: Any, feeds: tuple[Feed, Feed | None], plan: Plan
) -> Subject:
    """`data` is what `fit` was given, and `feeds` are its training and held-out parts."""
    model, (train, val) = stepper.model, feeds
    named = data if isinstance(data, Dataset) else None
    sizes = [(math.prod(p.shape), p.frozen) for _, p in model.named_parameters()]
    total, frozen = sum(size for size, _ in sizes), sum(size for size, frozen in sizes if frozen)
    ranks, monitor = stepper.world.world_size, plan.monitored(validated=val is not None)
    settings = {
        "parameters": f"{total:,}" + (f", of which {total - frozen:,} train" if frozen else ""),
        "training data": _amount(train),
        "held out": _amount(val) if val else "none",
        "batch size": plan.batch_size if isinstance(train, RowFeed) else None,
        "accumulation": f"{stepper.accumulate} batches" if stepper.accumulate > 1 else None,
        "ranks": ranks if ranks > 1 else None,
        **_options("loss", stepper.loss),
        **_options("optimizer", stepper.optimizer),
        "patience": plan.patience,
        "best by": monitor if plan.keep_best or plan.patience else None,
        "precision": stepper.tracer.precision.name,
        "device": f"{stepper.jit.choice.backend.device}, "
        + ("op by op" if stepper.eager else f"{stepper.jit.choice.backend.name} target"),
        "seed": int(stepper.state.seed.numpy()),
    }
    labels = (named and named.info.class_names) or getattr(model, "classes", None)
    return Subject(
        name,
        about or type(model).__name__ + (f" on {named.name}" if named else ""),
        {key: _short(value) for key, value in settings.items() if value is not None},
        [str(label) for label in labels] if isinstance(labels, list | tuple) else [],
        info_of(data),
    )


def _amount(feed: Feed) -> str:
    return f"{len(feed.samples):,} rows" if isinstance(feed, RowFeed) else feed.describe()


def _options(role: str, owner: Any) -> dict[str, Any]:
    """The name of a loss or an optimizer, and those of its settings that are switched on."""
    settings = {
        _TITLES.get(key, key.replace("_", " ")): value
        for key, value in getattr(owner, "__dict__", {}).items()
        if not key.startswith("_") and not _is_off(value)
    }
    return {role: getattr(owner, "__name__", type(owner).__name__), **settings}


def _is_off(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | dict) and (not value or value == IGNORED)


def _short(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if callable(value) and " at 0x" in text:  # a default repr, with a memory address
        return str(getattr(value, "__name__", type(value).__name__))
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "\N{HORIZONTAL ELLIPSIS}"
