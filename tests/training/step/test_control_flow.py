"""Control flow and recurrent layers through the whole trainer, compiled and op by op."""

import numpy as np
import onnx
import pytest
import torch

import onward
from onward import nn, optim
from onward.errors import UnsupportedError

X = np.random.default_rng(0).normal(0, 0.5, (4, 3)).astype(np.float32)
W = np.random.default_rng(1).normal(0, 0.5, (3, 3)).astype(np.float32)


def looping(bound, outputs="float[N,3] h"):
    """Up to six trips, until the state's size passes `bound`. Without one, the trips can be counted."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 18]>
        model (float[N,3] x) => ({outputs}) <int64 six = {{6}}, bool yes = {{1}}> {{
        h, hs = Loop(six, yes, x) <body = trip(int64 i, bool on, float[N,3] a)
            => (bool more, float[N,3] b, float[N,3] row) {{
            product = MatMul(a, w)
            [drop] kept = Dropout(product)
            change = Tanh(kept)
            b = Add(a, change)
            row = Identity(b)
            size = ReduceSumSquare<keepdims = 0>(b)
            bound = Constant<value = float {{{bound or 0}}}>()
            more = {"Less(size, bound)" if bound else "Identity(on)"}
        }}>
    }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return onward.load(model).freeze("drop")


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("bound", [None, 6.0])
def test_a_loop_trains_as_in_pytorch(bound, graph):
    model, w = looping(bound), torch.tensor(W, requires_grad=True)
    trainer = onward.Trainer(model, "mse", optim.SGD(lr=0.05), graph=graph)
    trips = set()
    for scale in (1, 0.3, 2):
        h, count = torch.tensor(scale * X), 0
        while count < 6 and not (bound and count and h.square().sum() >= bound):
            h, count = h + (h @ w).tanh(), count + 1
        trips.add(count)
        w = w - 0.05 * torch.autograd.grad((h - torch.tensor(X)).square().mean(), w)[0]
        trainer.step(scale * X, X)
    assert len(trips) > 1 or not bound
    np.testing.assert_allclose(model.state_dict()["w"], w.detach(), atol=1e-5)


@pytest.mark.parametrize("graph", [True, False])
def test_a_loss_on_a_stack_of_unknown_length_is_refused(graph):
    model = looping(6.0, "float[T,N,3] hs")
    with pytest.raises(UnsupportedError, match="trips that depends on the data"):
        model(X)
    with pytest.raises(UnsupportedError, match="trips that depends on the data"):
        onward.Trainer(model, lambda y, _: y * y, optim.SGD(lr=0.05), graph=graph).step(X, X)


class Tagger(nn.Module):
    def __init__(self):
        self.first, self.lstm = nn.Linear(3, 4), nn.LSTM(4, 5, bidirectional=True, batch_first=True)
        self.last = nn.Linear(10, 3)

    def forward(self, x):
        return self.last(self.lstm(self.first(x))[0])


@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"graph": False}, 1e-5), ({"precision": "bf16"}, 1e-2), ({"precision": "fp16"}, 1e-2)],
)
def test_an_lstm_trains_alike_in_every_mode(options, tolerance):
    def weights(**options):
        onward.manual_seed(0)
        model, x = Tagger(), np.stack([X, -X])
        trainer = onward.Trainer(model, "mse", optim.SGD(lr=1), **options)
        for _ in range(3):
            trainer.step(x, x)
        return np.concatenate([weight.ravel() for weight in model.state_dict().values()])

    np.testing.assert_allclose(weights(**options), weights(), atol=tolerance)
