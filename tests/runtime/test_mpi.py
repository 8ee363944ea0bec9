import json
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from onward import OnwardError
from onward.runtime import count_threads
from onward.runtime.cores import allowed_cores
from onward.runtime.distributed import world
from onward.runtime.distributed.launch import become_workers
from tests.launching import PATIENCE, finish, launch, start

LONG = pytest.mark.long


def start_failing(how):
    process = start(2, "-m", "tests.runtime.failing_ranks", how, ONWARD_TIMEOUT="100")
    return process, [int(process.stdout.readline().split()[1]) for _ in range(2)]


def assert_gone(pids):
    deadline = time.monotonic() + PATIENCE
    listing = ["ps", "-o", "stat=", "-p", ",".join(map(str, pids))]
    while subprocess.run(listing, capture_output=True, text=True).stdout.strip("Zsl+\n "):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raises", "ZeroDivisionError"),
        ("exits", "Rank 1 has ended, while rank 0 is waiting for it"),
        ("is killed", "Killed"),
        ("stalls", "has waited 1 s for another rank"),
    ],
)
def test_when_one_rank_fails_all_end_with_the_cause(how, cause):
    process, pids = start_failing(how)
    output = process.stdout.read()
    assert process.wait() != 0
    assert cause in output
    assert ("has waited" in output) == (how == "stalls")
    assert_gone(pids)


@pytest.mark.parametrize(
    ("script", "timeout", "cause"),
    [
        ("import onward; 1 / (os.environ['PMI_RANK'] == '0'); time.sleep(3600)", "600", "ZeroDivisionError"),
        pytest.param(
            "os.environ['PMI_RANK'] == '0' and __import__('onward')",
            "1",
            "wait_for_all_ranks_to_start",
            marks=LONG,
        ),
    ],
)
def test_a_rank_that_fails_before_it_trains_ends_the_others(script, timeout, cause):
    code, output = launch(2, "-c", f"import os, time; {script}", ONWARD_TIMEOUT=timeout)
    assert code != 0 and cause in output


@LONG
def test_ctrl_c_leaves_no_process_behind():
    process, pids = start_failing("goes on")
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] != 0
    assert_gone(pids)


def train(ranks, *flags):
    return start(
        ranks,
        "-m",
        "onward",
        "train",
        "mlp",
        "digits",
        "--limit",
        101,
        "--target",
        "portable",
        "--device",
        "cpu",
        *flags,
    )


def weights(out):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(out / "model.onnx").graph.initializer}


def test_either_launcher_ends_on_one_processs_weights_and_rank_0_alone_reports(tmp_path):
    runs = {
        "one": (None, "--bs", 12),
        "mpiexec": (2, "--bs", 6),
        "workers": (None, "--workers", 3, "--bs", 4),
    }
    for name, (ranks, *flags) in runs.items():
        code, output = finish(train(ranks, *flags, "--epochs", 2, "--out", tmp_path / name))
        assert code == 0, output
        assert output.count("epoch 2/2") == output.count("Wrote") == 1
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["epoch"] for line in lines] == [1, 2]
        for key, expected in weights(tmp_path / "one").items():
            np.testing.assert_allclose(weights(tmp_path / name)[key], expected, rtol=1e-5, atol=1e-5)


def test_ctrl_c_saves_a_run_of_workers_and_leaves_none(tmp_path):
    process = train(None, "--workers", 2, "--op", "SPARSETOPK", "--epochs", 10**6, "--out", tmp_path)
    assert any("epoch" in line and "loss" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    code, output = finish(process)
    assert code == 130
    assert output.count("Interrupted after step") == 1
    assert str(tmp_path) not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)


@LONG
def test_a_mistake_that_all_ranks_share_is_one_message():
    code, output = finish(train(2, "--op", "fp8"))
    assert code == 2
    assert output.startswith("error: There is no dist option 'fp8'") and output.count("\n") == 1


def test_one_process_never_imports_mpi():
    script = "import sys, onward; onward.Trainer(onward.nn.Linear(1, 1), 'mse', onward.optim.SGD())"
    assert launch(None, "-c", f"{script}; print('mpi4py' in sys.modules)") == (0, "False\n")


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_rank_without_mpi4py_refuses_to_train_alone(monkeypatch, variable):
    monkeypatch.setattr("os.environ", {variable: "4"})
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(OnwardError, match=r"one of 4 ranks.*pip install 'onward\[mpi\]'"):
        world.current_world.__wrapped__()


def test_workers_under_a_launcher_of_another_size_are_refused(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(OnwardError, match="asks for 2 ranks, but a launcher has started 4"):
        become_workers(2, [])


@LONG
def test_ranks_split_the_cores_unless_told_otherwise(monkeypatch):
    script = (
        "from onward.runtime import *; w = current_world(); print(end=str(w.cores) * (w.global_rank == 0))"
    )
    assert launch(2, "-c", script) == (0, str(max(len(allowed_cores()) // 2, 1)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (count_threads(None, 3), count_threads(5, 3)) == (3, 5)
