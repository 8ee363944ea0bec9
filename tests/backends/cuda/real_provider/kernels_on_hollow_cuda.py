"""The real CUDA provider runs the launcher on real cubins, and hollow.c shows what reaches the driver."""

import ctypes
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import onward
from benchmarks.workloads import WORKLOADS
from onward import optim
from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.fused import FusedCuda
from onward.backends.cuda.launcher.cubins import compile_functions, functions_in
from onward.ir import Graph, TensorType, placeholder
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from onward.runtime import Device, Segment, Variable
from onward.runtime.profiling import profiling
from tests.backends.cuda.real_provider.hollow import fresh_gpu, number  # noqa: F401
from tests.backends.cuda.stand_in.libraries import attribute_name, attribute_values
from tests.backends.cuda.stand_in.runtime import at
from tests.backends.fused.launcher.kernels import PRODUCT, convolution, doubled_plus, kernel_node

pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")
pytest.importorskip("triton")
Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_long))


@pytest.fixture
def seen(fresh_gpu):  # noqa: F811
    """The calls that queue work, and the attributes of each of cuDNN's descriptors."""
    seen, streams = SimpleNamespace(calls=[], descriptors=defaultdict(dict)), {}

    @Observer
    def observe(function, capturing, arguments):
        call = SimpleNamespace(function=function.decode(), captured=bool(capturing), stream=arguments[0])
        if call.function == "cudnnBackendSetAttribute":
            values = attribute_values(*arguments[2:5]).tolist()
            seen.descriptors[arguments[0]][attribute_name(arguments[1])] = values
            return
        if call.function == "cudnnSetStream":
            streams[arguments[1]] = arguments[0]
            return
        if call.function == "cudnnBackendExecute":
            call.stream, call.pack = streams[arguments[0]], seen.descriptors[arguments[1]]
        elif call.function == "cuLaunchKernel":
            call.grid, call.threads, call.shared_bytes = arguments[1:4], arguments[4], arguments[5]
            cells = at(arguments[7], arguments[6], np.int64).tolist()  # as many as the cubin has
            call.pointers = [at(cell, 1, np.int64).item() for cell in cells]
        seen.calls.append(call)

    number("observer").value = ctypes.cast(observe, ctypes.c_void_p).value
    yield seen
    number("observer").value = 0


def inputs_of(dtype, **shapes):
    return {name: placeholder(TensorType(dtype, shape)) for name, shape in shapes.items()}


def ran(inputs, outputs, runs=1):
    """The program, its stream, and the address of each variable."""
    state = {name: Variable(x.type) for name, x in inputs.items()}
    program = FusedCuda.for_device(Device("cuda")).program([Segment(Graph(inputs, outputs))], state, 1)
    for _ in range(runs):
        program.run({})
    addresses = {name: variable.mirror.address for name, variable in program.variables.items()}
    return program, program._gpu.stream.handle, SimpleNamespace(**addresses)


def captured(seen):
    return [call for call in seen.calls if call.captured]


def test_launches_are_captured_on_the_stream_with_their_grids_and_pointers(seen):
    """The negation reads a large piece of state, so the node that overwrites it waits through shapes."""
    inputs = inputs_of(FLOAT32, x=(100_000,), b=(100_000,))
    x, b = inputs.values()
    program, stream, at_ = ran(inputs, {"before": -x, "next.x": doubled_plus(x, b)}, runs=3)
    double, add = captured(seen)
    temporary = program._linker._workspace.address + 64
    assert {call.stream for call in seen.calls} == {stream} and number("replays").value >= 3
    assert (double.grid, double.threads, double.pointers) == ([782, 1, 1], 128, [at_.x, temporary, 0, 0])
    assert (add.grid, add.threads, add.pointers) == ([782, 1, 1], 64, [temporary, at_.b, at_.x, 0, 0])


def test_a_chain_of_nodes_reuses_its_memory(seen):
    """The provider would not free a temporary that was an output of its node."""
    inputs = inputs_of(FLOAT32, x=(100_000,))
    y = inputs["x"]
    for _ in range(8):
        y = doubled_plus(y, y)
    ran(inputs, {"y": y})
    assert len({pointer for call in captured(seen) for pointer in call.pointers} - {0}) <= 6


def test_a_large_tile_gets_its_shared_memory_or_is_refused(seen, monkeypatch):
    inputs = inputs_of(FLOAT16, x=(64, 512))
    outputs = {"y": kernel_node(PRODUCT, inputs["x"], grid=(2, 3, 4))}
    ran(inputs, outputs)
    (launch,) = captured(seen)
    assert launch.grid == [2, 3, 4] and launch.shared_bytes > 48 << 10
    cubins = compile_functions(functions_in(Graph(inputs, outputs)), 90)
    greedy = {function: cubin._replace(shared_bytes=300_000) for function, cubin in cubins.items()}
    monkeypatch.setattr("onward.backends.cuda.launcher.linking.compile_functions", lambda *_: greedy)
    with pytest.raises(BackendUnavailable, match="300000 bytes of shared memory does not load"):
        ran(inputs, outputs)


def test_a_convolution_is_captured_on_the_stream_with_its_descriptors(seen):
    number("workspace_bytes").value = 5000
    inputs = inputs_of(BFLOAT16, w=(6, 3, 2, 2), dy=(2, 7, 4, 6))
    attrs = {"pads": (2, 0, 2, 0), "strides": (1, 2), "dilations": (2, 1)}
    dx = convolution("input gradient", *inputs.values(), (2, 4, 7, 8), (6, 2, 3, 2), **attrs)
    program, stream, at_ = ran(inputs, {"dx": dx})
    (call,), workspace = captured(seen), program._linker._workspace
    assert call.stream == stream and call.pack["VARIANT_PACK_WORKSPACE"] == [workspace.address]
    assert workspace.size >= 5000
    pointers = dict(
        zip(call.pack["VARIANT_PACK_UNIQUE_IDS"], call.pack["VARIANT_PACK_DATA_POINTERS"], strict=True)
    )
    (operation,) = [each for each in seen.descriptors.values() if "CONV_DESC" in each]
    tensors = [seen.descriptors[operation[name][0]] for name in ("DX", "W", "DY")]
    assert [
        (pointers[t["TENSOR_UNIQUE_ID"][0]], t["TENSOR_DIMENSIONS"], t["TENSOR_STRIDES"]) for t in tensors
    ] == [
        (at_.dx, [2, 4, 7, 8], [224, 1, 32, 4]),
        (at_.w, [6, 2, 3, 2], [12, 1, 4, 2]),
        (at_.dy, [2, 6, 7, 4], [168, 1, 24, 6]),
    ]
    window = seen.descriptors[operation["CONV_DESC"][0]]
    names = ("PRE_PADDINGS", "POST_PADDINGS", "FILTER_STRIDES", "DILATIONS")
    assert [window[f"CONVOLUTION_{name}"] for name in names] == [[2, 0], [2, 0], [1, 2], [2, 1]]


def test_a_launch_that_fails_makes_the_backend_unavailable():
    inputs = inputs_of(FLOAT32, x=(100_000,))
    program, *_ = ran(inputs, {"y": doubled_plus(inputs["x"], inputs["x"])}, runs=0)
    number("lacks_code").value = 1
    with pytest.raises(
        BackendUnavailable, match=r"\Aa kernel does not start: cuLaunchKernel failed with \w+\Z"
    ):
        program.run({})


def test_under_the_profiler_each_node_runs_between_its_events(seen):
    inputs = inputs_of(FLOAT32, x=(100_000,), b=(100_000,))
    with profiling():
        _, stream, _ = ran(inputs, {f"3 {name}": doubled_plus(x, x) for name, x in inputs.items()})
    mark, node = ["cuEventRecord", "cuLaunchHostFunc", "cuEventRecord"], ["cuLaunchKernel"] * 2
    assert [call.function for call in seen.calls] == [*mark, *node, *mark, *node, *mark]
    assert {(call.stream, call.captured) for call in seen.calls} == {(stream, False)}


@pytest.mark.parametrize(
    ("name", "precision"),
    [("mlp", "fp32")]
    + [
        pytest.param(*case, marks=pytest.mark.long)
        for case in [("cnn", "fp16"), ("resnet18", "bf16"), ("lstm", "fp32"), ("transformer", "bf16")]
    ],
)
def test_a_fused_step_is_captured_with_no_node_on_the_cpu(seen, monkeypatch, name, precision):
    monkeypatch.setattr(FusedCuda, "receipt", lambda *_: None)  # there are no numbers to check
    workload = replace(WORKLOADS[name], batch=8)
    optimizer = (optim.Adam if workload.uses_adam else optim.SGD)(clip_norm=1, **workload.optimizer_settings)
    settings = {"device": "cuda", "target": "native", "precision": precision}
    onward.Trainer(workload.onward_model(), "cross_entropy", optimizer, **settings).step(
        *next(workload.batches())
    )
    assert number("replays").value and len(captured(seen)) > 3
    assert any(call.function == "cudnnBackendExecute" for call in captured(seen)) == (
        name in ("cnn", "resnet18")
    )
