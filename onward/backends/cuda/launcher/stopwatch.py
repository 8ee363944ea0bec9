"""Times the nodes of a segment on the GPU. ONNX Runtime's profiler would time their launches."""

import time

import numpy as np

from onward.backends.compiling.plans import tensor_fields
from onward.backends.cuda.gpu import Event, Gpu
from onward.backends.cuda.launcher.library import Step, struct
from onward.backends.cuda.launcher.linking import Linker
from onward.ir import Graph, Node, TensorType, Value, placeholder
from onward.ir.schema import VIEWS, split_domain
from onward.runtime.profiling import Profiler, Timing

_MARKS = "onward.marks"
_TOKEN = TensorType(np.dtype(np.uint8), (1,))


class Stopwatch:
    """Puts a node that records events before each node that works on the GPU, and one at the end."""

    def __init__(self, gpu: Gpu, linker: Linker, profiler: Profiler) -> None:
        self._gpu, self._linker, self._profiler = gpu, linker, profiler
        self._names: list[tuple[str, str]] = []
        self._ends: list[Event] = []
        self._starts: list[Event] = []
        self._is_warm = False

    def marked(self, graph: Graph) -> Graph:
        """ONNX Runtime runs nodes in their order, so a mark needs to read only the one before it."""
        tokens: list[Value] = []
        returned, on_host = set(graph.outputs.values()), set[Value]()

        def rule(node: Node, inputs: list[Value | None]) -> None:
            if node.op == "Shape" or (node.op == "Concat" and on_host.intersection(node.operands)):
                on_host.update(node.outputs)
            elif node.op not in VIEWS or node.outputs[0] in returned:
                self._names.append((node.attrs.get("label") or split_domain(node.op)[1], node.scope))
                tokens.append(self._mark(tokens[-1:]))

        outputs = graph.rewrite(rule).outputs
        return Graph(graph.inputs, outputs | {_MARKS: self._mark(tokens[-1:])})

    def read(self) -> None:
        """After each run. The first also loads the kernels, and is left out."""
        self._gpu.finish()
        clock = time.time() * 1e6
        for names, start, end in zip(self._names, self._starts, self._ends[1:], strict=False):
            duration = end.microseconds_since(start)
            if self._is_warm:
                self._profiler.record(Timing(*names, round(clock), round(duration)))
            clock += duration
        self._is_warm = True

    def _mark(self, after: list[Value]) -> Value:
        for events in (self._ends, self._starts):
            events.append(Event(self._gpu.stream, timed=True))
        step = Step("mark", struct(int(events[-1].handle) for events in (self._ends, self._starts)))
        tensors = tensor_fields(after, [placeholder(_TOKEN)], [], ())
        return self._linker.call("mark", [step], tensors, after, [_TOKEN])[0]
