"""Times each node of the sessions that are opened meanwhile, through ONNX Runtime's profiler."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import onnx

from onward.ir.ort import onnxruntime, open_session


class Timing(NamedTuple):
    """One run of a node, in microseconds. That of a control-flow node includes its body."""

    op: str
    layer: str
    start: int
    duration: int


class Profiler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sessions: list[tuple[onnxruntime.InferenceSession, dict[str, tuple[str, str]]]] = []
        self._recorded: list[Timing] = []

    def record(self, timing: Timing) -> None:
        """For a device that times its nodes itself."""
        self._recorded.append(timing)

    def open_session(
        self, model: onnx.ModelProto, options: onnxruntime.SessionOptions, providers: Sequence[object]
    ) -> onnxruntime.InferenceSession:
        options.enable_profiling = True
        options.profile_file_prefix = str(self._folder / str(len(self._sessions)))
        places = {}
        for number, node in enumerate(model.graph.node):
            places[f"{number}_kernel_time"] = _label(node), node.name.rpartition("/")[0]
            _rename(node, str(number))
        self._sessions.append((open_session(model, options, providers), places))
        return self._sessions[-1][0]

    def stop(self) -> list[Timing]:
        """Without each session's first run, which also sets up its memory."""
        timings, self._recorded = self._recorded, []
        while self._sessions:
            session, places = self._sessions.pop()
            origin = session.get_profiling_start_time_ns() // 1000
            events = json.loads(Path(session.end_profiling()).read_text())
            warm = min((e["ts"] + e["dur"] for e in events if e["name"] == "model_run"), default=0)
            for event in events:
                if event["name"] in places and event["ts"] > warm:
                    timings.append(Timing(*places[event["name"]], origin + event["ts"], event["dur"]))
        return sorted(timings, key=lambda timing: timing.start)


active: ContextVar[Profiler | None] = ContextVar("profiler", default=None)


@contextmanager
def profiling() -> Iterator[Profiler]:
    with tempfile.TemporaryDirectory() as folder:
        profiler = Profiler(Path(folder))
        token = active.set(profiler)
        try:
            yield profiler
        finally:
            active.reset(token)
            profiler.stop()


def _label(node: onnx.NodeProto) -> str:
    return next((a.s.decode() for a in node.attribute if a.name == "label"), node.op_type)


def _rename(node: onnx.NodeProto, name: str) -> None:
    """ORT writes names into its JSON without escaping them, and a layer's may hold anything."""
    node.name = name
    for attribute in node.attribute:
        for number, inner in enumerate(attribute.g.node):
            _rename(inner, f"{name}.{number}")
