"""Models and data of each kind, with what scikit-learn makes of their output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import onward
from onward import nn, optim

ROWS = 23


class Case(NamedTuple):
    model: Any
    loss: Any
    x: np.ndarray
    y: np.ndarray
    names: str
    # Takes the output and the target, and gives the scores and the targets by row.
    by_row: Callable = lambda output, y: (output, y)

    def evaluate(self, batch_size, metrics=None):
        trainer = onward.Trainer(self.model, self.loss, optim.SGD(), target="portable", threads=1)
        return trainer.evaluate((self.x, self.y), batch_size, metrics=metrics or self.names.split())


def by_pixel(output, y):
    scores = np.moveaxis(output, 1, -1).reshape(-1, output.shape[1])
    return (scores[y.ravel() != 255], y[y != 255]) if y.ndim == 3 else (scores, by_pixel(y, y[:, 0])[0])


def focal(output, target):
    return (output.sigmoid() - target) ** 2


def make_cases():
    onward.manual_seed(0)
    random = np.random.default_rng(0)
    x, images = (random.normal(size=(ROWS, *s)).astype(np.float32) for s in [(6,), (2, 4, 5)])
    ids, labels = random.integers(20, size=(ROWS, 5)), random.permutation(ROWS) % 8
    yes, numbers = (random.random((ROWS, 3)) < 0.4).astype(np.float32), x[:, :2] * [1, 3] + [0, 100]
    mask = np.where(random.random((ROWS, 4, 5)) < 0.2, 255, random.integers(3, size=(ROWS, 4, 5)))
    tags = np.where(random.random(ids.shape) < 0.3, -100, random.integers(7, size=ids.shape))
    tags[:5] = -100  # a whole batch that counts for nothing
    layers = (random.random((ROWS, 3, 4, 5)) < 0.3).astype(np.float32)
    decisions, tagger = "accuracy f1 auc miou dice", nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 7))
    all_classes = f"{decisions} top5 perplexity"
    smooth = nn.CrossEntropyLoss(np.arange(1, 9), label_smoothing=0.2)

    def flat(output, y):
        return output.ravel(), y.ravel()

    def by_token(output, y):
        return output[y >= 0], y[y >= 0]

    def own_cross_entropy(output, target):
        return -(output.log_softmax(1) * target).sum(1)

    return {
        "classes": Case(nn.Linear(6, 8), smooth, x, labels, all_classes),
        "two_classes": Case(nn.Linear(6, 2), "cross_entropy", x, labels % 2, decisions),
        "one_logit": Case(nn.Linear(6, 1), "bce", x, labels % 2, decisions, flat),
        "multi_label": Case(nn.Linear(6, 3), "bce", x, yes, decisions),
        "multi_label_own_loss": Case(nn.Linear(6, 3), focal, x, yes, decisions),
        "one_hot_own_loss": Case(
            nn.Linear(6, 8),
            own_cross_entropy,
            x,
            np.eye(8, dtype=np.float32)[labels],
            decisions,
            lambda output, y: (output, y.argmax(1)),
        ),
        "pixels": Case(
            nn.Conv2d(2, 3, 1), nn.CrossEntropyLoss(ignore_index=255), images, mask, decisions, by_pixel
        ),
        "binary_pixels": Case(nn.Conv2d(2, 1, 1), "bce", images, layers[:, 0], decisions, flat),
        "multi_label_pixels": Case(nn.Conv2d(2, 3, 1), "bce", images, layers, decisions, by_pixel),
        "tokens": Case(tagger, "cross_entropy", ids, tags, all_classes, by_token),
        "numbers": Case(nn.Linear(6, 2), "huber", x, numbers.astype(np.float32), "rmse mae r2"),
    }


def first_row_error(output, target):
    """Depends on the order of the rows."""
    return np.abs(output - target)[:, 0] @ np.arange(len(target))


if __name__ == "__main__":
    import json
    import sys

    cases = make_cases()
    results = {name: case.evaluate(5).metrics for name, case in cases.items()}
    results["function"] = cases["numbers"].evaluate(5, first_row_error).metrics
    few = cases["two_classes"]
    results["idle"] = few._replace(x=few.x[:1], y=few.y[:1]).evaluate(5).metrics
    with open(f"{sys.argv[1]}/{onward.runtime.current_world().global_rank}.json", "w") as file:  # noqa: PTH123
        json.dump(results, file)
