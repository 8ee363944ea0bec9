"""Stochastic depth and other draws that an export in training mode leaves in a file."""

import warnings

import numpy as np
import pytest
import torch

import onward
from tests.frontend.imported.files_and_runs import close, exported, model_from, normal, run, train
from tests.frontend.imported.test_pytorch import KEEP_EVERYTHING, X, export


class Net(torch.nn.Module):
    """Stochastic depth as torchvision spells it, and as timm did."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 1)

    def forward(self, x):
        if not self.training:
            x = x + self.conv(x)
            return x + x.tanh()
        rows = (x.shape[0], 1, 1, 1)
        x = x + self.conv(x) * torch.empty(rows).bernoulli_(0.6).div_(0.6)
        return x + x.tanh().div(0.7) * (0.7 + torch.rand(rows)).floor_()


@pytest.mark.parametrize("flags", [*KEEP_EVERYTHING.values(), {}], ids=[*KEEP_EVERYTHING, "optimised"])
def test_stochastic_depth_rests_outside_training(tmp_path, flags):
    net = Net()
    model = onward.load(export(net.train(), tmp_path / "net.onnx", 2, flags))
    expected = net.eval()(torch.from_numpy(X)).detach()
    with warnings.catch_warnings(action="error", category=onward.OnwardWarning):
        close(model(X), expected)
        file = exported(model, tmp_path)
    assert not any("Random" in node.op_type for node in file.graph.node)
    close(run(file, X[:2])[0], expected[:2])
    assert train(model, X, expected, "mse")[0] > 0.01


def with_draw(nodes, batch="N"):
    numbers = {"keep": 0.75, "drop": 0.25, "inverse": 4 / 3, "zero": 0}
    return model_from(
        f"g (float[{batch}, 1] x) => (float[{batch}, 1] y) {{ h = MatMul(x, w) {nodes} }}",
        {name: np.float32(number) for name, number in numbers.items()} | {"w": np.ones((1, 1), np.float32)},
    )


DRAW = "r = RandomUniformLike(h) "
MASK = DRAW + "b = Less(r, keep) m = Cast<to = 1>(b) "


@pytest.mark.parametrize(
    ("nodes", "batch"),
    [
        (MASK + "p = Mul(m, h) y = Mul(inverse, p)", "N"),
        (DRAW + "b = Greater(r, drop) s = Div(h, keep) y = Where(b, s, zero)", "N"),
        ("s = Shape(h) p = Expand(keep, s) m = Bernoulli(p) k = Mul(h, m) y = Div(k, keep)", "N"),
        (
            "r = RandomUniform<shape=[1,1]>() a = Add(r, keep) m = Floor(a) s = Div(m, keep) y = Mul(h, s)",
            1,
        ),
    ],
)
def test_each_row_is_dropped_by_the_seed_in_training_alone(tmp_path, nodes, batch):
    model, x = onward.load(with_draw(nodes, batch)), np.ones((2000, 1), np.float32)
    assert onward.inspect(model).warnings == []
    close(model(x), x)
    close(run(exported(model, tmp_path), x[:1])[0], x[:1])
    # A dropped row is off by 1, and a kept one by a third.
    first, again = (train(model, x, x, "l1", lr=0)[0] for _ in range(2))
    assert first == again == pytest.approx(0.5, abs=0.03)
    assert train(model.freeze().unfreeze("w"), x, x, "l1", lr=0) == [0]


@pytest.mark.parametrize(
    "nodes",
    [
        MASK + "y = Mul(h, m)",
        MASK + "s = Div(m, drop) y = Mul(h, s)",
        "r = RandomNormalLike(h) y = Add(h, r)",
    ],
)
def test_other_draws_stay_with_a_warning(tmp_path, nodes):
    model, x = onward.load(with_draw(nodes)), normal(4, 1)
    (warning,) = onward.inspect(model).warnings
    assert "draws random numbers outside training too ('r')" in warning
    trainer = onward.Trainer(model, "mse", onward.optim.SGD())
    for use in (lambda: model(x), lambda: trainer.evaluate((x, x)), lambda: exported(model, tmp_path)):
        with pytest.warns(onward.OnwardWarning, match="draws random numbers"):
            use()


def test_a_dropout_whose_switch_is_a_copy_rests_too(tmp_path):
    file = with_draw("on = Constant<value = bool {1}>() copy = Identity(on) y = Dropout(h, keep, copy)")
    x = normal(50, 1)
    close(run(exported(onward.load(file), tmp_path), x)[0], x)
