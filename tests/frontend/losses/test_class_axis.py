"""Scores of three or more axes: a tagger's classes come last, and a segmenter's on axis 1."""

import numpy as np
import onnx
import pytest
import torch

import onward
from onward import nn
from onward.training.evaluation import Confusion, feed_for_scoring, score_feed
from tests.cli.conftest import run as command
from tests.frontend.imported.files_and_runs import close, model_from, normal

TABLE = 10 * np.eye(3, dtype=np.float32)[np.arange(9) % 3]
LOOKUP = "y = Gather(table, ids)"
# Nothing but the names, or the softmax, tells where the classes are.
OPAQUE = "h = Gather(table, ids) s = Unsqueeze(h, first) m = ReduceSum<keepdims = 0>(s, first)"


def tokens(length):
    return np.random.default_rng(0).integers(9, size=(24, length))


def tagger(ids="N, T", logits="N, T, 3", nodes=LOOKUP):
    text = f"g (int64[{ids}] ids) => (float[{logits}] y) {{ {nodes} }}"
    return model_from(text, {"table": TABLE, "first": [0], "same": np.eye(3, dtype=np.float32)})


def trainer_of(model, **options):
    return onward.Trainer(model, "cross_entropy", onward.optim.SGD(lr=0.5), **options)


TAGGERS = {
    "named": tagger(nodes=f"{OPAQUE} y = Identity(m)"),
    "named classes": tagger("N, 3", "N, 3, num_labels", f"{OPAQUE} y = Identity(m)"),
    "softmax": tagger("N, 3", "N, 3, 3", f"{OPAQUE} y = Softmax(m)"),
    "fixed": tagger("N, 3", "N, 3, 3"),
    "fixed batch": tagger("1, 3", "1, 3, 3", "h = Gather(table, ids) y = MatMul(h, same)"),
    "einsum": tagger(
        "N, 3", "N, 3, 3", 'h = Gather(table, ids) y = Einsum<equation = "btf,fc->btc">(h, same)'
    ),
    "classes first": tagger("N, 3", "N, 3, 3", "h = Gather(table, ids) y = Transpose<perm = [0, 2, 1]>(h)"),
    "named, classes first": tagger("N, T", "N, 3, T", f"{OPAQUE} y = Transpose<perm = [0, 2, 1]>(m)"),
}


@pytest.mark.parametrize("name", TAGGERS)
def test_a_perfect_tagger_on_as_many_tokens_as_classes(name):
    trainer, ids, confusion = trainer_of(onward.load(TAGGERS[name])), tokens(3), Confusion()
    score = score_feed(trainer._stepper, feed_for_scoring(trainer._stepper, [(ids, ids % 3)]), confusion)
    assert score.accuracy == 1
    assert confusion.cells(trainer._stepper.world).tolist() == [
        [c, c, (ids % 3 == c).sum()] for c in range(3)
    ]
    assert trainer.step(ids, ids % 3) < 1e-3


@pytest.mark.parametrize(
    ("file", "length"),
    [
        (tagger(), 2),
        (tagger(), 3),
        (tagger(), 4),
        (TAGGERS["fixed"], 3),
        (TAGGERS["named, classes first"], 4),
    ],
)
def test_the_commands_give_a_label_for_each_token(tmp_path, file, length):
    ids, data, run = tokens(length), tmp_path / "rows.npz", tmp_path / "run"
    onnx.save(file, tmp_path / "tagger.onnx")
    np.savez(data, ids=ids, y=ids % 3)
    assert command("train", tmp_path / "tagger.onnx", data, "--epochs 1 --out", run).code == 0
    assert "accuracy 100.00%" in command("eval", run, data).out
    command("predict", run, data, "--out", tmp_path / "out.csv")
    assert np.array_equal(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1:], ids % 3)


class Ending(nn.Module):
    def __init__(self, layer, end):
        self.layer, self.linear, self.end = layer, nn.Linear(3, 3), end

    def forward(self, x):
        return self.end(self, self.layer(x))


IMAGES = normal(4, 3, 3, 3)
WRITTEN = {
    "tagger": (lambda: nn.Embedding(9, 3), lambda m, h: m.linear(h.tanh()), tokens(3), -1),
    "recurrent tagger": (lambda: nn.LSTM(3, 3, batch_first=True), lambda m, h: m.linear(h[0]), IMAGES[0], -1),
    "convolutional tagger": (lambda: nn.Conv1d(3, 3, 1), lambda m, h: m.linear(h.mT), IMAGES[0], -1),
    "transposed tagger": (lambda: nn.Embedding(9, 3), lambda m, h: m.linear(h).mT, tokens(3), 1),
    "segmenter": (lambda: nn.Conv2d(3, 3, 1), lambda m, h: h, IMAGES, 1),
    "segmenter that mixes columns": (lambda: nn.Conv2d(3, 3, 1), lambda m, h: m.linear(h), IMAGES, 1),
    "channels last": (lambda: nn.Conv2d(3, 3, 1), lambda m, h: h.permute(0, 2, 3, 1), IMAGES, -1),
    "one layer for all": (lambda: nn.Linear(3, 9), lambda m, h: h.reshape(-1, 3, 3), IMAGES[0, 0], 1),
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("graph", [True, False])
def test_in_a_module_the_classes_are_what_the_last_layer_makes(name, graph):
    layer, end, x, axis = WRITTEN[name]
    model = Ending(layer(), end)
    logits = torch.from_numpy(model(x)).movedim(axis, 1)
    labels = torch.randint(3, logits[:, 0].shape, generator=torch.manual_seed(0))
    expected = torch.nn.functional.cross_entropy(logits, labels)
    close(trainer_of(model, graph=graph).step(x, labels.numpy()), expected)


@pytest.mark.parametrize("length", [3, 4])
@pytest.mark.parametrize("axis", [1, 2])
def test_probabilities_are_read_along_the_axis_where_they_add_up(length, axis):
    model, ids = onward.load(tagger()), tokens(length)
    wanted = torch.from_numpy(normal(24, length, 3)).softmax(axis)
    logits = torch.tensor(TABLE[ids], requires_grad=True)
    expected = torch.nn.functional.cross_entropy(logits.movedim(axis, 1), wanted.movedim(axis, 1))
    expected.backward()
    trainer = trainer_of(model)
    right = (logits.argmax(axis) == wanted.argmax(axis)).float().mean()
    close(trainer.evaluate((ids, wanted.numpy())).accuracy, right)
    close(trainer.step(ids, wanted.numpy()), expected.item())
    table = TABLE.copy()
    np.add.at(table, ids, -0.5 * logits.grad.numpy())
    close(model.state_dict()["table"], table)
