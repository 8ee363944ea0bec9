"""Makes an optimizer and its schedule from flags and a model's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

from onward.cli.flags import given
from onward.cli.jobs.objective import warn_unused
from onward.cli.options import OptimizerOptions, ScheduleOptions
from onward.errors import OnwardError
from onward.frontend import optim
from onward.frontend.optim.schedules import Schedule
from onward.models import TrainingDefaults
from onward.training.recipe import count_warmup

OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.FineTune)
}
# The flags that each schedule reads.
SCHEDULES = {"constant": (), "step": ("gamma", "step_size"), "exponential": ("gamma",), "cosine": ("min_lr",)}
_RECIPE_SETTINGS = ("lr", "momentum", "weight_decay")


def make_optimizer(options: OptimizerOptions, recipes: Sequence[TrainingDefaults]) -> optim.Optimizer:
    """The first recipe that has the chosen optimizer fills in what no flag sets."""
    name = (options.optimizer or recipes[0].optimizer).lower()
    if name not in OPTIMIZERS:
        raise OnwardError(f"There is no optimizer {options.optimizer!r}. Use one of {', '.join(OPTIMIZERS)}.")
    known = {field.name for field in fields(OPTIMIZERS[name])}
    recipe = next((each for each in recipes if each.optimizer == name), None)
    settings = {key: getattr(recipe, key) for key in _RECIPE_SETTINGS if recipe and key in known}
    for key, value in given(replace(options, optimizer=None, group=None)).items():
        if key in known:
            settings[key] = value
        else:
            warn_unused(key, f"the optimizer {name}")
    if len(settings.get("betas", (0, 0))) != 2:
        raise OnwardError("--betas takes two numbers, as in --betas 0.9,0.999.")
    groups: dict[str, dict[str, float]] = {}
    for pattern, own in map(_parse_group, options.group or ()):
        groups.setdefault(pattern, {}).update(own)
    return OPTIMIZERS[name](**settings, groups=groups or None)


def allows_recipe(options: OptimizerOptions, schedule: ScheduleOptions) -> bool:
    """A user who names an optimizer, a rate or a momentum gets no automatic choices."""
    if options.optimizer:
        return OPTIMIZERS.get(options.optimizer.lower()) is optim.FineTune
    named = {*given(options), *given(schedule)}
    named.update(key for group in options.group or () for key in _parse_group(group)[1])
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


def make_schedule(
    options: ScheduleOptions, optimizer: optim.Optimizer, epochs: int, updates_per_epoch: int
) -> Schedule | None:
    """Returns None for a constant rate, or to leave the fine-tuning recipe's schedule to `fit`."""
    lr, recipe = optimizer.lr, isinstance(optimizer, optim.FineTune)
    if recipe and not given(options):
        return None
    name = (options.schedule or ("cosine" if recipe else "constant")).lower()
    usual_warmup = count_warmup(epochs * updates_per_epoch) if recipe else 0
    warmup = usual_warmup if options.warmup is None else options.warmup
    if name not in SCHEDULES:
        raise OnwardError(f"There is no schedule {options.schedule!r}. Use one of {', '.join(SCHEDULES)}.")
    for flag in given(options):
        if flag not in ("schedule", "warmup", *SCHEDULES[name]):
            warn_unused(flag, f"the schedule {name}")
    decay: Schedule | None = None
    if name == "step":
        every = options.step_size or max(1, epochs // 3)
        decay = optim.StepDecay(every * updates_per_epoch, 0.1 if options.gamma is None else options.gamma)
    elif name == "exponential":
        decay = optim.ExponentialDecay(0.9 if options.gamma is None else options.gamma, updates_per_epoch)
    elif name == "cosine":
        if not 0 <= (options.min_lr or 0) <= lr:
            raise OnwardError(f"--min-lr must be from 0 to the learning rate, {lr}, not {options.min_lr}.")
        updates = max(1, epochs * updates_per_epoch - warmup)
        decay = optim.CosineDecay(updates, options.min_lr / lr if options.min_lr else 0)
    return optim.Warmup(warmup, decay) if warmup or recipe else decay
