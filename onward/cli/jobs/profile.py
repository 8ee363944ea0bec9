"""`onward train --profile`: where the time of a step goes."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from rich.console import Console

from onward.data.samples import Batch
from onward.errors import OnwardError, printable
from onward.runtime.profiling import Timing, profiling
from onward.training.trainer import Trainer, stepper_of

TRACE_FILE = "profile.json"
_MIN_STEPS, _MAX_STEPS, _SECONDS = 3, 50, 3
_LINES = 15


def time_steps(trainer: Trainer, batch: Batch) -> tuple[list[Timing], int]:
    """Runs some more steps on one batch, and returns their timings and their number."""
    stepper = stepper_of(trainer)
    stepper.jit.cache.clear()  # only a new session can be profiled
    with profiling() as profiler:
        trainer.step(batch.inputs, batch.target)
        trainer.flush()
        steps, end = 0, monotonic() + _SECONDS
        while steps < _MAX_STEPS and all(stepper.world.share(steps < _MIN_STEPS or monotonic() < end)):
            for _ in range(stepper.accumulate):
                trainer.step(batch.inputs, batch.target)
            steps += stepper.accumulate
        return profiler.stop(), steps


def report(console: Console, timings: Sequence[Timing], steps: int, folder: Path) -> None:
    total = sum(timing.duration for timing in timings)
    console.print(f"\nThe ops of a step take {total / steps / 1e3:.3f} ms, on average over {steps} steps.")
    for key in ("op", "layer"):
        console.print(f"\n{'ms':>10}{'share':>8}{'nodes':>7}  {key}")
        for name, duration, count in _largest(timings, key):
            share = duration / max(total, 1)
            console.print(
                f"{duration / steps / 1e3:10.3f}{share:8.1%}{count / steps:7.3g}  {printable(name)}"
            )
    _write_trace(timings, folder / TRACE_FILE)
    console.print(f"\nWrote {folder / TRACE_FILE}. Open it in chrome://tracing or in Perfetto.")


def _largest(timings: Sequence[Timing], key: str) -> list[tuple[str, int, int]]:
    durations, counts = Counter[str](), Counter[str]()
    for timing in timings:
        name = getattr(timing, key) or "(none)"
        durations[name] += timing.duration
        counts[name] += 1
    lines = [(name, duration, counts[name]) for name, duration in durations.most_common()]
    if len(rest := lines[_LINES:]) > 1:
        lines[_LINES:] = [
            (f"({len(rest)} more)", sum(line[1] for line in rest), sum(line[2] for line in rest))
        ]
    return lines


def _write_trace(timings: Sequence[Timing], path: Path) -> None:
    """Writes a Chrome trace with one track for the layers and one for the ops."""
    events = [
        {"name": name, "ph": "X", "pid": 0, "tid": track, "ts": t.start - timings[0].start, "dur": t.duration}
        for t in timings
        for track, name in enumerate((t.layer, t.op))
        if name
    ]
    try:
        path.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise OnwardError(f"Cannot write {path}: {error.strerror}.") from None
