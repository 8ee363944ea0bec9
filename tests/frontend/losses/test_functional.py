"""The losses of nn.functional, against PyTorch's."""

import numpy as np
import pytest
import torch

import onward
from onward import nn, optim
from onward.errors import DataError, ShapeError
from tests.frontend.twin import Applied, assert_close, assert_gradients_agree, draw, ids, positive
from tests.training.small import assert_same_weights, make_trainer, rows

F = nn.functional
WEIGHTS = [0.5, 1.0, 2.0, 0.25]


def signs(x):
    return x * 2 - 1


# Each takes the framework, its functional module, the reduction and the inputs.
CASES = {
    "labels": (lambda _, f, r, x, y: f.cross_entropy(x, y, reduction=r), (4,), ids(4)),
    "weighted pixels": (
        lambda t, f, r, x, y: f.cross_entropy(
            x, y, t.tensor(WEIGHTS), ignore_index=1, label_smoothing=0.2, reduction=r
        ),
        (4, 2, 3),
        ids(4, 2, 3),
    ),
    "probabilities": (
        lambda t, f, r, x, y: f.cross_entropy(
            x, y.softmax(1), t.tensor(WEIGHTS), label_smoothing=0.1, reduction=r
        ),
        (4, 2),
        (4, 2),
    ),
    "nll": (lambda t, f, r, x, y: f.nll_loss(x, y, t.tensor(WEIGHTS), reduction=r), (4,), ids(4)),
    "bce": (
        lambda _, f, r, x, y: f.binary_cross_entropy(x.sigmoid(), y.float(), reduction=r),
        (4,),
        ids(2, 4),
    ),
    "bce with logits": (
        lambda t, f, r, x, y: f.binary_cross_entropy_with_logits(
            x, y.float(), t.tensor(WEIGHTS[::-1]), pos_weight=t.tensor(WEIGHTS), reduction=r
        ),
        (4,),
        ids(2, 4),
    ),
    "kl": (
        lambda _, f, r, x, y: f.kl_div(x.log_softmax(1), y / 3, reduction=r.replace("mean", "batchmean")),
        (4,),
        ids(3, 4),
    ),
    "kl of logs": (
        lambda _, f, r, x, y: f.kl_div(x, y, reduction=r.replace("mean", "batchmean"), log_target=True),
        (4,),
        (4,),
    ),
    "mse": (lambda _, f, r, x, y: f.mse_loss(x, y, reduction=r), (4,), (4,)),
    "l1": (lambda _, f, r, x, y: f.l1_loss(x, y, reduction=r), (4,), (4,)),
    "huber": (lambda _, f, r, x, y: f.huber_loss(x, y, r, 0.7), (4,), (4,)),
    "smooth l1": (lambda _, f, r, x, y: f.smooth_l1_loss(x, y, reduction=r, beta=0.6), (4,), (4,)),
    "gaussian": (
        lambda _, f, r, x, y, var: f.gaussian_nll_loss(x, y, var, True, 0.5, r),
        (4,),
        (4,),
        positive(),
    ),
    "poisson": (
        lambda _, f, r, x, y: f.poisson_nll_loss(x, y.float(), False, True, reduction=r),
        positive(4),
        ids(5, 4),
    ),
    "ranking": (
        lambda _, f, r, a, b, y: f.margin_ranking_loss(a, b, signs(y), 0.3, reduction=r),
        (4,),
        (4,),
        ids(2, 4),
    ),
    "cosine": (
        lambda _, f, r, a, b, y: f.cosine_embedding_loss(a, b, signs(y), -0.5, reduction=r),
        (4,),
        (4,),
        ids(2),
    ),
    "triplet": (lambda _, f, r, *x: f.triplet_margin_loss(*x, swap=True, reduction=r), (4,), (4,), (4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_pytorch(name):
    loss, *specs = CASES[name]
    inputs = draw(specs, 5)

    def under(framework):
        return lambda *x: [loss(framework, framework.nn.functional, r, *x) for r in ("mean", "sum", "none")]

    expected = under(torch)(*map(torch.tensor, inputs))
    for ours, theirs in zip(Applied(under(onward))(*inputs), expected, strict=True):
        assert_close(ours, theirs)
    assert_gradients_agree(under(onward), under(torch), inputs)


def test_a_weighted_sum_of_means_is_exact_over_uneven_batches():
    def loss(logits, labels):
        return 0.3 * F.cross_entropy(logits, labels) + F.mse_loss(logits, F.one_hot(labels, 3)) / 2

    x, y = rows(12)
    whole, split = make_trainer(loss=loss), make_trainer(loss=loss, accumulate=2)
    whole.step(x, y)
    split.step(x[:2], y[:2])
    split.step(x[2:], y[2:])
    assert_same_weights(whole, split, 1e-6)
    assert whole.evaluate((x, y), 5).loss == pytest.approx(whole.evaluate((x, y)).loss)


def test_a_batch_of_ignored_labels_changes_nothing():
    trainer = make_trainer(loss=F.cross_entropy, optimizer=optim.SGD(1))
    assert trainer.step(rows(4)[0], np.full(4, -100)) == 0
    assert_same_weights(trainer, make_trainer())


def test_mistakes_are_named():
    x, y = rows(4)
    with pytest.raises(DataError, match="label 3 is outside"):
        make_trainer(loss=F.cross_entropy).step(x, y * 0 + 3)
    with pytest.raises(ShapeError, match="The target is"):
        make_trainer(loss=F.mse_loss).step(x, x[:, :1])
    with pytest.raises(onward.OnwardError, match="reduction"):
        make_trainer(loss=lambda out, y: F.cross_entropy(out, y, reduction="average")).step(x, y)
