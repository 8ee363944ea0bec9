"""Small batches for the built-in models, and a short training on any device."""

import numpy as np

import onward
from onward import models, optim
from onward.data import DataInfo, Vocabulary
from tests.kinks import away_from_kinks

_IMAGES = DataInfo("image", (3, 16, 16), 3, mean=(0.5,) * 3, std=(0.3,) * 3)
_TEXT = DataInfo("text", (5,), 3, vocabulary=Vocabulary(tuple("abcdefgh"), 5))


def model_and_batch(name):
    onward.manual_seed(0)
    generator, text = np.random.default_rng(0), name in ("lstm", "transformer")
    x = generator.integers(1, 8, (8, 5)) if text else generator.random((8, 3, 16, 16), np.float32)
    model = away_from_kinks(models.build(name, _TEXT if text else _IMAGES))
    return model, x, generator.integers(0, 3, 8)


def first_step(name, device, target="portable"):
    """The loss, and how far each weight has moved."""
    model, x, y = model_and_batch(name)
    before = model.state_dict()
    optimizer = optim.SGD(1, 0.9)
    trainer = onward.Trainer(model, "cross_entropy", optimizer, device=device, target=target)
    loss = float(trainer.step(x, y))
    return loss, {key: after - before[key] for key, after in model.state_dict().items()}


def assert_same_step(found, expected, tolerance):
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance)
    for name, move in expected[1].items():
        error = np.linalg.norm(found[1][name] - move)
        assert error <= tolerance * np.linalg.norm(move) + 1e-5, name
