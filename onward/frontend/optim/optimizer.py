"""What all optimizers share: slots, parameter groups, clipping and the schedule."""

# ruff: noqa: SLF001 (this file calls the hooks of its own class)

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from onward.errors import OnwardError
from onward.frontend import revision
from onward.frontend.nn.arguments import in_range
from onward.frontend.nn.module import Module, matches, named_state
from onward.frontend.optim.schedules import Schedule
from onward.frontend.state import Buffer, Parameter
from onward.frontend.trace import current_trace
from onward.ir import Value, op, scope
from onward.ir.types import FLOAT32

# The slots of each parameter, by name. A trainer owns them, so one optimizer can serve many trainers.
SlotStore = dict[Parameter, dict[str, Buffer]]

_FOR_ALL_WEIGHTS = ("groups", "clip_norm", "schedule")


class Slots:
    """One parameter's optimizer state, inside a trace. A slot has the parameter's shape and starts at 0."""

    def __init__(self, parameter: Parameter, store: SlotStore) -> None:
        self._parameter = parameter
        self._buffers = store.setdefault(parameter, {})

    def __getitem__(self, name: str) -> Value:
        return self._buffer(name).value

    def __setitem__(self, name: str, value: Value) -> None:
        current_trace().write(self._buffer(name), value)

    def count(self) -> Value:
        """How many updates this parameter has had, with the present one. Call it once."""
        self.add("count", np.int64(0))
        self["count"] += 1
        return self["count"]

    def add(self, name: str, initial: np.generic) -> None:
        """Makes a slot of one number, unless it is there."""
        if name not in self._buffers:
            self._buffers[name] = Buffer(np.array(initial))

    def _buffer(self, name: str) -> Buffer:
        if name not in self._buffers:
            zeros = np.broadcast_to(self._parameter.dtype.type(0), self._parameter.shape)
            self._buffers[name] = Buffer(zeros)
        return self._buffers[name]


@dataclass(eq=False)
class Optimizer:
    """The settings of an update rule. `lr` and `schedule` may change at no cost; the others recompile.

    `groups` maps globs over weight and layer names to other settings for those weights. A later group
    overrides an earlier one. A group's `lr` keeps its ratio to the optimizer's when that changes.
    """

    lr: float
    _: KW_ONLY
    groups: Mapping[str, Mapping[str, Any]] | None = None
    clip_norm: float | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr":
            if isinstance(value, Iterator | list):
                raise OnwardError(
                    "An optimizer takes no parameters, only settings: the Trainer finds the weights."
                )
            value = in_range("lr", value)
        elif name == "schedule":
            if not (value is None or callable(value)):
                raise OnwardError(
                    f"A schedule maps the number of updates to a factor, and {value!r} does not."
                )
        else:
            vars(self)["_revision"] = revision.tick_code()
        if name == "groups":
            value, vars(self)["_rate_of_groups"] = _copied(value), self.lr
        super().__setattr__(name, value)

    def _check(self) -> None:
        """Raises if a setting is out of range."""
        if self.clip_norm is not None and in_range("clip_norm", self.clip_norm) == 0:
            raise OnwardError("clip_norm must be above 0. Leave it out for no clipping.")
        for settings in (self.groups or {}).values():
            self._with(settings)

    def _apply(
        self, gradients: Mapping[Parameter, Value], lr: Value, store: SlotStore, model: Module
    ) -> None:
        """Traces one update from the gradients of the mean loss."""
        self._check()
        grouped = self._group_settings(model)
        with scope("optimizer"):
            shrink = None if self.clip_norm is None else _clip_factor(gradients.values(), self.clip_norm)
            for parameter, g in gradients.items():
                rule, share = self._with(grouped[parameter]) if parameter in grouped else (self, 1.0)
                g = g if shrink is None else g * shrink.astype(g.dtype)
                rate = (lr if share == 1 else lr * share).astype(g.dtype)
                updated = rule._update(parameter.value, g, rate, Slots(parameter, store))
                current_trace().write(parameter, updated)

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        """The new weight."""
        raise NotImplementedError

    def _group_settings(self, model: Module) -> dict[Parameter, dict[str, Any]]:
        weights = [(name, state) for name, state in named_state(model) if isinstance(state, Parameter)]
        grouped: dict[Parameter, dict[str, Any]] = {}
        for pattern, settings in (self.groups or {}).items():
            members = [weight for name, weight in weights if _is_under(name, pattern)]
            if not members:
                names = ", ".join(name for name, _ in weights[:12])
                raise OnwardError(f"No weight matches the group {pattern!r}. The first weights are: {names}.")
            for weight in members:
                grouped.setdefault(weight, {}).update(settings)
        return grouped

    def _with(self, settings: Mapping[str, Any]) -> tuple[Self, float]:
        """The rule of a group, and its share of the learning rate."""
        known = [field.name for field in fields(self) if field.name not in _FOR_ALL_WEIGHTS]
        if unknown := [name for name in settings if name not in known]:
            raise OnwardError(f"A group cannot set {unknown[0]!r}. It can set {', '.join(known)}.")
        rule, base = replace(self, **settings, groups=None), vars(self)["_rate_of_groups"]
        if "lr" in settings and base == 0:
            raise OnwardError(
                "A group's lr needs an optimizer whose own lr is above 0. Freeze the other weights."
            )
        return rule, rule.lr / base if "lr" in settings else 1.0


def rate_after(optimizer: Optimizer, updates: int) -> float:
    if optimizer.schedule is None:
        return optimizer.lr
    return optimizer.lr * in_range("The schedule's factor", optimizer.schedule(updates))


def trace_update(
    optimizer: Optimizer, gradients: Mapping[Parameter, Value], lr: Value, store: SlotStore, model: Module
) -> None:
    optimizer._apply(gradients, lr, store, model)


def _copied(groups: Any) -> Any:
    """A later change to the caller's dictionaries would not reach a compiled step."""
    if groups is None:
        return None
    if not isinstance(groups, Mapping) or not all(isinstance(group, Mapping) for group in groups.values()):
        raise OnwardError('groups maps globs to settings, as in {"*.bias": {"weight_decay": 0}}.')
    return MappingProxyType({str(glob): MappingProxyType(dict(group)) for glob, group in groups.items()})


def _is_under(name: str, pattern: str) -> bool:
    """Whether the weight, or a layer that holds it, matches."""
    parts = name.split(".")
    return any(matches(".".join(parts[: depth + 1]), pattern) for depth in range(len(parts)))


def _clip_factor(gradients: Iterable[Value], max_norm: float) -> Value:
    squares = [g.astype(FLOAT32).reshape((g.size,)).reduce("SumSquare", keepdims=True) for g in gradients]
    return op.Min(max_norm / (op.Sqrt(op.Concat(*squares, axis=0).sum()) + 1e-6), 1)
