"""The record of one run of Python code on graph values: which state it read, and which it wrote."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from onward.errors import OnwardError, ShapeError, UnsupportedError
from onward.ir import Array, Graph, TensorType, Value, array_of, constant, placeholder
from onward.ir.bodies import inside_body
from onward.ir.builder import elements_of
from onward.ir.graph import NEXT
from onward.ir.ops.random_mask import RandomKey
from onward.ir.schema import RESHAPES
from onward.ir.types import FLOATS, INT64, DType, Shape
from onward.runtime import Variable

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)
# Odd and irregular, so that no draw in a body meets the seed of another run.
_SEEDS_APART = 0x2545F4914F6CDD1D
# Frozen state up to this size may be compiled in. Anything larger is worth holding only once.
SMALL_BYTES = 1 << 16

# Raises a DataError if a batch does not fit.
Check = Callable[[Array], None]
_Result = TypeVar("_Result")


class State(Protocol):
    """What a trace needs of a parameter or a buffer."""

    variable: Variable
    revision: int
    is_constant: bool

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def frozen(self) -> bool: ...
    def elements(self) -> Array: ...
    def make_writable(self) -> None: ...


class NeedsDataError(OnwardError):
    """A `forward` looked at a tensor that has no elements yet."""


class Mode(NamedTuple):
    """What a trace is for."""

    training: bool = False
    exporting: bool = False  # all state is then literal
    across_ranks: bool = False
    idle: bool = False  # this rank has no rows, and traces on stand-ins
    sync_batchnorm: bool = False
    baked_bytes: float = 0  # frozen state up to this size is literal, and no input
    keeps_flags: bool = False  # an input of one boolean is not compiled in, as a file for others needs


INFERENCE, TRAINING, EXPORTING = Mode(), Mode(training=True), Mode(exporting=True, keeps_flags=True)


class Trace:
    eager = False

    def __init__(self, mode: Mode = INFERENCE) -> None:
        self.training, self.exporting, self.across_ranks, self.idle, self.sync_batchnorm, *_ = mode
        self.keeps_flags, outer = mode.keeps_flags, active_trace()
        self.baked_bytes: float = max(mode.baked_bytes, outer.baked_bytes if outer else 0)
        # The sizes of the frozen state that became an input, here or in a trace within this one.
        self.unbaked_bytes: list[int] = outer.unbaked_bytes if outer else []
        self.is_prepared = False  # whether the passes that precede autodiff have run
        self.feeds: dict[str, Value] = {}
        self.checks: list[tuple[str, Check]] = []
        # Each as it is stored: an input of the graph, or a literal.
        self.reads: dict[State, Value] = {}
        self._values: dict[State, Value] = {}
        # The revisions of the state whose elements are baked in, or whose view the program is bound to.
        self.revisions: dict[State, int] = {}
        self.writes: dict[State, Value] = {}
        self.layer_names: dict[int, str] = {}
        self.random_state: tuple[State, State, State] | None = None
        # A body draws at the same site on every trip, so its loop carries this count.
        self.draws_in_bodies = constant(0, INT64)
        self._sites = itertools.count()

    @contextmanager
    def active(self) -> Iterator[Self]:
        token, looking = _active.set(self), elements_of.set(self._look if self.eager else None)
        try:
            yield self
        finally:
            _active.reset(token)
            elements_of.reset(looking)

    def _look(self, value: Value) -> Array:
        if inside_body():
            raise UnsupportedError("inside a Loop, a Scan or an If, a shape must not depend on the data")
        return self.array(value)

    def feed(self, name: str, type_: TensorType) -> Value:
        """A new input. It gets a suffix if `name` is taken."""
        value = self.feeds[unused_name(name, self.feeds)] = placeholder(type_)
        return value

    def read(self, state: State) -> Value:
        if state not in self.reads:
            self.reads[state] = self._stored(state)
            self._values[state] = self.reads[state].astype(state.dtype)
        return self.writes.get(state, self._values[state])

    def write(self, state: State, value: Value) -> None:
        """Frozen state stays as it is."""
        self.read(state)
        if not state.frozen and not self.exporting:
            self.writes[state] = value.astype(state.dtype).expand(state.shape)

    def depend_on(self, state: State) -> None:
        """Notes that the program holds only for as long as the state's revision does."""
        self.revisions.setdefault(state, state.revision)

    def _stored(self, state: State) -> Value:
        decides_shapes = state.is_constant or state.dtype not in FLOATS
        limit = max(self.baked_bytes, SMALL_BYTES if decides_shapes else 0)
        nbytes = state.variable.host.nbytes
        if self.exporting or (state.frozen and nbytes <= limit):
            self.depend_on(state)
            # A large weight is widened only if its elements are asked for.
            widens_now = self.exporting or nbytes <= SMALL_BYTES
            return constant(state.elements(), state.dtype if widens_now else None)
        if state.frozen:
            self.unbaked_bytes.append(nbytes)
        # Widening at every call is worth its memory only for a weight that stays frozen.
        if not state.frozen and (self.training or state.variable.type.dtype != state.dtype):
            state.make_writable()
        if state.variable.is_view:
            self.depend_on(state)
        return placeholder(state.variable.type)

    def array(self, value: Value) -> Array:
        """The elements of a value, for Python code that wants to look at them."""
        if not value.static:
            raise NeedsDataError(
                "Python asked for the elements of a tensor, as an `if` or `float()` on it does, but a "
                "compiled graph is traced without data. Use `onward.where`, or run op by op with "
                "--no-graph (`graph=False`)."
            )
        return array_of(value)

    def check(self, value: Value, check: Check) -> None:
        """Has every batch checked before it runs, if `value` is a feed, or one reshaped or cast."""
        while value.dtype != bool and (node := value.made_by("Cast", "Identity", *RESHAPES)):
            value = node.operands[0]
        self.checks.extend((name, check) for name, feed in self.feeds.items() if feed is value)

    def random_key(self) -> RandomKey:
        assert self.random_state is not None, "only a training step draws random numbers"
        seed, update, first_row = (self.read(state) for state in self.random_state)
        if inside_body():
            self.draws_in_bodies += 1
            seed = seed + self.draws_in_bodies * _SEEDS_APART
        batches = (
            feed for feed in self.feeds.values() if feed.ndim and (feed.dtype != bool or feed.size > 1)
        )
        rows = next((feed.shape[0] for feed in batches), 1)
        return RandomKey(seed, update, first_row, next(self._sites), rows)

    def graph(
        self, outputs: Mapping[str, Value], names: Mapping[Any, str]
    ) -> tuple[Graph, dict[str, Variable]]:
        """The graph from the feeds and the state to `outputs` and the new state, and where that state is."""
        inputs, results, variables = dict(self.feeds), dict(outputs), {}
        taken = {*inputs, *results}
        for state, value in self.reads.items():
            if not value.static:
                name = unused_name(names.get(state, "state").removeprefix(NEXT), taken)
                taken.add(name)
                inputs[name], variables[name] = value, state.variable
                if state in self.writes:
                    results[NEXT + name] = self.writes[state]
        return Graph(inputs, results), variables


def baking_as_needed(
    attempt: Callable[[Any], _Result], mode: Mode = INFERENCE, new_trace: Callable[[Mode], Trace] = Trace
) -> _Result:
    """Runs `attempt` in a new trace. Frozen state is an input, unless that cannot do without its elements."""
    while True:
        with new_trace(mode).active() as trace:
            earlier = len(trace.unbaked_bytes)
            try:
                return attempt(trace)
            except (NeedsDataError, ShapeError, UnsupportedError):
                if not (sizes := trace.unbaked_bytes[earlier:]):
                    raise
        mode = mode._replace(baked_bytes=SMALL_BYTES if min(sizes) <= SMALL_BYTES else math.inf)


def active_trace() -> Trace | None:
    return _active.get()


def current_trace() -> Trace:
    trace = _active.get()
    if trace is None:
        raise OnwardError(
            "Tensors compute only inside a module's `forward` or a loss function. Outside, take a "
            "weight's array with `.numpy()`, and call a module on arrays."
        )
    return trace


def unused_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)
