"""What `python -m benchmarks.gpu --check` checks. Each function runs in a process of its own.

It returns what it measured, and raises AssertionError if that is wrong or Skip if the host lacks something.
"""

import importlib
import itertools
import json
import shutil
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import onward
from benchmarks.gpu.runner import FAILED, PASSED, RESULT, SKIPPED
from benchmarks.gpu.timing import large_steps, median_seconds, onward_step, torch_step
from benchmarks.workloads import WORKLOADS
from onward import models, nn, optim
from onward.backends import find_device
from onward.backends.cuda.fused import FusedCuda
from onward.data import load_dataset
from onward.ir import Graph
from onward.ir.ops.kernel import KERNEL
from onward.ir.ort import onnxruntime
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from onward.runtime import Variable
from onward.training.step import loss_scale
from tests.backends.cuda.cases import model_and_batch
from tests.kinks import away_from_kinks

# Against the CPU in float32: the error of the loss, of the median weight's update, and of the worst one's.
# The last is wide because rounding flips a few ReLUs and maxima. A missing or doubled update is off by 1.
TOLERANCES = {"fp32": (1e-4, 0.01, 0.1), "fp16": (2e-3, 0.1, 0.6), "bf16": (1e-2, 0.2, 0.9)}
_DATA_OF = {"mlp": "mlp", "cnn": "cnn", "lstm": "lstm", "transformer": "lstm"}  # else CIFAR's
SANITIZER = "compute-sanitizer"


class Skip(Exception):
    pass


def host(device):
    return f"{find_device(device)}, ONNX Runtime {onnxruntime.__version__}, Python {sys.version.split()[0]}"


def parity(device, name, precision):
    """Two steps at the model's default size. Only the second moves the weights, so errors do not compound."""
    like = WORKLOADS[_DATA_OF.get(name, "resnet18")]
    workload = replace(like, model=name, batch=models.defaults(name).batch_size)
    cpu_losses, cpu_moves = _two_steps(workload)
    # fp16 skips an update whose scaled gradients overflow, as those of the deep models do at first.
    largest = max(abs(move).max() for move in cpu_moves.values())
    scale = min(loss_scale.INITIAL_SCALE, 2.0 ** np.floor(np.log2(4096 / largest)))
    with mock.patch.object(loss_scale, "INITIAL_SCALE", scale):
        losses, moves = _two_steps(workload, device, precision)
    sizes = np.array([np.linalg.norm(move) for move in cpu_moves.values()])
    distances = np.array([np.linalg.norm(moves[key] - move) for key, move in cpu_moves.items()])
    errors = distances / np.maximum(sizes, np.median(sizes) / 10)  # some gradients are zero but for rounding
    measured = abs(losses / cpu_losses - 1).max(), np.median(errors), errors.max()
    found = "errors: loss {:.1e}, median update {:.1e}, worst {:.1e}".format(*measured)
    assert np.less_equal(measured, TOLERANCES[precision]).all(), f"{found} ({[*cpu_moves][errors.argmax()]})"
    return found


def _two_steps(workload, device="cpu", precision="fp32"):
    onward.manual_seed(0)
    model = away_from_kinks(workload.onward_model())
    before = model.state_dict()
    optimizer = optim.SGD(0, clip_norm=1e6)
    trainer = _trainer(model, optimizer, device, precision)
    first, second, *_ = workload.batches()
    losses = [trainer.step(*first)]
    optimizer.lr = 1
    losses.append(trainer.step(*second))
    return np.array(losses), {key: after - before[key] for key, after in model.state_dict().items()}


def _trainer(model, optimizer, device, precision="fp32"):
    """On a GPU, the variable ONWARD_TARGET chooses the target."""
    target = "portable" if device == "cpu" else None
    return onward.Trainer(
        model, "cross_entropy", optimizer, device=device, precision=precision, target=target
    )


def _fit_digits(name, device, precision, epochs, **options):
    onward.manual_seed(0)
    data = load_dataset("digits")
    trainer = _trainer(models.build(name, data.info), optim.Adam(2e-3, clip_norm=5), device, precision)
    history = trainer.fit(data, epochs, verbose=False, **options)
    return history, trainer.model.state_dict()


def digits(device, name, precision):
    """Real training. The file that it leaves is scored on the CPU."""
    with tempfile.TemporaryDirectory() as out:
        history, _ = _fit_digits(name, device, precision, 8, out=out)
        model = onward.load(Path(out, "model.onnx"))
        of_file = _trainer(model, optim.SGD(), "cpu").evaluate(load_dataset("digits")).accuracy
    accuracy = history[-1]["val_accuracy"]
    found = f"{accuracy:.1%} of the held-out rows, and {of_file:.1%} from model.onnx on the CPU"
    assert accuracy > 0.9 and abs(of_file - accuracy) < 0.01, found
    return found


def resume(device, precision):
    _, whole = _fit_digits("mlp", device, precision, 3)
    with tempfile.TemporaryDirectory() as out:
        _fit_digits("mlp", device, precision, 1, out=out)
        _, resumed = _fit_digits("mlp", device, precision, 3, out=out, resume=True)
    return _same_weights(resumed, whole, "a run that did not stop")


def failed_capture(device):
    """Lets ONNX Runtime refuse a Concat in the middle of a capture."""
    _need_gpu(device)
    from onward.backends.cuda import workarounds

    def trained():
        onward.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
        trainer = _trainer(model, optim.SGD(0.1, 0.9, clip_norm=1), device)
        for _ in range(3):
            trainer.step(np.eye(8, dtype=np.float32), np.arange(8) % 3)
        return model.state_dict()

    with mock.patch.dict(workarounds._WORKAROUNDS), warnings.catch_warnings(record=True) as warned:
        del workarounds._WORKAROUNDS["Concat"]
        retried = trained()
    if not any("cannot be captured" in str(each.message) for each in warned):
        raise Skip("this ONNX Runtime captures a long Concat")
    return _same_weights(retried, trained(), "a captured run")


def _same_weights(weights, expected, other):
    error = np.max([abs(weights[name] - weight).max() for name, weight in expected.items()])
    found = f"weights within {error:.1e} of {other}"
    assert error < 1e-5, found
    return found


def sanitizer(device, name):
    """Small steps, which the command runs under compute-sanitizer."""
    _need_gpu(device)
    if not shutil.which(SANITIZER):
        raise Skip(f"needs {SANITIZER} on the PATH")
    from onward.backends.cuda.launcher.linking import Linker

    numbers = itertools.count()

    def link_exposed(linker, graph, link=Linker.link):
        """It sees only whole allocations. An output of a session has one, and is not part of an arena."""
        nodes = [node for node in graph.nodes if node.op == KERNEL]
        buffers = dict.fromkeys(x for node in nodes for x in (*node.operands, *node.outputs) if x.node)
        hidden = [x for x in buffers if x not in graph.outputs.values() and not x.made_by("Reshape")]
        return link(
            linker, Graph(graph.inputs, graph.outputs | {f"exposed {next(numbers)}": x for x in hidden})
        )

    # The self-check would have it watch ONNX Runtime's kernels too.
    with (
        mock.patch.object(Linker, "link", link_exposed),
        mock.patch.object(FusedCuda, "receipt", lambda *_: None),
    ):
        for precision in ("fp32", "bf16"):
            model, x, y = model_and_batch(name)
            loss = float(_trainer(model, optim.Adam(clip_norm=1), device, precision).step(x, y))
            assert np.isfinite(loss), f"the loss in {precision} is {loss}"
    return f"{next(numbers)} buffers in allocations of their own"


def nccl(device):
    """A communicator of one rank, which needs no MPI. Its sum is a copy."""
    _need_gpu(device)
    _need("nccl.bindings", "nccl4py")
    from onward.backends.cuda import nccl as exchange
    from onward.backends.cuda.gpu import Event, gpu_at

    gpu = gpu_at(find_device(device).index)
    group = exchange._communicator_of(gpu)
    for dtype in (FLOAT32, FLOAT16, BFLOAT16):
        numbers = (np.arange(1 << 20) % 251).astype(dtype)
        bucket, copy = Variable.holding(numbers), Variable.holding(np.zeros_like(numbers))
        source, target = gpu.mirror(bucket), gpu.mirror(copy)
        transfer = exchange.NcclTransfer(gpu, bucket)
        transfer.start()
        transfer.wait()
        # In place, one rank moves no data. This call does.
        how = exchange._TYPES[dtype], exchange.nccl.RedOp.Sum, group.handle, int(group.stream.handle)
        exchange.nccl.all_reduce(source.address, target.address, numbers.size, *how)
        gpu.stream.after(Event(group.stream))
        target.ahead = True
        assert np.array_equal(copy.read(), numbers), f"the sum in {dtype} is wrong"
    return "sums float32, float16 and bfloat16"


def tests(device, selection):
    """The tests marked `gpu` that `selection` names, as pytest's -k does."""
    _need_gpu(device)
    pytest, outcomes = _need("pytest", "pytest"), []
    _need("torch", "PyTorch")

    class Counter:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes.append(report)

    arguments = ["-q", "--tb=short", "-m", "gpu", "-k", selection, "tests/backends/cuda/test_on_gpu.py"]
    code = pytest.main(arguments, [Counter()])
    failed = [report.head_line for report in outcomes if report.failed]
    assert code == 0, f"pytest ended with code {code}: {', '.join(failed)}"
    if all(report.skipped for report in outcomes):
        raise Skip(outcomes[0].longrepr[2].removeprefix("Skipped: "))
    return f"{sum(report.passed for report in outcomes)} passed"


def step_time(device, name, precision):
    workload = WORKLOADS[name]
    steps, absent = [onward_step(workload, device, precision)], None
    try:
        steps.append(torch_step(workload, device, precision))
    except ImportError as error:
        absent = error
    ours, *theirs = median_seconds(steps, list(workload.batches()), rounds=3, count=15)
    if absent:
        raise Skip(f"Onward {ours * 1e3:.2f} ms, but nothing to compare with: {absent}")
    return f"Onward {ours * 1e3:.2f} ms, PyTorch {theirs[0] * 1e3:.2f} ms, ratio {theirs[0] / ours:.2f}"


def large_step_time(device, name):
    """One side after the other, so that a slow torch.compile costs only its own time."""
    times = []
    try:
        for step, batch in large_steps(name, device):
            times += [1e3 * median_seconds([step], [batch], rounds=3, count=15)[0]]
            print(f"{times[-1]:.2f} ms")  # in case the next side runs out of time
    except ImportError as error:
        if not times:
            raise
        raise Skip(f"Onward {times[0]:.2f} ms, but nothing to compare with: {error}") from None
    ours, eager, compiled = times
    return (
        f"Onward {ours:.2f} ms, PyTorch eager {eager:.2f} ms (ratio {eager / ours:.2f}), "
        f"torch.compile {compiled:.2f} ms (ratio {compiled / ours:.2f})"
    )


def _need_gpu(device):
    if device == "cpu":
        raise Skip("needs a GPU")


def _need(module, package):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Skip(f"needs {package}: {error}") from None


def main(device, check, *arguments):
    """A warning fails a check on a GPU, since it tells of a node on the CPU or of a failed capture."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", onward.OnwardWarning)
        try:
            status, found = PASSED, globals()[check](device, *arguments)
        except Skip as reason:
            status, found = SKIPPED, str(reason)
        except Exception as error:
            traceback.print_exc()
            status, found = FAILED, str(error) or repr(error)
    own = [str(each.message) for each in warned if issubclass(each.category, onward.OnwardWarning)]
    if own and device != "cpu":
        print(*own, sep="\n")
        status, found = FAILED, f"{found}; warned: {own[0]}"
    print(f"\n{RESULT}{json.dumps([status, found])}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
