"""Eager mode: the same tracer, with every tensor computed as soon as it is made."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from onward import passes
from onward.backends import PORTABLE
from onward.frontend.trace import INFERENCE, Check, Mode, State, Trace
from onward.ir import (
    Array,
    Graph,
    Node,
    TensorType,
    Value,
    ancestors,
    array_of,
    placeholder,
    replay,
    to_proto,
)
from onward.ir.inference import freeze_attributes
from onward.ir.ort import run_once
from onward.runtime import Program, Segment, exclusive, explaining_out_of_memory

_KERNELS_KEPT = 1024
# Floats up to this size, and all other constants, are compiled into an op's kernel: they may decide shapes.
_SMALL = 16
# Each session that has threads keeps a pool of its own, so only large ops get any.
_THREADED_ELEMENTS = 1 << 18


class Kernels:
    """Runs single ops, each through a program of its own that is compiled once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def run(self, node: Node, arrays: Mapping[Value, Array]) -> list[Array]:
        fed = {f"x{i}": x for i, x in enumerate(node.inputs) if x is not None and not _is_built_in(x)}
        feeds = {name: array_of(x) if x.static else arrays[x] for name, x in fed.items()}
        if "captured" in node.attrs:  # its bodies are new in each step, and a Loop's tapes have no fixed size
            return run_once(to_proto(_lowered(node, fed)), feeds)
        operands = tuple(
            x if x is None else (x.type, array_of(x).tobytes()) if _is_built_in(x) else x.type
            for x in node.inputs
        )
        key = (node.op, operands, freeze_attributes(node.attrs), tuple(y.type for y in node.outputs))
        if key not in self._programs:
            self._programs[key] = self._compile(node, fed)
        self._programs.move_to_end(key)
        program = self._programs[key]
        if len(self._programs) > _KERNELS_KEPT:
            self._programs.popitem(last=False)
        program.run(feeds)
        return [program.variables[f"y{i}"].read() for i in range(len(node.outputs))]

    def _compile(self, node: Node, fed: Mapping[str, Value]) -> Program:
        large = any(x.size >= _THREADED_ELEMENTS for x in (*node.operands, *node.outputs))
        return Program([Segment(_lowered(node, fed), spin=False)], {}, self._threads if large else 1)


def _lowered(node: Node, fed: Mapping[str, Value]) -> Graph:
    inputs = {name: placeholder(x.type) for name, x in fed.items()}
    outputs = replay(node, [inputs.get(f"x{i}", x) for i, x in enumerate(node.inputs)])
    graph = Graph(inputs, {f"y{i}": y for i, y in enumerate(outputs)})
    return PORTABLE.finish(passes.prepare(graph))


def _is_built_in(x: Value) -> bool:
    return x.static and (not x.is_float or x.size <= _SMALL)


class EagerTrace(Trace):
    eager = True

    def __init__(self, batch: Sequence[Array], kernels: Kernels, mode: Mode = INFERENCE) -> None:
        """The feeds take their elements from `batch`, in order."""
        super().__init__(mode)
        self._batch = iter(batch)
        self._kernels = kernels
        self._arrays: dict[Value, Array] = {}

    @contextmanager
    def active(self) -> Iterator[Self]:
        with exclusive(), explaining_out_of_memory(), super().active():
            yield self

    def feed(self, name: str, type_: TensorType) -> Value:
        value = super().feed(name, type_)
        self._arrays[value] = next(self._batch)
        return value

    def read(self, state: State) -> Value:
        value = super().read(state)
        if self.reads[state] not in self._arrays:
            self._arrays[self.reads[state]] = state.elements() if state.frozen else state.elements().copy()
        return value

    def array(self, value: Value) -> Array:
        return self._compute([value])[0]

    def check(self, value: Value, check: Check) -> None:
        check(self.array(value))

    def finish(self, outputs: Sequence[Value]) -> list[Array]:
        """Computes `outputs`, and stores the state that was written."""
        arrays = self._compute([*outputs, *self.writes.values()], last=True)
        for state, array in zip(self.writes, arrays[len(outputs) :], strict=True):
            state.variable.write(array)
        # A read-only result views frozen state, which may be assigned to later.
        return [array if array.flags.writeable else array.copy() for array in arrays[: len(outputs)]]

    def _compute(self, values: Sequence[Value], *, last: bool = False) -> list[Array]:
        nodes = [node for node in ancestors(values, stop=self._arrays) if not node.outputs[0].static]
        needed = Counter([*values, *(x for node in nodes for x in node.operands)])
        for node in nodes:
            self._arrays.update(zip(node.outputs, self._kernels.run(node, self._arrays), strict=True))
            for x in node.operands if last else ():
                needed[x] -= 1
                if not needed[x]:
                    self._arrays.pop(x, None)
        return [array_of(value) if value.static else self._arrays[value] for value in values]
