"""Weights that are tied across files, and PyTorch modules that come in and get their weights back."""

import numpy as np
import pytest
import torch
from torch import nn

import onward
from tests.frontend.imported.files_and_runs import close, exported, initializers, model_from, normal, train

TABLE, IDS = normal(7, 4), np.arange(6)


class Pair(onward.nn.Module):
    def __init__(self):
        encode = "g (int64[N] ids) => (float[N, 4] h) { e = Gather(table, ids) h = Add(e, bias) }"
        decode = "g (float[N, 4] h) => (float[N, 7] y) { s = Add(h, other_bias) y = MatMul(s, head) }"
        self.encoder = onward.load(model_from(encode, {"table": TABLE, "bias": np.zeros(4, np.float32)}))
        self.decoder = onward.load(
            model_from(decode, {"head": TABLE.T, "other_bias": np.zeros(4, np.float32)})
        )

    def forward(self, ids):
        return self.decoder(self.encoder(ids))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_tied_weight_gets_the_gradients_of_both_files(tmp_path, by_name):
    pair = Pair()
    if by_name:
        pair.decoder.tie("table", "head", source=pair.encoder)
    else:
        assert onward.tie(pair.encoder, pair.decoder) == [("table", "head")]
    table = torch.tensor(TABLE, requires_grad=True)
    nn.functional.cross_entropy(table[IDS] @ table.T, torch.tensor(IDS + 1)).backward()
    train(pair, IDS, IDS + 1)
    expected = (table - 0.1 * table.grad).detach()
    close(initializers(exported(pair.encoder, tmp_path))["table"], expected)
    close(initializers(exported(pair.decoder, tmp_path))["head"], expected.T)


def test_a_pytorch_module_trains_as_it_would_itself_and_gets_its_weights_back():
    def network():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
        net[0].bias.requires_grad = False
        return net

    ours, theirs, x, y = network(), network(), normal(6, 1, 4, 4), np.arange(6) % 2
    model = onward.load(ours, example=x[:2])
    train(model, x, y, steps=3)
    onward.copy_weights(model, ours)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    close(ours.eval()(torch.tensor(x)).detach(), theirs.eval()(torch.tensor(x)).detach())
    assert dict(model.named_parameters())["0.bias"].frozen


def test_a_pytorch_module_needs_an_example_and_a_place_for_each_weight():
    with pytest.raises(onward.OnwardError, match="example=x"):
        onward.load(nn.Linear(2, 3))
    model = onward.load(nn.Linear(2, 3), example=normal(4, 2))
    with pytest.raises(onward.OnwardError, match=r"is \[3, 2\] in the model, but \[5, 2\]"):
        onward.copy_weights(model, nn.Linear(2, 5))
