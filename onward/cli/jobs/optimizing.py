"""Makes an optimizer and its schedule from flags and a model's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from onward.cli.jobs.objective import warn_unused
from onward.errors import OnwardError
from onward.frontend import optim
from onward.frontend.optim.schedules import Schedule
from onward.training.recipe import count_warmup

OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.FineTune)
}
# The flags that each schedule reads.
SCHEDULES = {"constant": (), "step": ("gamma", "step_size"), "exponential": ("gamma",), "cosine": ("min_lr",)}
_USUAL = ("lr", "momentum", "weight_decay")


def make_optimizer(
    defaults: Sequence[Any] | None, *, optimizer: str | None, group: Sequence[str] | None, **flags: Any
) -> optim.Optimizer:
    """The first of `defaults` that is for this optimizer fills in what no flag sets. None is the recipe."""
    name = (optimizer or (defaults[0].optimizer if defaults else "finetune")).lower()
    if name not in OPTIMIZERS:
        raise OnwardError(f"There is no optimizer {optimizer!r}. Use one of {', '.join(OPTIMIZERS)}.")
    known = {field.name for field in fields(OPTIMIZERS[name])}
    usual = next((each for each in defaults or () if each.optimizer == name), None)
    settings = {key: getattr(usual, key) for key in _USUAL if usual and key in known}
    for key, value in flags.items():
        if value is not None and key in known:
            settings[key] = value
        elif value is not None:
            warn_unused(key, f"the optimizer {name}")
    if len(settings.get("betas", (0, 0))) != 2:
        raise OnwardError("--betas takes two numbers, as in --betas 0.9,0.999.")
    groups: dict[str, dict[str, float]] = {}
    for pattern, own in map(_parse_group, group or ()):
        groups.setdefault(pattern, {}).update(own)
    return OPTIMIZERS[name](**settings, groups=groups or None)


def allows_recipe(flags: Mapping[str, Any]) -> bool:
    """Whoever names an optimizer, a rate or a momentum has a recipe of their own."""
    if flags["optimizer"]:
        return OPTIMIZERS.get(flags["optimizer"].lower()) is optim.FineTune
    named = {key for key, value in flags.items() if value is not None}
    named.update(key for group in flags["group"] or () for key in _parse_group(group)[1])
    return not named & {"lr", "min_lr", "momentum", "nesterov"}


def _parse_group(text: str) -> tuple[str, Mapping[str, float]]:
    pattern, _, listed = text.rpartition(":")
    try:
        pairs = (item.split("=") for item in listed.split(","))
        settings = {key.strip().replace("-", "_"): float(value) for key, value in pairs}
    except ValueError:
        settings = {}
    if not pattern or not settings or "betas" in settings:
        raise OnwardError(
            f"--group takes a glob and numbers, as in '*.bias:lr=0.1,weight_decay=0', not {text!r}."
        )
    return pattern, settings


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    """A schedule as the flags give it: in epochs, except for the warm-up."""

    schedule: str | None = None
    warmup: int | None = None
    gamma: float | None = None
    step_size: int | None = None
    min_lr: float | None = None

    def make(self, optimizer: optim.Optimizer, epochs: int, updates_per_epoch: int) -> Schedule | None:
        """None leaves the rate constant, or with the recipe leaves the schedule to `fit`."""
        lr, recipe = optimizer.lr, isinstance(optimizer, optim.FineTune)
        if recipe and self == Scheduling():
            return None
        name = (self.schedule or ("cosine" if recipe else "constant")).lower()
        usual_warmup = count_warmup(epochs * updates_per_epoch) if recipe else 0
        warmup = usual_warmup if self.warmup is None else self.warmup
        if name not in SCHEDULES:
            raise OnwardError(f"There is no schedule {self.schedule!r}. Use one of {', '.join(SCHEDULES)}.")
        for flag in ("gamma", "step_size", "min_lr"):
            if getattr(self, flag) is not None and flag not in SCHEDULES[name]:
                warn_unused(flag, f"the schedule {name}")
        decay: Schedule | None = None
        if name == "step":
            every = self.step_size or max(1, epochs // 3)
            decay = optim.StepDecay(every * updates_per_epoch, 0.1 if self.gamma is None else self.gamma)
        elif name == "exponential":
            decay = optim.ExponentialDecay(0.9 if self.gamma is None else self.gamma, updates_per_epoch)
        elif name == "cosine":
            if not 0 <= (self.min_lr or 0) <= lr:
                raise OnwardError(f"--min-lr must be from 0 to the learning rate, {lr}, not {self.min_lr}.")
            updates = max(1, epochs * updates_per_epoch - warmup)
            decay = optim.CosineDecay(updates, self.min_lr / lr if self.min_lr else 0)
        return optim.Warmup(warmup, decay) if warmup or recipe else decay
