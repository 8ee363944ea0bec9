import warnings

import numpy as np
import pytest

import onward
from onward import nn, optim
from onward.training.checkpoint.snapshot import capture
from onward.training.step import loss_scale

pytestmark = pytest.mark.filterwarnings("ignore:.*brings no speed")
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 2, 4, 4)).astype(np.float32), RNG.integers(0, 3, 12)


def trainer_of(precision, optimizer=None, *, norm=True, **options):
    onward.manual_seed(0)
    middle = nn.BatchNorm2d(4) if norm else nn.Dropout(0.2)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), middle, nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    return onward.Trainer(
        model, "cross_entropy", optimizer or optim.SGD(lr=0.1), precision=precision, **options
    )


def scale_of(trainer):
    return float(trainer._stepper.state.loss_scale.factor.numpy())


def assert_close(actual, expected, atol):
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=atol, strict=True, err_msg=name)


@pytest.mark.parametrize(("precision", "atol"), [("bf16", 1e-2), ("fp16", 1e-3)])
def test_float32_master_weights_follow_those_of_float32(precision, atol):
    exact, mixed = trainer_of("fp32"), trainer_of(precision)
    losses = np.array([[float(trainer.step(X, Y)) for trainer in (exact, mixed)] for _ in range(5)])
    assert 0 < abs(losses[:, 0] - losses[:, 1]).max() < atol
    assert_close(mixed.model.state_dict(), exact.model.state_dict(), atol)


def test_the_loss_scale_saves_gradients_that_float16_would_lose():
    def weight_after_a_step(precision, scale=None):
        model = nn.Linear(4, 3, bias=False)
        model.weight.assign(np.zeros((3, 4)))
        trainer = onward.Trainer(model, lambda y, _: y * 1e-7, optim.SGD(lr=1e7), precision=precision)
        if scale:
            trainer._stepper.state.loss_scale.factor.assign(np.float32(scale))
        trainer.step(X[:, 0, 0] + 5)
        return model.weight.numpy()

    np.testing.assert_allclose(weight_after_a_step("fp16"), weight_after_a_step("fp32"), rtol=2e-3)
    assert not weight_after_a_step("fp16", scale=1).any()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("fault", ["scale", "data"])
def test_an_overflow_skips_the_whole_update_and_halves_the_scale(fault, accumulate):
    trainer = trainer_of("fp16", optim.Adam(lr=0.01), accumulate=accumulate)
    for _ in range(accumulate):
        trainer.step(X, Y)
    if fault == "scale":
        trainer._stepper.state.loss_scale.factor.assign(np.float32(2**30))
    before, scale = capture(trainer._stepper), scale_of(trainer)
    for _ in range(accumulate):
        trainer.step(X * 1e6 if fault == "data" else X, Y)
    kept = {name: array for name, array in before.items() if not name.startswith("trainer/")}
    assert_close(capture(trainer._stepper), kept, 0)
    assert scale_of(trainer) == scale / 2

    trainer._stepper.state.loss_scale.factor.assign(np.float32(1024))
    for _ in range(accumulate):
        trainer.step(X, Y)
    after = capture(trainer._stepper)
    assert all(np.isfinite(after[name]).all() and (after[name] != kept[name]).any() for name in kept)


def test_an_overflow_in_one_part_skips_the_update_of_all():
    trainer = trainer_of("fp16", norm=False, accumulate=2)
    before = trainer.model.state_dict()
    trainer.step(X * 1e6, Y)
    trainer.step(X, Y)
    assert_close(trainer.model.state_dict(), before, 0)


def test_the_scale_doubles_after_a_run_of_clean_updates(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    trainer, scales = trainer_of("fp16"), []
    for factor in (1, 1, 1e6, 1, 1, 1, 1):
        trainer.step(X * np.float32(factor), Y)
        scales.append(scale_of(trainer) / loss_scale.INITIAL_SCALE)
    assert scales == [1, 1, 0.5, 0.5, 0.5, 1, 1]


def test_uneven_parts_add_up_to_the_whole_batch():
    whole, parts = trainer_of("fp16", norm=False), trainer_of("fp16", norm=False, accumulate=2)
    whole.step(X, Y)
    parts.step(X[:9], Y[:9])
    parts.step(X[9:], Y[9:])
    assert_close(parts.model.state_dict(), whole.model.state_dict(), 1e-4)


def test_a_resumed_run_has_the_scale_that_it_had(tmp_path):
    first, second = trainer_of("fp16"), trainer_of("fp16")
    first._stepper.state.loss_scale.factor.assign(np.float32(32))
    first.fit((X, Y), 1, out=tmp_path, verbose=False)
    second.fit((X, Y), 2, out=tmp_path, resume=True, verbose=False)
    assert scale_of(second) == 32


@pytest.mark.parametrize(("precision", "count"), [("fp32", 0), ("bf16", 1), ("fp16", 1)])
def test_the_cpu_says_once_that_it_brings_no_speed(precision, count):
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = trainer_of(precision)
        trainer.step(X, Y)
        trainer.step(X[:5], Y[:5])
    assert [warning.category for warning in caught] == [onward.OnwardWarning] * count


def test_an_unknown_precision_is_refused():
    with pytest.raises(onward.OnwardError, match="'fp32', 'bf16' or 'fp16'"):
        trainer_of("int8")
