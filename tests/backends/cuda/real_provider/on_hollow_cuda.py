"""Cases for ONNX Runtime's real CUDA provider. test_real_provider.py runs them with hollow.c as CUDA."""

import numpy as np
import pytest

import onward
from benchmarks.workloads import WORKLOADS
from onward import optim
from onward.backends import find_device
from onward.backends.cuda import Cuda, workarounds
from onward.ir import op, type_of
from onward.runtime import Device, Segment
from tests.backends.cuda.real_provider.hollow import fresh_gpu, number  # noqa: F401
from tests.backends.cuda.test_default_sizes import PRECISIONS, at_default_size
from tests.backends.cuda.test_workarounds import graph_of, planted, run

pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")


def train(workload, precision="fp32"):
    optimizer = (optim.Adam if workload.uses_adam else optim.SGD)(clip_norm=1, **workload.optimizer_settings)
    trainer = onward.Trainer(
        workload.onward_model(), "cross_entropy", optimizer, device="cuda", precision=precision
    )
    batch = next(workload.batches())
    for _ in range(2):
        trainer._stepper.train(*batch)
    trainer._stepper.score(*batch)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "resnet50", "xception", "lstm", "transformer"])
def test_a_built_in_model_is_captured_with_no_node_on_the_cpu(name, precision):
    train(at_default_size(name), precision)
    assert number("replays").value >= 3


def test_a_long_concat_is_refused_and_the_step_runs_without_capture():
    with planted("Concat"), pytest.warns(onward.OnwardWarning, match="Concat supports at most 32 inputs"):
        run(Device("cuda"), lambda x: [op.Concat(*[x] * 33, axis=0)], np.ones(2, np.float32))
    assert number("replays").value == 0


def test_after_a_capture_that_cuda_spoils_the_step_runs_without():
    number("spoils_capture").value = 1
    with pytest.warns(onward.OnwardWarning, match="cannot be captured"):
        train(WORKLOADS["mlp"])
    assert number("replays").value == 0


def test_auto_leaves_a_gpu_for_which_the_wheel_has_no_code(capfd):
    number("lacks_code").value = 1
    with pytest.warns(onward.OnwardWarning, match=r"capability 9\.0: .*no kernel image"):
        assert find_device("auto") == Device()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("leaks", [False, True])
def test_pinned_memory_does_not_grow(leaks, monkeypatch):
    monkeypatch.setattr("onward.backends.cuda.program._MAX_REPLAYED", 0)
    if leaks:
        monkeypatch.setattr("onward.backends.cuda.runs._SYNCHRONISE_EVERY", 10**9)
    x = np.ones((2, 2), np.float32)
    with planted("Concat"):
        graph = graph_of(lambda x: [op.Concat(*[x] * 40, axis=0)], type_of(x))
        program = Cuda(device=Device("cuda")).program([Segment(graph)], {}, 1)
    for _ in range(10_000):
        program.run({"x0": x})
    assert (number("pinned_bytes").value > 2**21) == leaks


@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.Clip(x, 3, 200),
        lambda x: x.transpose((2, 1, 0)),
        lambda x: x.take(np.arange(257), axis=1),
        lambda x: op.Pad(x, [1, 0, 0, -1, 0, 0]),
    ],
)
def test_these_kernels_start_a_thread_too_few(function, monkeypatch):
    monkeypatch.setattr(workarounds, "_with_spare_rows", lambda node, inputs: None)
    (y,) = run(Device("cuda"), lambda x: [function(x)], np.zeros((97, 257, 673), np.float32))
    assert number("last_threads").value == y.size - 1
