"""The flags of `train` that split and augment data, and a run that began with the old guesses."""

import shutil
from pathlib import Path

import numpy as np

from tests.data.formats import npz, write

RELEASE = Path(__file__).parents[1] / "release/c6ece6c"


def test_only_a_flag_that_is_given_gets_a_warning(onward):
    write(Path(), {"a.npz": npz(x=np.eye(4), y=np.arange(4) % 2)})
    train = "train mlp a.npz --epochs 1 --target portable"
    assert "no effect" not in onward(train).err + onward(train, "--no-augment").err
    assert "--augment has no effect with a.npz" in onward(train, "--augment").err
    assert "--val-split has no effect with --val" in onward(train, "--val a.npz --val-split 0.5").err


def test_a_run_keeps_the_old_guesses_each_time_that_it_is_resumed(onward):
    shutil.copytree(RELEASE / "trained/regression", "run")
    flags = "--label height --optimizer rmsprop --schedule step --step-size 1 --out run --resume"
    for epochs in (5, 6):
        result = onward("train mlp", RELEASE / "plants.csv", flags, f"--epochs {epochs}")
        assert "Resuming" in result.out and "as the Onward that began it did" in result.err
