"""What all optimizers share: slots, parameter groups, clipping and the schedule."""

# ruff: noqa: SLF001 (this file calls the hooks of its own class)

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from inspect import ismethod
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from onward.errors import OnwardError, ShapeError
from onward.frontend import revision
from onward.frontend.nn.arguments import in_range
from onward.frontend.nn.module import Module, matches, named_state
from onward.frontend.optim.schedules import Schedule
from onward.frontend.state import Buffer, Parameter
from onward.frontend.tensor import Tensor, as_value
from onward.frontend.trace import current_trace
from onward.ir import Array, Value, array_of, constant, op, scope
from onward.ir.types import FLOAT32

# The slots of each parameter, by name. A trainer owns them, so one optimizer can serve many trainers.
SlotStore = dict[Parameter, dict[str, Buffer]]

_FOR_ALL_WEIGHTS = ("groups", "clip_norm", "schedule")
_STARTED = "_started"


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

    def add(self, name: str, initial: np.generic | Array) -> None:
        """Makes a slot like `initial`, unless it is there."""
        if name not in self._buffers:
            self._buffers[name] = Buffer(np.asarray(initial))

    def starting_as(self, name: str, first: Value) -> Value:
        """A slot of the type of `first`, which it holds until its first update.

        The step selects that value, because a rollback resets slots to zero and `first` may read the weight.
        """
        self.add(name, np.broadcast_to(first.dtype.type(0), first.shape))
        if first.static and not array_of(first).any():
            return self[name]
        return op.Where(self._has_started, self[name], first)

    @cached_property
    def _has_started(self) -> Value:
        self.add(_STARTED, np.float32(0))
        before, self[_STARTED] = self[_STARTED], constant(1, FLOAT32)
        return before > 0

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

    For a rule of your own, define `init` and `update`. Its public attributes are its settings.
    """

    lr: float
    _: KW_ONLY
    groups: Mapping[str, Mapping[str, Any]] | None = None
    clip_norm: float | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        # A subclass with a plain `__init__` may set more after this, so it is checked at the first step.
        if "__dataclass_fields__" in vars(type(self)):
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

    def init(self, weight: Tensor) -> dict[str, Any]:
        """The state of one weight before its first update: tensors or numbers, by name."""
        return {}

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Returns the new weight, and puts the new state into `state`. It is traced, as a `forward` is.

        In here `self` has the settings of the weight's group, and `self.lr` is a tensor: the scheduled rate.
        """
        raise OnwardError(f"{type(self).__name__} has no `update(self, weight, grad, state)`. Define one.")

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
        current_trace().random_state = None  # the ranks would draw different numbers for one weight
        with scope("optimizer"):
            shrink = None if self.clip_norm is None else _clip_factor(gradients.values(), self.clip_norm)
            for parameter, g in gradients.items():
                rule, share = self._with(grouped[parameter]) if parameter in grouped else (self, 1.0)
                g = g if shrink is None else g * shrink.astype(g.dtype)
                rate = (lr if share == 1 else lr * share).astype(g.dtype)
                is_own = type(rule).update is not Optimizer.update
                update = partial(Optimizer._update, rule) if is_own else rule._update
                updated = update(parameter.value, g, rate, Slots(parameter, store))
                current_trace().write(parameter, updated)

    def _update(self, w: Value, g: Value, lr: Value, slots: Slots) -> Value:
        """The new weight. The built-in rules override this; a user's goes through `init` and `update`."""
        rule, kind = copy(self), type(self).__name__
        vars(rule)["lr"] = Tensor(lr)
        settings = dict(vars(rule))
        first = rule.init(Tensor(w))
        if not isinstance(first, Mapping) or not all(str(name).isidentifier() for name in first):
            raise OnwardError(f"{kind}.init must return a dict whose keys are identifiers, not {first!r}.")
        old = {name: slots.starting_as(name, _as_state(given, w)) for name, given in first.items()}
        state = {name: Tensor(value) for name, value in old.items()}
        new = rule.update(Tensor(w), Tensor(g), state)
        if changed := [k for k, v in vars(rule).items() if v is not settings.get(k) and k != "_revision"]:
            raise OnwardError(
                f"{kind} sets self.{changed[0]} in `init` or `update`, which run once, when the step is "
                "compiled. Keep what changes in `state`."
            )
        if differing := sorted(state.keys() ^ old.keys()):
            raise OnwardError(f"{kind}.init and {kind}.update disagree on whether {differing[0]!r} is state.")
        for name, value in old.items():
            slots[name] = _shaped_like(value, state[name], f"state[{name!r}] after {kind}.update")
        return _shaped_like(w, new, f"The new weight that {kind}.update returns")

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
        names = (name for name in dir(self) if not (name.startswith("_") or name in _FOR_ALL_WEIGHTS))
        known = [name for name in names if not ismethod(getattr(self, name))]
        if unknown := [name for name in settings if name not in known]:
            raise OnwardError(f"A group cannot set {unknown[0]!r}. It can set {', '.join(known)}.")
        rule, base = copy(self), vars(self)["_rate_of_groups"]
        for name, value in {**settings, "groups": None}.items():
            setattr(rule, name, value)
        rule._check()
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


def _as_state(given: Any, weight: Value) -> Value:
    """A Python number becomes a float, so that state which starts as 0 can hold a fraction."""
    return constant(given, weight.dtype) if type(given) in (int, float) else as_value(given)


def _shaped_like(old: Value, new: Any, what: str) -> Value:
    if not isinstance(new, Tensor) or new.shape != old.shape or new.value.is_float != old.is_float:
        raise ShapeError(f"{what} must be a tensor like the old one, {old.type}, not {new!r}.")
    return new.value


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


def norm_of(gradients: Iterable[Value]) -> Value:
    squares = [g.astype(FLOAT32).reshape((g.size,)).reduce("SumSquare", keepdims=True) for g in gradients]
    return op.Sqrt(op.Concat(*squares, axis=0).sum())


def _clip_factor(gradients: Iterable[Value], max_norm: float) -> Value:
    return op.Min(max_norm / (norm_of(gradients) + 1e-6), 1)
