import contextlib
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import typer

from onward import models
from onward.cli.app import app
from onward.cli.jobs import inspecting
from onward.data import DATASETS
from tests.cli.results import metrics

MANUAL = Path(__file__).parents[2] / "docs/command-line.md"


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "onward", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(numpy|onnx)", done.stderr)
    assert all(name in done.stdout for name in {*DATASETS, *models.MODELS} - {"resnet18", "xceptionnet"})


def test_version(onward):
    assert onward("--version").out == f"onward {version('onward')}\n"


def test_the_manual_names_every_flag():
    commands = typer.main.get_command(app).commands.values()
    flags = {
        name for command in commands for flag in command.params for name in flag.opts if name[:2] == "--"
    }
    assert not flags - set(re.findall(r"--[\w-]+", MANUAL.read_text()))


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar_and_ctrl_c_saves_the_run(onward):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "onward", "train", "mlp", "digits", "--epochs", "9999", "--out", "run"]
    child = subprocess.Popen(
        command,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    shown = b""
    while b"val loss" not in shown:
        shown += os.read(ours, 1 << 16)
    child.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):
        while more := os.read(ours, 1 << 16):
            shown += more
    os.close(ours)
    assert child.wait() == 130
    text = shown.decode()
    assert "━" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l"), "the cursor is shown again"
    assert "Continue with --resume" in text
    assert "Traceback" not in text
    epochs = len(metrics("run")) + 1
    onward("train mlp digits --out run --resume --epochs", epochs)
    assert [line["epoch"] for line in metrics("run")] == list(range(1, epochs + 1))


def test_a_fault_of_our_own_is_not_passed_off_as_the_users(onward, monkeypatch):
    monkeypatch.setattr(inspecting, "report", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        onward("inspect model.onnx")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "whole number"),
        ("--bs many", "whole number"),
        ("--seed -1", "whole number"),
        ("--lr nan", "finite number"),
        ("--lr -1", "lr must be"),
        ("--std 0", "above 0"),
        ("--mean 0.5", "normalise their input themselves"),
        ("--optimizer adamm", "no optimizer"),
        ("--optimizer adam --betas 0.9", "two numbers"),
        ("--loss hinge", "no loss"),
        ("--loss mse", "Use cross_entropy"),
        ("--label-smoothing 2", "from 0 to 1"),
        ("--class-weights 1,2", "2 class weights"),
        ("--group bias", "--group takes"),
        ("--group nothing:lr=1", "No weight matches"),
        ("--schedule linear", "no schedule"),
        ("--schedule cosine --min-lr 1", "--min-lr must be"),
        ("--precision fp8", "fp8"),
        ("--device tpu", "tpu"),
        ("--device cpu --id 0", "contradicts"),
        ("--freeze nothing", "No weight or layer matches"),
        ("--freeze *", "no trainable weight"),
        ("--lora 4", ".onnx file"),
        ("--cut x", ".onnx file"),
        ("--classes 3", "outside the model's classes"),
        ("--val-split 1", "both parts"),
        ("--checkpoint-every -1", "in seconds"),
        ("--lr 1e30", "first op to give NaN or infinity is"),
    ],
)
def test_nonsensical_flags_are_the_users_mistake(refusal, flags, message):
    assert message in refusal("train mlp digits --limit 200", flags)
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train cnm digits", "Did you mean cnn?"),
        ("train cnn digit", "Did you mean digits?"),
        ("train lstm digits", "takes text"),
        ("train gone.onnx digits", "gone.onnx does not exist"),
        ("train pointer.onnx digits", "Git LFS"),
        ("train mlp nan.npz", "NaN or infinity in row 1"),
        ("eval mlp digits", "no trained weights"),
        ("eval {run} wide.npz", "a row of the data has the shape [65]"),
        ("eval {run} label.npz", "label 12"),
        ("predict {run} digits --out answers.xlsx", ".csv"),
        ("export {run} --out model.pt", ".safetensors"),
        ("export cnn", "--data"),
        ("grad {run} --shape x", "--shape takes"),
    ],
)
def test_bad_models_and_data_get_one_message(refusal, digits_run, command, message):
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez("nan.npz", x=[[0], [np.nan]], y=[0, 1])
    np.savez("wide.npz", x=np.zeros((2, 65)), y=[0, 1])
    np.savez("label.npz", x=np.zeros((2, 8, 8)), y=[0, 12])
    shown = refusal(*(digits_run if word == "{run}" else word for word in command.split()))
    assert message in shown
    assert shown.count("\n") == 1
    assert not Path("runs").exists()
