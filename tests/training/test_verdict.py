import warnings

import numpy as np
import pytest

import onward
from onward import nn, optim
from tests import pretrained

random = np.random.default_rng(0)
X = random.normal(size=(400, 4)).astype(np.float32)
LEARNABLE, NOISE = X[:, :3].argmax(1), random.integers(3, size=400)
UNRELATED = X[:, 0] * X[:, 1]  # to any linear model
UNRELATED -= X @ np.linalg.lstsq(X, UNRELATED)[0]


def failure(model, loss, optimizer, data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        onward.Trainer(model, loss, optimizer).fit(data, verbose=False, **options)
    return " ".join(str(warning.message) for warning in caught)


def linear(outputs=3):
    onward.manual_seed(0)
    return nn.Linear(4, outputs)


def test_destroyed_pretrained_weights_are_named_in_the_warning_and_the_report(tmp_path):
    model = onward.load(pretrained.write(tmp_path / "net.onnx")).new_head(5)
    said = failure(model, "cross_entropy", optim.Adam(3), pretrained.pairs(rows=320), out=tmp_path / "run")
    assert "always giving the commonest answer" in said
    assert "may not suit pretrained weights" in said
    assert "The run has failed" in (tmp_path / "run/report.html").read_text()


def test_a_model_that_ends_worse_than_it_began(tmp_path):
    model, (x, y) = onward.load(pretrained.write(tmp_path / "net.onnx")), pretrained.digits()
    said = failure(model, "cross_entropy", optim.Adam(0.01), (x[y < 5], y[y < 5]), val=(x, y), epochs=3)
    assert "its accuracy fell from" in said


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize(
    ("loss", "outputs", "good", "bad"),
    [
        ("cross_entropy", 3, LEARNABLE, np.where(random.random(400) < 0.9, 0, NOISE)),
        ("bce", 2, (X[:, :2] > 1).astype(np.float32), (random.random((400, 2)) < 0.1).astype(np.float32)),
        ("mse", 1, 3 * X[:, 0], UNRELATED),
        ("huber", 1, 3 * X[:, 0], UNRELATED),
        ("l1", 1, 3 * X[:, 0], UNRELATED),
    ],
)
def test_only_a_model_that_beats_a_constant_answer_passes(loss, outputs, good, bad, batches):
    for y, fails in ((good, False), (bad, True)):
        data = [(X[i : i + 50], y[i : i + 50]) for i in range(0, 400, 50)] if batches else (X, y)
        said = failure(linear(outputs), loss, optim.Adam(0.1), data, epochs=20)
        assert ("always giving the" in said) if fails else not said


@pytest.mark.parametrize(
    ("loss", "outputs"), [(nn.CrossEntropyLoss([1, 20]), 2), (nn.BCEWithLogitsLoss(pos_weight=[20]), 1)]
)
def test_weights_on_a_rare_class_may_cost_accuracy(loss, outputs):
    chance = np.random.default_rng(1)
    x = chance.normal(size=(4000, 4)).astype(np.float32)
    for signal, fails in ((x[:, 0] + chance.normal(size=4000), False), (chance.normal(size=4000), True)):
        y = (signal > np.quantile(signal, 0.95)).astype(np.int64 if outputs > 1 else np.float32)
        rows, held_out = (x[:2000], y[:2000]), (x[2000:], y[2000:])
        said = failure(linear(outputs), loss, optim.Adam(0.02), rows, val=held_out, epochs=5)
        assert ("commonest answer" in said) if fails else not said


def test_held_out_rows_decide():
    said = failure(linear(), "cross_entropy", optim.Adam(0.1), (X, LEARNABLE), val=(X, NOISE))
    assert "does better on the training rows" in said


def test_too_few_updates_and_too_high_a_rate_are_told_apart():
    assert "too few updates (7)" in failure(linear(1), "mse", optim.SGD(1e-5), (X, X[:, 0] + 5), epochs=1)
    assert "too high" in failure(linear(1), "mse", optim.SGD(1.2), (X, X[:, 0]), epochs=2)


def test_a_loss_of_ones_own_is_held_against_its_start():
    def error(output, target):
        return (output[:, 0] - target) ** 2

    assert "its loss rose" in failure(linear(1), error, optim.SGD(1.2), (X, X[:, 0]), epochs=2)
    assert not failure(linear(1), error, optim.SGD(0.1), (X, X[:, 0]), epochs=2)


def test_the_kept_epoch_is_judged_and_a_good_run_leaves_the_report_clean(tmp_path):
    optimizer = optim.SGD(0.1, schedule=lambda update: 1 if update < 14 else 15)
    rows = X, X[:, 0]
    assert not failure(linear(1), "mse", optimizer, rows, val=rows, epochs=4, keep_best=True, out=tmp_path)
    assert "has failed" not in (tmp_path / "report.html").read_text()
    assert "has failed" in failure(linear(1), "mse", optimizer, rows, val=rows, epochs=4)
