"""`python -m benchmarks.gpu --check`: its checks on the stand-in, and how it outlasts those that go wrong."""

import json
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.gpu import __main__ as gpu, checks as gpu_checks, estimate
from benchmarks.gpu.runner import FAILED, PASSED, RESULT, SKIPPED, Check, run_checks
from benchmarks.gpu.torch_bert import TorchBert
from benchmarks.workloads import Workload
from onward import models, nn, optim
from tests.backends.cuda.stand_in import Session, stand_in_gpu
from tests.backends.cuda.stand_in.runtime import Nccl


@pytest.fixture
def outcome(capsys):
    def of(*call, device="cuda"):
        gpu_checks.main(device, *call)
        return json.loads(capsys.readouterr().out.splitlines()[-1].removeprefix(RESULT))

    with stand_in_gpu():
        yield of


@pytest.mark.parametrize(
    "call",
    [
        "host",
        "nccl",
        "failed_capture",
        "resume fp16",
        "digits mlp bf16",
        "parity mlp fp32",
        "parity mlp fp16",
    ],
)
def test_a_check_passes_on_the_stand_in(outcome, call):
    status, found = outcome(*call.split())
    assert status == PASSED, found


def test_parity_fails_if_the_capture_leaves_a_trace(outcome, monkeypatch):
    monkeypatch.setattr("onward.backends.cuda.runs.Replay._run_and_restore", lambda self, run: None)
    layers = (nn.Flatten, lambda: nn.Linear(784, 10), lambda: nn.BatchNorm1d(10))
    monkeypatch.setattr(Workload, "onward_model", lambda self: nn.Sequential(*(make() for make in layers)))
    status, found = outcome("parity", "mlp", "fp32")
    assert status == FAILED and found.startswith("errors: ")


def test_a_node_on_the_cpu_fails_a_check(outcome, monkeypatch):
    monkeypatch.setattr(Session, "on_cpu", ("LogSoftmax",))
    status, found = outcome("parity", "mlp", "fp32")
    assert status == FAILED and "run on the CPU" in found


def test_an_nccl_that_moves_nothing_fails(outcome, monkeypatch):
    monkeypatch.setattr(Nccl, "all_reduce", lambda *arguments: None)
    assert outcome("nccl") == [FAILED, "the sum in float32 is wrong"]


@pytest.mark.parametrize(
    ("module", "call", "reason"),
    [
        ("nccl.bindings", "nccl", "needs nccl4py"),
        ("pytest", "tests learns", "needs pytest"),
        ("torch", "step_time mlp fp32", " ms, but nothing to compare with"),
    ],
)
def test_what_the_host_lacks_is_skipped_with_the_reason(outcome, module, call, reason):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        status, found = outcome(*call.split())
    assert status == SKIPPED and reason in found


def test_step_times_stand_beside_pytorchs(outcome):
    status, found = outcome("step_time", "mlp", "fp32", device="cpu")
    assert status == PASSED and "Onward" in found and "PyTorch" in found


def test_every_model_is_checked_on_both_targets_in_every_precision_without_tf32():
    together, alone = gpu.planned_checks("cuda", ["*"])
    aliases = {"resnet18", "xceptionnet"}
    for target in ("native", "portable"):
        wanted = {
            f"parity {target} {name} {each}"
            for name in set(models.MODELS) - aliases
            for each in gpu.PRECISIONS
        }
        settings = {"NVIDIA_TF32_OVERRIDE": "0", "ONWARD_TARGET": target}
        assert wanted <= {check.name for check in together if settings.items() <= check.environment.items()}
    assert all(callable(getattr(gpu_checks, check.name.split()[0])) for check in together + alone)


def test_the_small_steps_run_under_the_sanitizer_if_there_is_one(outcome, monkeypatch, tmp_path):
    def command():
        return gpu.planned_checks("cuda", ["sanitizer * mlp"])[0][0].command

    monkeypatch.setenv("ONWARD_TARGET", "native")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert command()[0] == sys.executable and outcome("sanitizer", "mlp")[0] == SKIPPED
    (tmp_path / "compute-sanitizer").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert command()[:3] == ["compute-sanitizer", "--error-exitcode", "9"]
    rows = np.ones((3, 4), np.float32), np.arange(3)
    monkeypatch.setattr(gpu_checks, "model_and_batch", lambda name: (nn.Linear(4, 3), *rows))
    status, found = outcome("sanitizer", "mlp")
    assert status == PASSED and int(found.split()[0]) > 0, found


SMALL_BERT = {"width": 8, "layers": 2, "heads": 2}


def test_pytorchs_bert_is_onwards():
    ours, theirs = estimate.Bert(**SMALL_BERT), TorchBert(**SMALL_BERT).eval()
    theirs.load_state_dict({name: torch.from_numpy(array) for name, array in ours.state_dict().items()})
    ids = np.array([[5, 9, 2, 0], [7, 3, 0, 0]])
    inputs = ids, ids % 2, np.sign(ids)
    np.testing.assert_allclose(ours(*inputs), theirs(*map(torch.from_numpy, inputs)).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*brings no speed on the CPU")
def test_a_large_step_is_timed_beside_eager_and_compiled_pytorch(outcome, monkeypatch):
    ones, compiled = np.ones((2, 4), np.int64), []
    step = estimate.Bert(**SMALL_BERT), optim.AdamW(), (ones, ones, ones), ones[:, 0]
    monkeypatch.setitem(estimate.STEPS, "bert", lambda: step)
    monkeypatch.setattr("benchmarks.gpu.torch_bert.TorchBert", partial(TorchBert, **SMALL_BERT))
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or model)
    status, found = outcome("large_step_time", "bert", device="cpu")
    assert status == PASSED and found.count(" ms") == 3 and len(compiled) == 1


def script(name, code, seconds=60):
    return Check(name, [sys.executable, "-c", code], seconds, {})


def test_a_crash_a_hang_and_silence_each_cost_one_row(capsys):
    passes = f"print('{RESULT}' + '{json.dumps([PASSED, 'fine'])}')"
    checks = [
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("hangs", "import time; time.sleep(600)", seconds=0.2),
        script("is silent", "print('a clue')"),
        script("crashes late", f"{passes}; raise SystemExit(3)"),
        script("passes", passes),
    ]
    assert gpu.check(checks, [], budget=600) == 1
    printed = capsys.readouterr().out
    *_, crashed, hung, silent, late, passed, total = printed.splitlines()
    assert "ended with code -9" in crashed and "stopped after" in hung and "no result" in silent
    assert all(FAILED in row for row in (crashed, hung, silent, late)) and passed.endswith("fine")
    assert "a clue" in printed and total == "1 ok, 0 skipped, 4 failed"


def test_the_budget_stops_a_check_and_starts_no_more():
    checks = [script(name, "import time; time.sleep(600)", seconds=600) for name in "ab"]
    first, second = run_checks(checks, time.monotonic() + 0.3)
    assert first.status == FAILED and second[1:3] == (FAILED, "not run, since the time was up")


def test_the_command_ends_with_its_table(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "CHECK_COMMAND", [sys.executable, "-m", "tests.backends.cuda.check_on_stand_in"])
    assert gpu.main(["--check", "--only", "ho*"]) == 0
    *_, host, total = capsys.readouterr().out.splitlines()
    assert "cuda:0" in host and total == "1 ok, 0 skipped, 0 failed"
