"""Shapes that depend on the data: dropped if unread, masked where they can be, and otherwise op by op."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onward
from onward.errors import OnwardWarning
from tests.frontend.imported.files_and_runs import close, exported, model_from, normal, run, train


class Net(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.first, self.second, self.tail = nn.Linear(4, 5), nn.Linear(5, 5), tail

    def forward(self, x):
        return self.tail(self, x, self.first(x))


def assigned(net, x, h):
    out, mask = h.clone(), x[:, 0] > 0
    out[mask] = torch.tanh(net.second(h[mask]))
    return out


def logarithms(net, x, h):
    """The rows that are left out would give NaN."""
    return (h[h > 0].log() ** 2).mean()


def classified(net, x, h):
    mask = x[:, 0] > 0
    return nn.functional.cross_entropy(net.second(h[mask]), x[:, 1].abs().long()[mask])


def summed(net, x, h):
    return h[x[:, 0] > 0].softmax(1).pow(2).sum(1).sum()


def across_rows(net, x, h):
    return (h[x[:, 0] > 0].softmax(0) ** 2).sum()


def file_of(net, dynamo):
    example = (torch.randn(9, 4),)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(net, example, verbose=False).model_proto
        torch.onnx.export(net, example, content := io.BytesIO(), dynamo=False)
    return onnx.load_from_string(content.getvalue())


def assert_trains_as_pytorch(tail, dynamo, **options):
    torch.manual_seed(0)
    net = Net(tail)
    model = onward.load(file_of(net, dynamo))
    trainer = onward.Trainer(model, lambda y, _: y * y, onward.optim.SGD(0.01), **options)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for seed in range(4):
        x = normal(9, 4, seed=seed)
        optimizer.zero_grad()
        (loss := net(torch.tensor(x)).pow(2).mean()).backward()
        optimizer.step()
        close(trainer.step(x), loss.item(), 1e-4)
    for name, array in model.state_dict().items():
        close(array, net.state_dict()[name], 1e-4)
    close(model(x), net(torch.tensor(x)).detach(), 1e-4)


@pytest.mark.filterwarnings("error::onward.OnwardWarning")
@pytest.mark.parametrize(
    ("tail", "dynamo"),
    [
        (assigned, False),
        (assigned, True),
        (logarithms, False),
        (logarithms, True),
        (classified, False),
        (summed, False),
    ],
)
def test_a_mask_is_compiled(tail, dynamo):
    assert_trains_as_pytorch(tail, dynamo)


@pytest.mark.parametrize("tail", [assigned, classified, across_rows])
def test_op_by_op_any_shape_works(tail):
    assert_trains_as_pytorch(tail, dynamo=False, graph=False)


def test_what_has_no_masked_form_runs_op_by_op_and_says_so_once():
    with pytest.warns(OnwardWarning, match="runs op by op.*Softmax") as said:
        assert_trains_as_pytorch(across_rows, dynamo=False)
    assert len(said) == 1


def test_an_empty_mask_changes_nothing():
    net, x = Net(assigned), -np.abs(normal(9, 4))
    close(onward.load(file_of(net, dynamo=False))(x), net.first(torch.tensor(x)).detach())


@pytest.mark.filterwarnings("error::onward.OnwardWarning")
@pytest.mark.parametrize("loss", ["mse", lambda out, y: (out["scores"] - y) ** 2])
def test_a_tail_that_the_loss_does_not_read_is_dropped_and_exported(tmp_path, loss):
    text = """g (float[1, 6, 4] x) => (float[1, 1, 6] scores, int64[K, 3] kept, float[1, K, 4] boxes) {
        h = MatMul(x, w)  scores = Transpose<perm = [0, 2, 1]>(h)
        kept = NonMaxSuppression(x, scores, most, overlap)
        which = Gather<axis = 1>(kept, last)  boxes = Gather<axis = 1>(x, which)
    }"""
    weights = {"w": normal(4, 1), "most": np.array([6]), "overlap": np.float32([0.1]), "last": np.array(2)}
    model, x = onward.load(model_from(text, weights)), normal(1, 6, 4)
    assert onward.inspect(model).trainable
    losses = train(model, x, normal(1, 1, 6), loss, steps=5)
    assert losses == sorted(losses, reverse=True)
    for found, expected in zip(model(x), run(exported(model, tmp_path), x), strict=True):
        close(found, expected)
