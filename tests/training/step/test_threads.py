import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onward
from onward import nn, optim
from tests.training.small import assert_same_weights, make_trainer, rows


def in_threads(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, Branching])
def test_callers_of_one_model_get_their_own_answers(kind):
    model, batches = kind(6, 300), [rows(40 + seed % 2, seed)[0] for seed in range(400)]
    for answer, batch in zip(in_threads(model, batches), batches, strict=True):
        np.testing.assert_array_equal(answer, model(batch))


def test_callers_of_evaluate_get_their_own_scores():
    trainer, sets = make_trainer(), [rows(seed=seed) for seed in range(300)]
    assert in_threads(trainer.evaluate, sets) == list(map(trainer.evaluate, sets))


@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"graph": False}])
def test_steps_from_several_threads_happen_one_after_the_other(options):
    shared, serial = (make_trainer(optimizer=optim.SGD(0.01), dropout=0.1, **options) for _ in range(2))
    batches = [rows()] * (60 if "graph" in options else 300)
    losses = in_threads(lambda batch: shared.step(*batch), batches)
    assert sorted(losses) == sorted(serial.step(*batch) for batch in batches)
    assert_same_weights(shared, serial)


def test_trainers_compile_and_train_side_by_side():
    def train(trainer):
        return [trainer.step(*rows(5 + step % 2, step)) for step in range(20)]

    together, apart = ([make_trainer(dropout=tenths / 10) for tenths in range(4)] for _ in range(2))
    assert in_threads(train, together) == list(map(train, apart))


class Twins(nn.Module):
    """Every update changes its two weights alike, so it answers 0 unless it sees half of one."""

    def __init__(self):
        self.a, self.b = nn.Parameter(np.zeros(50_000)), nn.Parameter(np.zeros(50_000))

    def forward(self, x):
        return x * (self.a + self.b if self.training else self.a - self.b)


@pytest.mark.filterwarnings("error::onward.OnwardWarning")  # traces at different steps fix the batch size
def test_a_model_that_trains_is_seen_between_its_steps(tmp_path):
    model, x, done = Twins(), np.ones((1, 50_000), np.float32), threading.Event()
    trainer = onward.Trainer(model, lambda output, _: output, optim.SGD(1.0))

    def train():
        while not done.is_set():
            trainer.step(x, x)

    trainer.step(x, x)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(200):
                assert not model(x).any()
                np.testing.assert_array_equal(*model.state_dict().values())
            for _ in range(3):
                onward.export(model, tmp_path / "twins.onnx", example=x)
                assert not onward.load(tmp_path / "twins.onnx")(x).any()
        finally:
            done.set()
        training.result()
    assert trainer._stepper.updates > 1
