import json
import os
import random

import pytest

from tests.launching import launch
from tests.training.small import without_times

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")


def run(folder, *flags, ranks=None):
    return launch(ranks, "-m", "tests.training.checkpoint.killed_run", folder, *flags)


def result(folder):
    history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [metrics["epoch"] for metrics in history] == [1, 2, 3]
    files = [*max(folder.glob("checkpoint/0*")).glob("*.safetensors"), folder / "model.onnx"]
    return {path.name: path.read_bytes() for path in files}, without_times(history)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run(folder) == (0, "")
    return result(folder)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_the_same(unbroken, tmp_path, seed):
    code, deaths = run(tmp_path, "--seed", seed)
    assert code == 0, deaths
    assert set(deaths.split()) <= {"saving", "elsewhere"}
    assert "saving" in deaths
    assert result(tmp_path) == unbroken


@pytest.mark.long
def test_so_does_a_run_on_two_ranks_with_residuals(tmp_path):
    assert run(tmp_path / "unbroken", ranks=2) == (0, "")
    chance = random.Random(0)
    for _ in range(3):
        assert run(tmp_path / "killed", "--die-at", chance.randint(30, 60), ranks=2)[0] != 0
    assert list(tmp_path.glob("killed/checkpoint/0*/rank1.safetensors"))
    assert run(tmp_path / "killed", ranks=2) == (0, "")
    assert result(tmp_path / "killed") == result(tmp_path / "unbroken")
