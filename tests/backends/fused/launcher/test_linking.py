"""Kernel nodes run through the real launcher, on the stand-in."""

import numpy as np
import pytest
import torch

import onward
from onward import nn, optim
from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.fused import FusedCuda
from onward.backends.cuda.launcher import host
from onward.backends.cuda.loops import formulas
from onward.cli.jobs.profile import time_steps
from onward.data.samples import Batch
from onward.errors import OutOfMemoryError
from onward.ir import Graph, TensorType, emit, op, placeholder, scope, type_of
from onward.ir.ops.kernel import KERNEL
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64
from onward.runtime import Device, Segment, Variable
from onward.runtime.profiling import profiling
from tests.backends.cuda.stand_in import Fail, Session, stand_in_gpu
from tests.backends.cuda.stand_in.libraries import MILLISECONDS, Libraries
from tests.backends.fused.launcher.kernels import channels_last, convolution, doubled_plus, kernel_node

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")
GPU = Device("cuda")
X = np.arange(300, dtype=np.float32)
ROWS, LABELS = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32), np.arange(6) % 3


@pytest.fixture
def gpu():
    with stand_in_gpu() as gpu:
        yield gpu


def program_of(function, **arrays):
    """The arrays are its state. `function` returns a dict."""
    inputs = {name: placeholder(type_of(array)) for name, array in arrays.items()}
    state = {name: Variable.holding(array) for name, array in arrays.items()}
    return FusedCuda.for_device(GPU).program([Segment(Graph(inputs, function(**inputs)))], state, 1)


def ran(function, **arrays):
    program = program_of(function, **arrays)
    program.run({})
    return program.result("y")()


def test_a_node_updates_state_in_place_after_its_other_readers(gpu):
    program = program_of(lambda x, b: {"before": -x, "next.x": doubled_plus(x, b)}, x=X, b=np.ones_like(X))
    for _ in range(2):
        program.run({})
    np.testing.assert_array_equal(
        [program.result(name)() for name in ("x", "before")], [4 * X + 3, -2 * X - 1]
    )
    session = gpu.sessions[-1]
    (node,) = [node for node in session.graph.nodes if node.op == KERNEL]
    assert (
        session.replays
        and node.operands[0].made_by("Reshape")
        and node.outputs == (session.graph.outputs["next.x"],)
    )


def test_programs_share_a_workspace_and_keep_theirs_when_it_grows(gpu):
    def doubling(size):
        return program_of(lambda x: {"y": doubled_plus(x, x)}, x=X[:size])

    programs = [doubling(size) for size in (20, 300, 100)]
    workspaces = [program._linker._workspace for program in programs]
    assert workspaces[0] is not workspaces[1] is workspaces[2]
    for program, size in zip(programs, (20, 300, 100), strict=True):
        program.run({})
        np.testing.assert_array_equal(program.result("y")(), 3 * X[:size])


def test_a_kernel_in_a_scan_gets_slices_that_are_not_aligned(gpu):
    row = placeholder(TensorType(FLOAT32, (3,)))
    attrs = {
        "body": Graph({"row": row}, {"out": doubled_plus(row, row)}),
        "num_scan_inputs": 1,
        "captured": 0,
    }
    x = X[:12].reshape(4, 3)
    np.testing.assert_array_equal(
        ran(lambda x: {"y": emit("Scan", [x], attrs, types=[x.type])[0]}, x=x), 3 * x
    )


def test_an_empty_grid_launches_nothing(gpu):
    assert ran(lambda x: {"y": doubled_plus(x, x)}, x=X[:0]).shape == (0,)
    assert "cuLaunchKernel" not in gpu.libraries.calls


def test_a_tensor_that_is_shorter_than_its_type_is_an_error(gpu):
    def function(x, end):
        return {"y": doubled_plus(emit("Slice", [x, [0], end], types=[x.type])[0], x)}

    with pytest.raises(onward.OnwardError, match="size changes with the data"):
        ran(function, x=X, end=np.array([7], INT64))


def test_a_kernel_may_have_more_elements_than_a_standard_op(gpu, monkeypatch):
    monkeypatch.setattr("onward.backends.cuda.workarounds._MAX_ELEMENTS", X.size - 1)
    np.testing.assert_array_equal(
        ran(lambda x: {"y": doubled_plus(x.reshape((3, 100)), x)}, x=X).ravel(), 3 * X
    )
    with pytest.raises(onward.OnwardError, match=r"fewer than 2\^31"):
        ran(lambda x: {"y": -x}, x=X)


@pytest.mark.parametrize(
    ("dtype", "images", "weights", "attrs"),
    [
        (FLOAT32, (2, 3, 9), (4, 3, 3), {"pads": (1, 1), "strides": (2,)}),
        (FLOAT16, (2, 4, 7, 8), (6, 2, 3, 2), {"pads": (2, 0, 2, 0), "strides": (1, 2), "dilations": (2, 1)}),
        (BFLOAT16, (1, 2, 4, 5, 6), (2, 1, 2, 3, 1), {"pads": (0, 1, 0) * 2, "strides": (1, 1, 2)}),
    ],
)
def test_cudnn_is_told_each_convolution_and_its_gradients(gpu, dtype, images, weights, attrs):
    """Small whole numbers, which every dtype adds up exactly."""
    torch.manual_seed(0)
    x, w = (torch.randint(-2, 3, shape).float().requires_grad_() for shape in (images, weights))
    rank, groups = len(images) - 2, images[1] // weights[1]
    how = attrs["strides"], attrs["pads"][:rank], attrs.get("dilations", 1), groups
    y = getattr(torch.nn.functional, f"conv{rank}d")(x, w, None, *how)
    y.backward(dy := torch.randint(-1, 2, y.shape).float())
    x, w, y, dx, dw, dy = (
        t.detach().movedim(1, -1).numpy().astype(dtype) for t in (x, w, y, x.grad, w.grad, dy)
    )
    for kind, a, b, expected in [
        ("forward", x, w, y),
        ("input gradient", w, dy, dx),
        ("weight gradient", x, dy, dw),
    ]:
        found = ran(
            lambda a, b, kind=kind: {"y": convolution(kind, a, b, images, weights, **attrs)}, a=a, b=b
        )
        np.testing.assert_array_equal(found, expected)


def small_convolution(dtype=FLOAT32, **attrs):
    shapes = (1, 2, 4, 4), (2, 2, 3, 3)
    a, b = (np.ones(channels_last(shape), dtype) for shape in shapes)
    return ran(lambda a, b: {"y": convolution("forward", a, b, *shapes, **attrs)}, a=a, b=b)


ROUNDING = [(("DOWN_CONVERT_INPUTS",), 1), (("REDUCED_PRECISION_REDUCTION",), 2)]
USUAL = [*ROUNDING, (("NONDETERMINISTIC",), 3), ((), 2**31), (("TENSOR_CORE",), 4), ((), 5)]


@pytest.mark.parametrize(
    ("engines", "dtype", "override", "chosen"),
    [
        (USUAL, FLOAT32, "1", 4),
        (USUAL, FLOAT32, "0", 5),
        (USUAL, FLOAT16, "0", 4),
        (USUAL[:4], FLOAT32, "1", 3),
    ],
)
def test_the_first_engine_with_the_right_numerics_is_chosen(
    gpu, monkeypatch, engines, dtype, override, chosen
):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    gpu.libraries.engines = engines
    assert (small_convolution(dtype) == 18).all()
    assert gpu.libraries.plans[-1]["engine"][1] == chosen


def test_a_convolution_that_cudnn_cannot_take_is_refused(gpu):
    with pytest.raises(BackendUnavailable, match="cuDNN is not used"):
        small_convolution(pads=(0, 0, 1, 1))
    gpu.libraries.engines = ROUNDING
    with pytest.raises(BackendUnavailable, match=r"forward .* float32\[1, 2, 4, 4\].*no engine"):
        small_convolution()


@pytest.mark.parametrize(
    "function",
    [
        *("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel", "cudnnCreate"),
        *("cudnnBackendSetAttribute", "cudnnBackendFinalize", "cudnnSetStream", "cudnnBackendExecute"),
    ],
)
def test_a_call_that_fails_makes_the_backend_unavailable(gpu, function):
    gpu.libraries.failing.add(function)
    with pytest.raises(BackendUnavailable, match=rf"\A.*: {function} failed with A_PLANTED_ERROR\Z"):
        ran(lambda x: {"y": doubled_plus(x, x)}, x=X)
        small_convolution()


def test_a_full_arena_is_an_out_of_memory_error(gpu, monkeypatch):
    def fail(*_):
        raise Fail("Failed to allocate memory for requested buffer of size 1073741824")

    monkeypatch.setattr(Session, "_execute", fail)
    with pytest.raises(OutOfMemoryError):
        ran(lambda x: {"y": -x}, x=X)


def test_a_receipt_depends_on_the_kernels_and_on_where_they_run(gpu, monkeypatch):
    def receipt(function=doubled_plus, x=X):
        return FusedCuda(device=GPU).receipt(program_of(lambda x: {"y": function(x, x)}, x=x))

    found = [receipt(), receipt(x=X[:5]), receipt(x=X.astype(FLOAT16))]
    assert receipt() == found[0] and receipt(op.Add) is None
    gpu.driver._capability = (8, 0)
    found.append(receipt())
    monkeypatch.setattr(host, "find_triton", lambda: "4.0")
    assert len({*found, receipt()}) == 5


def test_a_profile_has_the_gpus_times_and_no_capture(gpu):
    def function(x):
        with scope("first"):
            y = doubled_plus(x, x)
        with scope("second"):
            return {"y": -kernel_node("tl.store(y, tl.load(x))", y.reshape((3, 100)))}

    with profiling() as profiler:
        program = program_of(function, x=X)
        for _ in range(3):
            program.run({})
        found = [(timing.op, timing.layer, timing.duration / 1e3) for timing in profiler.stop()]
    launch = MILLISECONDS["launch"]
    expected = [("doubled plus", "first", 2 * launch), ("test", "second", launch), ("Neg", "second", 0)]
    assert sorted(found) == sorted(expected * 2) and not any(session.replays for session in gpu.sessions)


def trainer_on(device, target):
    onward.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    return onward.Trainer(model, "cross_entropy", optim.SGD(0.1, 0.9), device=device, target=target)


def assert_trains_as_the_cpu(target):
    found, expected = trainer_on("cuda", target), trainer_on("cpu", "portable")
    losses = [[trainer.step(ROWS, LABELS) for _ in range(3)] for trainer in (found, expected)]
    np.testing.assert_allclose(*np.array(losses), rtol=1e-5)
    for name, weight in expected.model.state_dict().items():
        np.testing.assert_allclose(found.model.state_dict()[name], weight, atol=1e-6)


def test_a_trainer_trains_on_kernels(gpu):
    assert_trains_as_the_cpu("native")
    assert any(s.replays and KERNEL in {node.op for node in s.graph.nodes} for s in gpu.sessions)


def test_the_self_check_finds_a_wrong_kernel_and_gives_back_its_memory(gpu, monkeypatch):
    monkeypatch.setitem(formulas._BY_DTYPE[FLOAT32], "Tanh", "libdevice.tanh({0}) * 1.2")
    monkeypatch.setattr("onward.backends.cuda.program._MAX_REPLAYED", 0)
    with pytest.warns(onward.OnwardWarning, match="portable target: its kernels differ") as warned:
        assert_trains_as_the_cpu("auto")
    assert len(warned) == 1
    # The step, the three programs of the check, and the step in standard ops.
    assert [session.shares_arena for session in gpu.sessions] == [True, False, False, False, True]


def test_the_self_check_does_not_warn_about_its_own_programs(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ONWARD_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(Session, "on_cpu", ("LogSoftmax",))  # which the kernels do without
    assert_trains_as_the_cpu("native")
    assert len(list(tmp_path.glob("*.passed"))) == 1


@pytest.mark.parametrize(
    ("lacks", "reason"),
    [
        ("age", "needs compute capability 8.0, but cuda:0 has 7.5"),
        ("compiler", "no C compiler"),
        ("function", "lacks a function: cudnnBackendExecute"),
        ("launches", "cuLaunchKernel failed"),
    ],
)
def test_without_kernels_training_goes_on_with_one_warning(gpu, monkeypatch, tmp_path, lacks, reason):
    monkeypatch.setenv("ONWARD_KERNEL_CACHE", str(tmp_path))  # which holds no receipt
    {
        "age": lambda: setattr(gpu.driver, "_capability", (7, 5)),
        "compiler": lambda: monkeypatch.setenv("CC", "no-such-compiler"),
        "function": lambda: delattr(gpu.libraries.functions, "cudnnBackendExecute"),
        "launches": lambda: gpu.libraries.failing.add("cuLaunchKernel"),
    }[lacks]()
    with pytest.warns(onward.OnwardWarning, match=f"slower portable target: .*{reason}") as warned:
        assert_trains_as_the_cpu("auto")
    assert len(warned) == 1


@pytest.mark.parametrize("target", ["native", "portable"])
def test_the_profile_of_a_step_names_its_layers(gpu, monkeypatch, target):
    monkeypatch.setattr(Libraries, "executes", False)
    monkeypatch.setattr(FusedCuda, "receipt", lambda *_: None)
    monkeypatch.setattr("onward.cli.jobs.profile._MAX_STEPS", 2)
    timings, steps = time_steps(trainer_on("cuda", target), Batch((ROWS,), LABELS))
    assert steps == 2 and {"0", "2"} <= {timing.layer for timing in timings}
    assert (sum(timing.duration for timing in timings) > 0) == (target == "native")
    assert max(timing.duration for timing in timings) < MILLISECONDS["pause"] * 1e3


def test_without_a_compiler_a_profile_says_that_it_times_launches(gpu, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("onward.cli.jobs.profile._MAX_STEPS", 2)
    with pytest.warns(onward.OnwardWarning, match="take to launch"):
        timings, _ = time_steps(trainer_on("cuda", "portable"), Batch((ROWS,), LABELS))
    assert "Gemm" in {timing.op for timing in timings}
