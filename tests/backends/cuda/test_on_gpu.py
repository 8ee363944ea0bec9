"""What only a real GPU can show. `python -m benchmarks.gpu --check` runs these with TF32 turned off."""

import numpy as np
import pytest

import onward
from onward import nn, optim
from onward.backends.cuda import probe
from onward.ir import op
from onward.runtime import CPU, Device
from tests.backends.cuda.cases import assert_same_step, first_step, model_and_batch
from tests.backends.cuda.test_program import make, mixed_use
from tests.backends.cuda.test_workarounds import images_with, moves, pooled, run
from tests.launching import launch
from tests.training.ranks import scenarios

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::onward.OnwardWarning")]

MODELS = ["mlp", "cnn", "resnet", "xception", "lstm", "transformer"]
on_both_targets = pytest.mark.parametrize("target", ["native", "portable"])


@on_both_targets
@pytest.mark.parametrize("name", MODELS)
def test_a_step_agrees_with_the_cpus_and_leaves_no_node_there(name, target):
    assert_same_step(first_step(name, "cuda", target), first_step(name, "cpu"), 1e-3)


@on_both_targets
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns_one_batch(name, precision, target):
    model, x, y = model_and_batch(name)
    trainer = onward.Trainer(
        model, "cross_entropy", optim.Adam(1e-3), device="cuda", precision=precision, target=target
    )
    losses = [trainer.step(x, y) for _ in range(200)]
    assert float(losses[-1]) < float(losses[0]) / 2


@on_both_targets
@pytest.mark.parametrize("accumulate", [1, 2])
def test_replayed_and_staged_steps_train_as_the_cpus_do(tmp_path, accumulate, target):
    sides = [("cuda", target), ("cpu", "portable")]
    runs = (mixed_use(make(*side, accumulate=accumulate), tmp_path / side[0]) for side in sides)
    for actual, expected in zip(*runs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: [op.Concat(*(x * i for i in range(70)), axis=0)], np.arange(3, dtype="f4")),
        (pooled(), images_with(np.inf, "f4")),
        (pooled(), images_with(4096, "f2")),
        (pooled(dilations=(2, 2)), images_with(1e9, "f4")),
        (lambda x: [op.ScatterElements(x, [0, 0, 1], x, reduction="add")], np.array([-3, 2**60, 5])),
        (lambda x: [op.ScatterElements(x, [0, 0, 1], x, reduction="max")], np.array([-3, -(2**60), -5])),
        (lambda x: [x.take(np.arange(257) % 2, axis=1)], np.ones((97, 2, 673), "f4")),
    ],
)
def test_the_workarounds_give_the_cpus_results(function, x):
    for found, expected in zip(run(Device("cuda"), function, x), run(CPU, function, x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_head_with_one_output_accumulates_as_on_the_cpu():
    x = np.arange(20, dtype=np.float32).reshape(4, 5) / 20
    found, expected = (
        moves(d, lambda: nn.Linear(5, 1), x, x[:, :1], "mse", accumulate=2) for d in ("cuda", "cpu")
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_two_gpus_end_as_one_process_does(tmp_path):
    if (probe.count_gpus() or 0) < 2:
        pytest.skip("needs two GPUs")
    pytest.importorskip("mpi4py")
    code, output = launch(2, "-m", "tests.training.ranks", tmp_path, "cuda")
    assert code == 0, output
    for scenario in scenarios.ON_GPUS:
        onward.manual_seed(0)
        found = np.load(tmp_path / f"{scenario.__name__} on GPUs.1.npz")
        for name, expected in scenario().items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)
