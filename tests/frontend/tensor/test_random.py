"""Random tensors: their distributions, and what they depend on."""

import math

import numpy as np
import onnxruntime
import pytest

import onward
from onward import nn, optim
from tests.frontend.twin import Applied
from tests.training.small import assert_same_weights, make_trainer, rows


class Noisy(nn.Module):
    """Records what each step draws."""

    def __init__(self, rows, width=50):
        self.weight, self.drawn = nn.Parameter(np.ones(1)), nn.Buffer(np.zeros((rows, width)))

    def forward(self, x):
        self.drawn.assign(noise := onward.randn(self.drawn.shape))
        return x * self.weight + noise


def draws(steps, rows=4, **options):
    trainer = onward.Trainer(Noisy(rows), lambda out, _: out.square(), optim.SGD(), **options)
    found = []
    for _ in range(steps):
        trainer.step(np.ones((rows, 1)))
        found.append(trainer.model.drawn.numpy())
    return np.array(found)


def kolmogorov_smirnov(samples, cdf):
    """Below 1.95 in all but one of a thousand cases, if the samples have that distribution."""
    ordered = np.sort(samples.ravel()).astype(np.float64)
    return np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max() * ordered.size**0.5


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def test_steps_draw_independent_normal_numbers():
    noise = draws(40, rows=40)
    assert kolmogorov_smirnov(noise, normal_cdf) < 1.95
    for axis in range(3):  # updates, rows and elements
        assert abs((noise * np.roll(noise, 1, axis)).mean()) < 4 / noise.size**0.5


def test_they_follow_the_seed_and_not_the_mode_or_the_split():
    noise = draws(2)
    np.testing.assert_array_equal(draws(2), noise)
    assert not np.isclose(draws(2, seed=1), noise).any()
    np.testing.assert_allclose(draws(2, graph=False), noise, atol=1e-6)
    np.testing.assert_allclose(draws(4, rows=2, accumulate=2).reshape(noise.shape), noise, atol=1e-6)


def test_native_kernels_draw_the_same():
    np.testing.assert_allclose(draws(2, target="native"), draws(2), atol=1e-5)


def test_a_resumed_run_continues_the_sequence(tmp_path):
    def loss(logits, labels):
        return nn.functional.cross_entropy(logits + onward.randn_like(logits), labels)

    plain, stopped, resumed = (make_trainer(loss=loss) for _ in range(3))
    plain.fit(rows(), 3, 25, verbose=False)
    stopped.fit(rows(), 1, 25, out=tmp_path, verbose=False)
    resumed.fit(rows(), 3, 25, out=tmp_path, resume=True, verbose=False)
    assert_same_weights(plain, resumed)


def test_each_kind_has_its_distribution():
    def kinds(p):
        whole = onward.randint(-2, 3, p.shape), onward.randperm(50)
        return onward.rand_like(p), onward.rand(p.shape, dtype="float16"), onward.bernoulli(p), *whole

    onward.manual_seed(0)
    uniform, half, coins, dice, order = Applied(kinds)(np.full((200, 100), 0.3))
    assert kolmogorov_smirnov(uniform, lambda x: x) < 1.95
    assert (half.dtype, half.min(), half.max()) == (np.float16, 0, 1 - 2**-11)
    assert abs(np.corrcoef(uniform.ravel(), half.ravel())[0, 1]) < 0.03
    assert coins.mean() == pytest.approx(0.3, abs=0.013)
    np.testing.assert_allclose(np.bincount(dice.ravel() + 2) / dice.size, [0.2] * 5, atol=0.012)
    assert sorted(order) == list(range(50)) != list(order)


def test_inference_draws_anew_and_follows_manual_seed():
    model, x, runs = Applied(lambda x: x + onward.randn_like(x)), np.zeros((3, 5)), []
    for seed in (1, 1, 2):
        onward.manual_seed(seed)
        runs.append(np.array([model(x), model(x), [onward.randn(3, 5).numpy()]]))
    np.testing.assert_array_equal(runs[0], runs[1])
    assert len(np.unique(runs[1:])) == 2 * 3 * x.size


def test_an_export_draws_at_any_batch_size(tmp_path):
    model, path = Applied(lambda x: x + onward.randn_like(x)), tmp_path / "noisy.onnx"
    onward.export(model, path, example=np.zeros((3, 100)))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {session.get_inputs()[0].name: np.zeros((200, 100), np.float32)}
    first, second = (session.run(None, feeds)[0] for _ in range(2))
    assert abs(first.std() - 1) < 0.05
    assert len(np.unique([first, second])) > 1.9 * first.size


def test_mistakes_are_named():
    with pytest.raises(onward.OnwardError, match="use `randint`"):
        onward.rand(3, dtype="int64")
    with pytest.raises(onward.OnwardError, match="randint takes a size"):
        onward.randint(3, 3, (2,))
