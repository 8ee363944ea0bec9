"""From a trace to something that runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from onward import passes
from onward.frontend.state import State
from onward.frontend.trace import Check, Trace
from onward.ir import Array, Graph, Value
from onward.ir.inference import require_known_shapes
from onward.passes.long_sums import split_long_sums
from onward.runtime import Device, Segment, Stage, exclusive, program_on

_Key = TypeVar("_Key")


class Compiled:
    """Runs a trace on arrays, given in the order of its feeds. `outputs` has been through `prepare`."""

    def __init__(
        self,
        trace: Trace,
        outputs: Mapping[str, Value],
        names: Mapping[State, str],
        device: Device,
        threads: int,
        memory: passes.MemoryPlan = passes.LEAN,
        target: passes.Target | None = None,
    ) -> None:
        require_known_shapes(outputs.values())
        graph, state = trace.graph(outputs, names)
        self.collectives: list[str] = []
        if trace.across_ranks:
            graph = passes.order_collectives(graph, trace.feeds, idle=trace.idle)
            self.collectives = passes.describe_collectives(graph)
        self.segments = segments_of(graph, set(trace.feeds), target or passes.Target(device.kind), memory)
        self.program = program_on(device, self.segments, state, threads)
        self._feeds = list(trace.feeds)
        self._checks = trace.checks
        self.outputs = {name: self.program.variables[name] for name in outputs}

    def __call__(self, arrays: Sequence[Array]) -> dict[str, Array]:
        with exclusive():
            self.program.run(self.checked(arrays))
            return {name: variable.read() for name, variable in self.outputs.items()}

    def checked(self, arrays: Sequence[Array]) -> dict[str, Array]:
        feeds = dict(zip(self._feeds, arrays, strict=True))
        for name, check in self._checks:
            check(feeds[name])
        return feeds

    def host_feeds(self, arrays: Sequence[Array]) -> list[tuple[Array, list[Check]]]:
        """For a caller on the CPU that feeds such arrays itself: where each goes, and what it must pass."""
        variables = self.program.variables
        return [
            (
                variables[name].host if name in variables else array.copy(),
                [check for checked, check in self._checks if checked == name],
            )
            for name, array in zip(self._feeds, arrays, strict=True)
        ]

    def start(self, feeds: Mapping[str, Array]) -> Array | Callable[[], Array]:
        """Runs on checked feeds. Gives the only output, or on a GPU a way to wait for it."""
        self.program.run(feeds)
        (name,) = self.outputs
        return self.program.result(name)


def segments_of(
    graph: Graph, feeds: set[str], target: passes.Target, memory: passes.MemoryPlan
) -> list[Stage]:
    frozen, rest = passes.split_frozen(graph, feeds)
    stages = passes.cut(passes.finish(rest, target, memory))
    last = [Segment(stage) if isinstance(stage, Graph) else stage for stage in stages]
    if frozen is None:
        return last
    stock = passes.Target(target.device, target.contrib_ops)  # ORT cannot optimise around native kernels
    first = passes.widen_without_kernel(split_long_sums(passes.expand_own_ops(frozen, stock), stock), stock)
    return [Segment(first, optimize=True), *last]


def prepared(trace: Trace, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """`outputs` after the passes that precede autodiff."""
    return dict(outputs) if trace.eager else transformed(trace, outputs, passes.prepare)


def transformed(
    trace: Trace, outputs: Mapping[_Key, Value], pass_: Callable[[Graph], Graph]
) -> dict[_Key, Value]:
    """`outputs` after a pass. The trace's writes go through it as well."""
    reads = [*trace.feeds.values(), *(value for value in trace.reads.values() if not value.static)]
    results = [*outputs.values(), *trace.writes.values()]
    graph = Graph({str(i): v for i, v in enumerate(reads)}, {str(i): v for i, v in enumerate(results)})
    results = list(pass_(graph).outputs.values())
    trace.writes = dict(zip(trace.writes, results[len(outputs) :], strict=True))
    return dict(zip(outputs, results, strict=False))
