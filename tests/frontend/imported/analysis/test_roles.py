"""Which tensors train, and how the user overrules that."""

import numpy as np
import pytest

import onward
from tests.frontend.imported.files_and_runs import close, dense, model_from, moved, normal, roles

X, LABELS = normal(4, 6), np.array([0, 1, 2, 0])


def halved():
    return model_from(
        "g (float[N, 6] x) => (float[N, 3] y) { h = MatMul(x, W) z = Add(h, b) y = Mul(z, half) }",
        {"W": normal(6, 3), "b": np.zeros(3, np.float32), "half": np.float32(0.5)},
    )


def test_weights_train_a_number_does_not_and_the_choice_is_shown():
    shown = {w.name: (w.trainable, w.reason) for w in onward.inspect(halved()).weights}
    assert shown == {
        "W": (True, "input B of MatMul"),
        "b": (True, "bias of a linear layer"),
        "half": (False, "a single number"),
    }
    assert moved(onward.load(halved()), X, LABELS) == {"W", "b"}


def test_a_constant_is_unfrozen_only_on_purpose():
    model = onward.load(halved())
    assert moved(model.freeze().unfreeze(), X, LABELS) == {"W", "b"}
    assert moved(model.train_only("hal*"), X, LABELS) == {"half"}


positions = np.arange(4)[:, None] * 10_000.0 ** -(np.arange(3) / 3)


@pytest.mark.parametrize(
    ("nodes", "tensor", "role"),
    [
        ("y = Add(x, t)", normal(4, 6), "parameter"),
        ("y = Add(h, t)", np.zeros((1, 4, 6)), "parameter"),
        ("y = Mul(h, t)", np.ones(6), "parameter"),
        ("y = PRelu(h, t)", [0.25], "parameter"),
        ("y = MatMul(h, t)", np.eye(6), "parameter"),
        ("u = Transpose(t) y = MatMul(h, u)", normal(6, 6), "parameter"),
        ("u = Mul(w, t) y = MatMul(h, u)", np.tri(6), "constant"),
        ("u = Mul(w, t) y = MatMul(h, u)", 0.5, "constant"),
        ("y = Add(h, t)", np.where(np.tri(4, 6), 0, -np.inf), "constant"),
        ("y = Add(h, t)", np.concatenate([np.sin(positions), np.cos(positions)], 1), "constant"),
        ("y = Mul(h, t)", 10_000.0 ** -(np.arange(6) / 6), "constant"),
        ("u = Sub(x, t) y = MatMul(u, w)", normal(6), "constant"),
        ("y = Pow(h, t)", 2 + normal(6) / 9, "constant"),
        ("u = Greater(h, t) y = Where(u, h, x)", normal(6), "constant"),
        ("y = Identity(h)", normal(6), "constant"),
    ],
)
def test_role(nodes, tensor, role):
    model = model_from(
        f"g (float[1, 4, 6] x) => (float[1, 4, 6] y) {{ m = MatMul(x, w) h = Tanh(m) {nodes} }}",
        {"w": normal(6, 6, seed=1), "t": np.asarray(tensor, np.float32)},
    )
    assert roles(model)["t"] == role


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("body.weight", {"body.weight"}),
        ("body", {"body.weight", "body.bias"}),
        ("*.bias", {"body.bias", "fc.bias"}),
        ("second", {"fc.weight", "fc.bias"}),
    ],
)
def test_freezing_by_weight_layer_or_node(pattern, frozen):
    model = onward.load(dense())
    assert moved(model.freeze(pattern), X, LABELS) == model.state_dict().keys() - frozen
    assert moved(model.train_only(pattern), X, LABELS) == frozen


def test_a_renamed_weight_is_found_by_its_layer():
    original = model_from(
        """g (float[N, 6] x) => (float[N, 3] y) {
            ["/blocks/blocks.0/fc/MatMul"] h = MatMul(x, "onnx::MatMul_7")
            y = MatMul(h, out)
        }""",
        {"onnx::MatMul_7": normal(6, 6), "out": normal(6, 3)},
    )
    for pattern in ("blocks.0.*", "blocks.0.fc", "blocks.0.fc.*", "/blocks/*"):
        assert moved(onward.load(original).freeze(pattern), X, LABELS) == {"out"}


def test_a_pattern_that_matches_nothing_changes_nothing():
    model = onward.load(dense())
    for change in (model.freeze, model.train_only):
        with pytest.raises(onward.OnwardError, match=r"No weight or layer matches 'nope'.*body\.bias"):
            change("nope")
    assert len(moved(model, X, LABELS)) == 4


def test_filters_that_are_nearly_fourier_s_are_pointed_out_and_easy_to_freeze():
    angles = 2 * np.pi * np.arange(17)[:, None] * np.arange(32) / 32
    filters = (np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(32))[:, None].astype(np.float32)
    filters *= 1 + 0.03 * normal(34, 1, 32)  # as after some training
    text = "g (float[N, 1, 64] x) => (float[N, 2, 5] y) { h = Conv<strides = [8]>(x, stft) y = Conv(h, k) }"
    model = onward.load(model_from(text, {"stft": filters, "k": normal(2, 34, 1)}))
    (warning,) = onward.inspect(model).warnings
    assert "freeze('stft')" in warning
    assert moved(model.freeze("stft"), normal(2, 1, 64), normal(2, 2, 5), "mse", lr=1e-4) == {"k"}
    close(model.state_dict()["stft"], filters)
    learned = model_from(text, {"stft": normal(34, 1, 32), "k": normal(2, 34, 1)})
    assert onward.inspect(learned).warnings == []


def test_every_obstacle_is_listed_at_once():
    original = model_from(
        """g (float[N, 4] x) => (float[N, 4] a, float[N, 4] b, float[N, 1] c, float[N, 5] d) {
            h = MatMul(x, w)
            a = my.Foo(h)
            b = Bar(h)
            c = ai.onnx.ml.SVMRegressor<coefficients = [1.0, 2.0, 3.0, 4.0], rho = [0.0]>(h)
            [misfit] d = MatMul(h, wrong)
        }""",
        {"w": normal(4, 4), "wrong": normal(5, 5)},
        domains='"my" : 1, "ai.onnx.ml" : 1',
    )
    report = onward.inspect(original)
    assert not report.trainable
    for culprit in ("my.Foo", "Bar", "no gradient for ai.onnx.ml.SVMRegressor", "misfit"):
        assert culprit in " ".join(report.obstacles)
    assert onward.inspect(original, outputs="h").trainable


def test_an_output_without_a_gradient_is_an_obstacle():
    text = "g (float[N, 6] x) => (int64[N, 1] y) { h = MatMul(x, w) y = ArgMax<axis = 1>(h) }"
    (obstacle,) = onward.inspect(model_from(text, {"w": normal(6, 3)})).obstacles
    assert "outputs=" in obstacle


def test_quantisation_on_the_way_of_a_gradient_is_no_obstacle():
    text = """g (float[N, 6] x) => (float[N, 6] y) {
        h = MatMul(x, w) [round] q = QuantizeLinear(SOURCE, step)
        d = DequantizeLinear(q, step) y = Add(h, d) }"""
    weights = {"w": normal(6, 6), "step": np.float32(0.1)}
    assert onward.inspect(model_from(text.replace("SOURCE", "h"), weights)).warnings == []
    assert onward.inspect(model_from(text.replace("SOURCE", "x"), weights)).warnings == []


def test_a_large_constant_trains_if_it_is_unfrozen_after_a_call():
    model = onward.load(
        model_from(
            "g (float[N, 20000] x) => (float[N, 3] y) { h = Sub(x, mean) y = MatMul(h, w) }",
            {"mean": normal(20000), "w": normal(20000, 3) / 100},
        )
    )
    x = normal(2, 20000)
    model(x)
    assert moved(model.unfreeze("mean"), x, np.array([0, 1])) == {"mean", "w"}
