"""Two ranks log what one process does."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.results import metrics
from tests.cli.tasks.material import write_backbone, write_scenes
from tests.frontend.imported.files_and_runs import model_from, normal

pytest.importorskip("mpi4py")
TERMS = """
from onward.nn import functional

def loss(logits, labels):
    return {"kind": functional.cross_entropy(logits, labels), "size": 0.01 * logits**2}
"""


def assert_ranks_agree(onward, command):
    onward(command, "--epochs 2 --bs 6 --out one")
    flags = "--epochs 2 --bs 3 --workers 2 --out two"
    subprocess.run([sys.executable, "-m", "onward", *command.split(), *flags.split()], check=True)
    for one, two in zip(metrics("one"), metrics("two"), strict=True):
        assert two | {"seconds": 0} == pytest.approx(one | {"seconds": 0}, rel=1e-4)
    return one


def test_metrics_terms_and_the_average(onward):
    Path("own.py").write_text(TERMS)
    flags = "--loss own.py:loss --ema 0.5 --metric f1 --metric auc --metric top5 --metric perplexity"
    logged = assert_ranks_agree(onward, f"train mlp digits --limit 55 {flags}")
    assert logged.keys() > {"train_loss_kind", "val_loss_size", "val_auc"}


def test_augmented_masks(onward):
    write_scenes(count=14)
    write_backbone()
    logged = assert_ranks_agree(
        onward, "train backbone.onnx scenes --val-split 0.2 --lr 0.01 --sync-batchnorm"
    )
    assert "val_miou" in logged


def test_a_model_that_must_run_op_by_op(onward):
    text = """g (float[N, 4] x) => (float[N, 3] y) {
        h = MatMul(x, w)  flat = Reshape(x, all)  is_set = Greater(flat, zero)  where = NonZero(is_set)
        count = Size(where)  one = Min(count, unit)  factor = Cast<to = 1>(one)  y = Mul(h, factor)
    }"""
    stored = {"w": normal(4, 3), "all": [-1], "zero": np.float32(0), "unit": np.array(1)}
    onnx.save(model_from(text, stored), "m.onnx")
    np.savez("rows.npz", x=np.abs(normal(13, 4)), y=np.arange(13) % 3)
    assert_ranks_agree(onward, "train m.onnx rows.npz --val rows.npz --lr 0.1")
    assert "runs op by op" in onward("train m.onnx rows.npz --epochs 1 --lr 0.1").err
