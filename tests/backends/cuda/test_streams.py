"""Each wait between streams, or of the host for a stream, is needed: the stand-in shows its absence."""

import importlib
import inspect
import textwrap

import numpy as np
import pytest

from onward.backends.cuda import Cuda
from onward.ir import Graph, TensorType, placeholder
from onward.ir.ops.collectives import BUCKET_SUM, Collective
from onward.ir.types import FLOAT32
from onward.runtime import Device, Segment, current_world
from tests.backends.cuda.stand_in import stand_in_gpu
from tests.backends.cuda.stand_in.runtime import Nccl

VECTOR = TensorType(FLOAT32, (4,))
STEPS = range(1, 7)
WAITS = [
    ("staging", "Staging.send", "stream.after(Event(self._uploads))"),
    ("staging", "Staging._next_slot", "self._gpu.wait(slot.emptied)"),
    ("staging", "Staging.fetch", "self._gpu.wait(arrived)"),
    ("staging", "Staging._free_reading_memory", "read()"),
    ("nccl", "NcclTransfer.start", "group.stream.after(Event(group.gpu.stream))"),
    ("nccl", "NcclTransfer.wait", "self._communicator.gpu.stream.after(self._done)"),
]


@pytest.fixture(autouse=True)
def _gpu_with_a_twin_rank(monkeypatch):
    monkeypatch.setattr(Nccl, "sum_over_ranks", lambda self, numbers: 2 * numbers)
    for counter in ("collectives", "bytes_sent"):
        monkeypatch.setattr(current_world(), counter, 0)
    with stand_in_gpu():
        yield


def results():
    """Of `2 * (x + 1) + 100`. As in `fit`, some are read late and some never."""
    x, total = placeholder(VECTOR), placeholder(VECTOR)
    stages = [
        Segment(Graph({"x": x}, {"part": x + 1})),
        Collective(BUCKET_SUM, {}, {"part": VECTOR}, {}),
        Segment(Graph({"part": total}, {"y": total + 100})),
    ]
    program, readings = Cuda(device=Device("cuda")).program(stages, {}, 1), []
    for step in STEPS:
        program.run({"x": np.full(4, step, np.float32)})
        readings.append(program.result("y"))
    found = [read()[0] for read in readings]
    # Without a collective or a reading, nothing but the slots holds the host back.
    state = placeholder(VECTOR)
    summing = Graph({"x": x, "sum": state}, {"next.sum": state + x})
    program = Cuda(device=Device("cuda")).program([Segment(summing)], {}, 1)
    for step in STEPS:
        program.run({"x": np.full(4, step, np.float32)})
    return [*found, program.result("sum")()[0]]


EXPECTED = [*(2 * (step + 1) + 100 for step in STEPS), sum(STEPS)]


def test_work_is_done_in_order():
    assert results() == EXPECTED


@pytest.mark.parametrize(("module", "method", "statement"), WAITS)
def test_without_a_wait_the_results_are_wrong(module, method, statement):
    """The stand-in imports these modules anew for each test."""
    module = importlib.import_module(f"onward.backends.cuda.{module}")
    owner, name = getattr(module, method.split(".")[0]), method.split(".")[1]
    source, defined = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert source.count(f"  {statement}\n") == 1
    exec(source.replace(f"  {statement}\n", "  pass\n"), vars(module), defined)
    setattr(owner, name, defined[name])
    assert results() != EXPECTED
