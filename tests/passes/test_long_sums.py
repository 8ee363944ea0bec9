import numpy as np
import pytest

import onward
from onward import nn, optim
from onward.ir import Graph, TensorType, op, placeholder
from onward.passes.long_sums import split_long_sums
from tests.backends.cpu.harness import needs_native

TARGETS = ["portable", pytest.param("native", marks=needs_native)]
TENTH = float(np.float32(0.1))


class Applied(nn.Module):
    def __init__(self, function, width=1):
        self.function, self.weight = function, nn.Parameter(np.ones(width))

    def forward(self, x):
        return self.function(x * self.weight)


def loss_and_gradients(model, x, target, loss=lambda output, _: output):
    before = model.state_dict()
    value = onward.Trainer(model, loss, optim.SGD(1.0), target=target).step(x)
    return value, {name: before[name] - after for name, after in model.state_dict().items()}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "axes"), [((3_000_000, 4), 0), ((20_000_003,), None), ((16, 65_521), 1), ((3, 100_003, 2), 1)]
)
def test_a_long_mean_and_its_gradient_keep_their_digits(shape, axes, target):
    model = Applied(lambda x: x.mean(axes))
    value, gradients = loss_and_gradients(model, np.full(shape, 0.1, np.float32), target)
    np.testing.assert_allclose([value, *gradients["weight"]], TENTH, rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradients_of_a_layer_over_many_rows(target):
    x = np.full((1_500_007, 2), 0.1, np.float32)
    _, gradients = loss_and_gradients(nn.Linear(2, 2), x, target)
    np.testing.assert_allclose(gradients["weight"], TENTH / 2, rtol=1e-5)
    np.testing.assert_allclose(gradients["bias"], 1 / 2, rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.BatchNorm1d(1), (-1, 1)),
        (lambda: nn.BatchNorm1d(1), (2, 1, -1)),
        (lambda: nn.GroupNorm(1, 1), (1, 1, -1)),
    ],
)
def test_the_statistics_of_many_values(layer, shape, target):
    x = np.tile(np.float32([1.1, 0.9]), 1_000_003)
    variance = x.var(dtype=np.float64)
    value, gradients = loss_and_gradients(layer(), x.reshape(shape), target, lambda y, _: y * y)
    np.testing.assert_allclose([value, *gradients["weight"] / 2], variance / (variance + 1e-5), rtol=1e-5)


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda x: x.sum((0, 2)), lambda x: x.sum((0, 2))),
        (lambda x: x.var(1), lambda x: x.var(1, ddof=1)),
        (lambda x: x.norm(2, 1), lambda x: np.sqrt((x * x).sum(1))),
        (lambda x: (-x).norm(1, (0, 1), True), lambda x: x.sum((0, 1), keepdims=True)),
        (lambda x: x.logsumexp(1), lambda x: np.log(np.exp(x).sum(1))),
        (lambda x: (x - np.inf).logsumexp(1), lambda x: np.full((2, 2), -np.inf)),
        (lambda x: x.softmax(1), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (lambda x: x.log_softmax(1), lambda x: x - np.log(np.exp(x).sum(1, keepdims=True))),
        (lambda x: x.cumsum(1), lambda x: x.cumsum(1)),
    ],
)
def test_other_sums_in_inference(ours, exact):
    x = np.random.default_rng(0).choice(np.float32([0.1, 0.7]), (2, 300_007, 2))
    np.testing.assert_allclose(Applied(ours)(x), exact(x.astype(np.float64)), rtol=1e-5, strict=False)


def test_ordinary_sizes_stay_as_they_are():
    x = placeholder(TensorType(np.dtype(np.float32), (4096, 8192)))
    graph = Graph({"x": x}, {"rows": x.sum(0), "columns": x.mean(1), "softmax": op.Softmax(x)})
    assert [n.op for n in split_long_sums(graph).nodes] == [n.op for n in graph.nodes]
