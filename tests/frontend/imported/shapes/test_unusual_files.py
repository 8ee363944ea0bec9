"""Files that ONNX Runtime runs though they are old or loose, and files whose sizes are hard to guess."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import onward
from tests.frontend.imported.files_and_runs import close, dense, exported, model_from, moved, normal, run


def test_opset_6_is_upgraded(tmp_path):
    text = """g (float[2, 4] x) => (float[2, 3] y) {
        h = Gemm<broadcast = 1, transB = 1>(x, w, b)  y = Add<broadcast = 1, axis = 1>(h, c)
    }"""
    weights = {"w": normal(3, 4), "b": normal(3), "c": normal(3, seed=1)}
    model, x = onward.load(model_from(text, weights, opset=6, ir_version=4)), normal(2, 4)
    close(model(x), x @ weights["w"].T + weights["b"] + weights["c"])
    assert moved(model, x, np.array([0, 2])) == {"w", "b", "c"}
    close(run(exported(model, tmp_path), x)[0], model(x))


@pytest.mark.parametrize(
    ("nodes", "stored"),
    [
        ("v = ReduceSum<keepdims = 0>(h, axes) y = Gemm(v, square)", {"axes": [0], "square": normal(3, 3)}),
        ("y = Clip(h, low, high)", {"low": np.float32([-2]), "high": np.float32([9])}),
        ("y = Unsqueeze(h, axis)", {"axis": np.array(1)}),
        ("y = CumSum(h, axis)", {"axis": [1]}),
        ("y = Pad(h, pads, fill)", {"pads": [0, 1, 0, 1], "fill": np.float32([2])}),
        ("y = Trilu(h, k)", {"k": [1]}),
    ],
)
def test_forms_that_only_the_standard_refuses(nodes, stored):
    proto = model_from(f"g (float[] x) => (y) {{ h = MatMul(x, w) {nodes} }}", {"w": normal(4, 3)} | stored)
    model, x = onward.load(proto), normal(2, 4)
    close(model(x), expected := run(proto, x)[0])
    assert "w" in moved(model, x, np.zeros_like(expected), "mse")


def test_pooling_of_a_channels_last_export_takes_any_batch():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()
    example = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    with warnings.catch_warnings(action="ignore"):
        proto = torch.onnx.export(net, (example,), optimize=False, verbose=False).model_proto
    x = normal(5, 3, 8, 8)
    close(onward.load(proto)(x), net(torch.tensor(x)).detach())


HARD_TO_GUESS = {
    "a state of a fixed batch": (
        "g (float[N, 4] x, float[2, 3] state) => (float[N, 3] y) { h = MatMul(x, w) y = Add(h, state) }",
        {"w": normal(4, 3)},
    ),
    "long audio": ("g (float[N, 1, T] x) => (float[N, 2, U] y) { y = Conv(x, w) }", {"w": normal(2, 1, 400)}),
    "a cache": (
        """g (float[N, T, 4] x, float[N, past_length, 3] past, float[N, total, 1] mask) =>
        (float[N, U, 3] y) {
            h = MatMul(x, w)  all = Concat<axis = 1>(past, h)  y = Mul(all, mask)
        }""",
        {"w": normal(4, 3)},
    ),
}


@pytest.mark.parametrize("kind", HARD_TO_GUESS)
def test_inspect_finds_sizes_that_fit(kind):
    found = onward.inspect(model_from(*HARD_TO_GUESS[kind]))
    assert (found.obstacles, found.warnings) == ([], [])


def test_inspect_takes_sizes_and_blames_only_those_that_it_was_given():
    proto = model_from("g (float[N, T] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": normal(77, 3)})
    guessed = onward.inspect(proto)
    assert guessed.trainable
    assert "--shape" in guessed.warnings[0]
    assert not onward.inspect(proto, shapes={"x": [2, 77]}).warnings
    assert not onward.inspect(proto, shapes={"x": [2, 76]}).trainable
    with pytest.raises(onward.OnwardError, match="no input 'z'"):
        onward.inspect(proto, shapes={"z": [1]})


def test_a_cut_at_the_front_continues_a_cut_at_the_end(tmp_path):
    x, back = normal(5, 6), onward.load(dense(), inputs="features")
    features = onward.load(dense(), outputs="features")(x)
    close(back(features), run(dense(), x)[0])
    assert moved(back, features, np.arange(5) % 3) == {"fc.weight", "fc.bias"}
    close(run(exported(back, tmp_path), features[:2])[0], back(features[:2]))
    with pytest.raises(onward.OnwardError, match="The closest are 'features'"):
        onward.load(dense(), inputs=["feature"])
