import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import onward
from onward.cli import main
from onward.cli.app import show_warning
from tests.launching import PATIENCE, ROOT

ESCAPE = "\x1b]0;title\x07\x9b2J"
SPELLED = r"\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize("flags", [[], ["--workers", "2"]])
def test_a_run_goes_on_when_nobody_reads_its_output(tmp_path, flags):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "onward", "train", "mlp", "digits", "--epochs", "2", "--out", tmp_path]
    done = subprocess.run(command + flags, cwd=ROOT, stdout=writer, stderr=writer, timeout=PATIENCE)
    os.close(writer)
    assert done.returncode == 0
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    assert (tmp_path / "model.onnx").exists()


def file_with(tmp_path, nodes, initializers=""):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[N, 2] x) => (float[N, 2] y)'
    model = onnx.parser.parse_model(f"{header} <float[2] w = {{1, 2}}{initializers}> {{ {nodes} }}")
    onnx.save(model, tmp_path / "model.onnx")
    return model, str(tmp_path / "model.onnx")


def error_of(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 2
    return capsys.readouterr().err


def test_names_in_errors_and_warnings_cannot_steer_the_terminal(tmp_path, capsys):
    model, path = file_with(tmp_path, "y = Mul(x, w)")
    model.graph.node[0].input[1] = ESCAPE
    onnx.save(model, path)
    assert SPELLED in error_of(capsys, "inspect", path)
    with pytest.raises(onward.OnwardError) as raised:
        onward.load(path)
    assert SPELLED in str(raised.value)
    with pytest.warns(onward.OnwardWarning) as caught:
        warnings.warn(ESCAPE, onward.OnwardWarning, stacklevel=1)
    show_warning(UserWarning(ESCAPE))
    assert (str(caught[0].message), capsys.readouterr().err) == (SPELLED, f"warning: {SPELLED}\n")


def test_a_constant_that_does_not_fit_in_memory_is_one_message(tmp_path, capsys, monkeypatch):
    nodes = "c = ConstantOfShape<value = float[1] {1}>(size) m = ReduceMax(c) s = Mul(x, w) y = Add(s, m)"
    _, path = file_with(tmp_path, nodes, f", int64[1] size = {{{2**35}}}")
    # Where the system grants any amount, the real request would get the tests killed.
    full = np.full
    monkeypatch.setattr(np, "full", lambda shape, *a: full(2**50 if np.prod(shape) > 2**34 else shape, *a))
    message = error_of(capsys, "inspect", path)
    assert message.startswith("error: Out of memory") and message.count("\n") == 1
    trainer, x = onward.Trainer(onward.load(path), "mse", onward.optim.SGD()), np.ones((1, 2), np.float32)
    for call in (
        lambda: onward.inspect(path),
        lambda: onward.grad(path, "w", shapes={"x": x.shape}),
        lambda: trainer.export_step(tmp_path, x, x),
    ):
        with pytest.raises(onward.OnwardError, match=r"^Out of memory"):
            call()
