import numpy as np
import pytest

import onward
from onward import nn, optim
from onward.backends import find_device
from onward.backends.cuda import probe
from onward.runtime import Device
from tests.backends.cuda.stand_in import Session, stand_in_gpu
from tests.backends.cuda.stand_in.runtime import Error

generator = np.random.default_rng(0)
X, Y = generator.normal(size=(24, 64)).astype(np.float32), generator.integers(0, 3, 24)


def make(device, target="portable", **settings):
    onward.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 3))
    return onward.Trainer(
        model, "cross_entropy", optim.SGD(0.05, 0.9), device=device, target=target, **settings
    )


def mixed_use(trainer, out):
    """Steps of many shapes, with the host reading, writing and running the weights in between."""
    losses = [trainer.step(X[:rows], Y[:rows]) for rows in (4, 4, 4, 5, 6, 7, 8, 9, 4)]
    trainer.optimizer.lr = 0.01
    logits = trainer.model(X)
    trainer.model.load_state_dict({"3.bias": np.ones(3, np.float32)}, strict=False)
    history = trainer.fit((X, Y), 2, 8, val=(X, Y), out=out, verbose=False)
    metrics = [epoch[key] for epoch in history for key in ("train_loss", "val_loss", "val_accuracy")]
    return [np.array(losses), logits, metrics, *trainer.model.state_dict().values()]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_state_on_the_device_trains_as_on_the_host(tmp_path, accumulate):
    with stand_in_gpu() as gpu:
        found = mixed_use(make("cuda", accumulate=accumulate), tmp_path / "gpu")
    assert sum(session.replays for session in gpu.sessions) == 4
    for actual, expected in zip(
        found, mixed_use(make("cpu", accumulate=accumulate), tmp_path / "cpu"), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_step_moves_only_the_batch_and_waits_only_when_the_loss_is_read():
    with stand_in_gpu() as gpu:
        trainer = make("auto")
        float(trainer.step(X, Y))
        gpu.runtime.copied_bytes = gpu.runtime.waits = 0
        loss = trainer.step(X, Y)
        assert gpu.runtime.waits == 0
        assert gpu.runtime.copied_bytes == 2 * (X.nbytes + Y.nbytes) + 8
        assert f"{loss:.3f}" == f"{float(loss):.3f}" and gpu.runtime.waits == 1
        total = loss
        total += loss
        assert total == 2 * float(loss) and loss < 100 and round(loss, 2) == round(float(loss), 2)


def test_a_node_on_the_cpu_is_reported_and_rules_out_replay(monkeypatch):
    monkeypatch.setattr(Session, "on_cpu", ("LogSoftmax",))
    with stand_in_gpu() as gpu, pytest.warns(onward.OnwardWarning, match=r"run on the CPU.*LogSoftmax \(1\)"):
        trainer = make("cuda")
        losses = [float(trainer.step(X, Y)) for _ in range(2)]
    assert not any(session.replays for session in gpu.sessions)
    host = make("cpu")
    np.testing.assert_allclose(losses, [host.step(X, Y) for _ in range(2)], rtol=1e-5)


def test_a_full_gpu_is_an_error_with_a_way_out():
    with (
        stand_in_gpu() as gpu,
        pytest.raises(onward.OnwardError, match=r"out of memory. Use a smaller batch"),
    ):
        gpu.runtime.cudaMalloc = lambda size: (Error.cudaErrorMemoryAllocation, 0)
        make("cuda").step(X, Y)


def test_the_local_rank_picks_the_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with stand_in_gpu(count=4):
        assert find_device("auto", 3, 4) == find_device("CUDA:2", 1, 2) == Device("cuda", 3)
        with pytest.raises(
            onward.OnwardError, match=r"needs cuda:3 to cuda:4, but the last GPU .* is cuda:3"
        ):
            find_device("cuda:3", 0, 2)
        with pytest.warns(onward.OnwardWarning, match="on the CPU, though there is a GPU"):
            assert find_device("auto", 0, 5) == Device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with stand_in_gpu(count=1):
        assert find_device("cuda", 3, 4) == Device("cuda", 0)


@pytest.mark.parametrize(
    ("gpus", "installed", "message"),
    [
        (None, {"onnxruntime-gpu"}, r"No NVIDIA driver is installed. .* `pip install 'onward\[cuda\]'`"),
        (0, {"onnxruntime-gpu", "cuda-bindings"}, "finds no GPU"),
        (1, {"onnxruntime-gpu", "onnxruntime", "cuda-bindings"}, "both installed.*pip uninstall"),
    ],
)
def test_asking_for_cuda_says_what_is_missing_and_the_cpu_still_works(monkeypatch, gpus, installed, message):
    monkeypatch.setattr(probe, "count_gpus", lambda: gpus)
    monkeypatch.setattr(probe, "_is_installed", installed.__contains__)
    with pytest.raises(onward.OnwardError, match=message):
        make("cuda")
    assert np.isfinite(make("cpu").step(X, Y))


def test_a_second_onnxruntime_wheel_is_found(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.32.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "both installed" in probe.what_is_missing()[0]


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:x", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(onward.OnwardError, match="There is no device"):
        find_device(name)
