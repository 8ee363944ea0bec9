"""Quantised files: scales and zero points are constant, and a refusal names the quantisation."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onward
from tests.frontend.imported.files_and_runs import dense, model_from, moved, normal, roles, train
from tests.frontend.imported.quantized.files import Calibration

X, LABELS = normal(4, 6), np.array([0, 1, 2, 0])


def quantized(folder, how, model=None, **options):
    onnx.save(model or dense(), folder / "float.onnx")
    calibration = [Calibration([{"x": X}])] if how == "static" else []
    getattr(quantization, f"quantize_{how}")(
        folder / "float.onnx", folder / "q.onnx", *calibration, **options
    )
    return folder / "q.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
def test_after_dynamic_quantisation_weights_and_biases_train(tmp_path, per_channel):
    model = onward.load(quantized(tmp_path, "dynamic", per_channel=per_channel))
    names = {"body.bias", "fc.bias", *(f"{layer}.weight_Transposed_quantized" for layer in ("body", "fc"))}
    assert set(dict(model.named_parameters())) == names
    losses = train(model, X, LABELS, steps=8)
    assert losses == sorted(losses, reverse=True)
    assert moved(model, X, LABELS) == names
    assert moved(model.freeze().unfreeze("body.bias"), X, LABELS) == {"body.bias"}


def test_after_static_quantisation_a_new_head_replaces_the_old(tmp_path):
    model = onward.load(quantized(tmp_path, "static"))
    assert onward.inspect(model).trainable
    names = {name.partition("_")[0] for name in moved(model.new_head(4), X, LABELS)}
    assert names == {"body.weight", "body.bias", "fc.weight", "fc.bias"}
    assert model(X).shape == (4, 4)


def test_integers_in_plain_arithmetic_are_named_as_the_cause():
    text = (
        "g (float[N, 6] x) => (float[N, 6] y) { c = Cast<to = 1>(codes) u = Mul(c, step) y = MatMul(x, u) }"
    )
    model = onward.load(
        model_from(text, {"codes": (normal(6, 6) * 40).astype(np.int8), "step": np.float32(0.1)})
    )
    (obstacle,) = onward.inspect(model).obstacles
    assert obstacle.startswith("The model is quantised")
    for attempt in (lambda: train(model, X, LABELS), lambda: model.add_lora(1)):
        with pytest.raises(onward.OnwardError, match="The model is quantised") as refusal:
            attempt()
        assert "Unfreeze" not in str(refusal.value)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Cast<to = 1>(codes) d = Sub(c, weight_zero) u = Mul(d, weight_scale) m = MatMul(x, u)",
        """h = MatMul(x, w) a = Div(h, weight_scale) b = Round(a) c = Add(b, weight_zero)
        d = Sub(c, weight_zero) m = Mul(d, weight_scale)""",
    ],
)
def test_quantisation_in_plain_arithmetic(nodes):
    weights = {"codes": (normal(6, 6) * 40).astype(np.int8), "w": normal(6, 6), "bias": normal(6)}
    weights |= {"weight_scale": np.abs(normal(6)), "weight_zero": np.full(6, 3, np.float32)}
    found = roles(model_from(f"g (float[N, 6] x) => (float[N, 6] y) {{ {nodes} y = Add(m, bias) }}", weights))
    assert [found[name] for name in ("weight_scale", "weight_zero", "bias")] == ["constant"] * 2 + [
        "parameter"
    ]
