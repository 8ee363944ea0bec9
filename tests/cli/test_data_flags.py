"""The flags that decode, split and augment data, and a run that began with the old guesses."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cli.results import table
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
        assert "Resuming" in result.out and "as the Onward that began this run did" in result.out
        assert "left out" not in result.err


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--drop a --out m.onnx", "--drop has no effect without --data."),
        ("--no-standardize --out m.onnx", "--no-standardize has no effect without --data."),
        (
            "--mean 0.5 --out m.safetensors",
            "--mean has no effect: a file of weights alone does not store it.",
        ),
        ("--mean 0.5 --out m.onnx", None),
    ],
)
def test_export_names_the_flags_that_it_does_not_read(onward, digits_run, flags, warning):
    assert onward("export", digits_run, flags).err == (f"warning: {warning}\n" if warning else "")


def test_encoding_reaches_every_file_that_a_command_reads(onward, refusal):
    Path("a.csv").write_text("a,y\n1,да\n2,нет\n", "cp1251")
    flags = "a.csv --encoding cp1251"
    results = [onward("train mlp", flags, "--val a.csv --epochs 1 --target portable --out run")]
    results += [
        onward(command, flags) for command in ("eval run", "compile run", "export run --data", "predict run")
    ]
    assert not any("Windows-1252" in result.err for result in results)
    assert {row["label"] for row in table(results[-1].out)} <= {"да", "нет"}
    assert "cannot be read as 'klingon'" in refusal("eval run a.csv --encoding klingon")
