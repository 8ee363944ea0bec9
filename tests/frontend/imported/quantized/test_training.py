"""Files from ONNX Runtime's quantiser train as floats, and go back as they came."""

import numpy as np
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType

import onward
from tests.frontend.imported.files_and_runs import (
    close,
    exported,
    initializers,
    model_from,
    normal,
    run,
    train,
)
from tests.frontend.imported.quantized.files import attending, convolutional, quantized, recurrent, textual

# With all 8 bits, ONNX Runtime's sums saturate on processors without VNNI.
NARROW = {"reduce_range": True}
OPERATORS = NARROW | {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
BOTH = {"op_types_to_quantize": ("MatMul", "Gather")}
FORMS = {
    "qdq": (convolutional, "static", {}),
    "qdq per channel": (convolutional, "static", {"per_channel": True}),
    "qdq of 16 bits": (convolutional, "static", {"activation_type": QuantType.QInt16}),
    "qdq text": (textual, "static", {}),
    "operators": (convolutional, "static", OPERATORS),
    "operators per channel": (convolutional, "static", OPERATORS | {"per_channel": True}),
    "dynamic conv": (convolutional, "dynamic", {"weight_type": QuantType.QUInt8}),
    "dynamic text": (textual, "dynamic", NARROW | {"per_channel": True}),
    "dynamic lstm": (recurrent, "dynamic", NARROW),
    "dynamic lstm per channel": (recurrent, "dynamic", NARROW | {"per_channel": True}),
    "dynamic attention": (attending, "dynamic", NARROW),
    "4 bits": (textual, "nbits", BOTH | {"is_symmetric": True}),
    "4 bits with zero points": (textual, "nbits", BOTH | {"is_symmetric": False}),
    "4 bits as qdq": (textual, "nbits", {"quant_format": QuantFormat.QDQ}),
}
LABELS = np.arange(32) % 3


@pytest.fixture(params=FORMS)
def file(request, tmp_path):
    network, how, options = FORMS[request.param]
    return quantized(tmp_path, network, how, **options)


def loss_in_onnx_runtime(model, x):
    return torch.nn.functional.cross_entropy(torch.tensor(run(model, x)[0]), torch.tensor(LABELS)).item()


def assert_alike(found, expected):
    """A sum that rounds the other way moves a few results by a step of their grid."""
    errors = np.abs(found - expected) / np.ptp(expected)
    assert errors.max() < 0.03
    assert errors.mean() < 0.005


def test_it_answers_as_onnx_runtime_and_goes_back_unchanged(file, tmp_path):
    proto, x = file
    model = onward.load(proto)
    assert_alike(model(x), run(proto, x)[0])
    assert onward.inspect(model).trainable
    (loss,) = train(model, x, LABELS, lr=0)
    assert loss == pytest.approx(loss_in_onnx_runtime(proto, x), rel=0.01)
    np.testing.assert_equal(initializers(exported(model, tmp_path)), initializers(proto))


def test_every_layer_trains_and_the_file_keeps_its_graph(file, tmp_path):
    proto, x = file
    model = onward.load(proto)
    trainer = onward.Trainer(model, "cross_entropy", onward.optim.Adam(0.01))
    for _ in range(40):
        trainer.step(x, LABELS)
    trained = exported(model, tmp_path)
    assert [node.op_type for node in trained.graph.node] == [node.op_type for node in proto.graph.node]
    before, after = initializers(proto), initializers(trained)
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    grids = {name for name in before if "scale" in name or "zero" in name or name.endswith("_zp")}
    assert changed.isdisjoint(grids)
    assert changed >= {name for name, array in before.items() if array.ndim > 1} - grids
    assert loss_in_onnx_runtime(trained, x) < 0.8 * loss_in_onnx_runtime(proto, x)
    assert_alike(model(x), run(trained, x)[0])


def test_a_new_head_and_adapters_train(file, tmp_path):
    proto, x = file
    model = onward.load(proto).new_head(4)
    assert dict(model.named_parameters()).keys() != dict(onward.load(proto).named_parameters()).keys()
    first = loss_in_onnx_runtime(exported(model, tmp_path), x)
    onward.Trainer(model.add_lora(2), "cross_entropy", onward.optim.Adam(0.02)).fit(
        (x, LABELS), 30, verbose=False
    )
    trained = exported(model, tmp_path)
    assert loss_in_onnx_runtime(trained, x) < 0.9 * first
    assert_alike(model(x), run(trained, x)[0])
    assert run(trained, x)[0].shape == (32, 4)


@pytest.mark.parametrize("kind", [0, 1])
def test_gradients_pass_through_the_tables_of_bitsandbytes(tmp_path, kind):
    proto, x = quantized(tmp_path, textual, "bnb4", quant_type=kind)
    model = onward.load(proto)
    close(model(x), run(proto, x)[0])
    table = model.state_dict()["table"]
    train(model, x, LABELS)
    assert not np.array_equal(model.state_dict()["table"], table)


def test_fake_quantisation_follows_pytorch():
    weights = {"w": normal(6, 5), "v": normal(5, 3), "zero": np.array(3, np.uint8), "step": np.float32(0.02)}
    weights |= {"steps": np.full(5, 0.01, np.float32), "zeros": np.zeros(5, np.int8)}
    text = """g (float[N, 6] x) => (float[N, 3] y) {
        q = QuantizeLinear(w, steps, zeros)  d = DequantizeLinear(q, steps, zeros)  h = MatMul(x, d)
        r = QuantizeLinear(h, step, zero)  e = DequantizeLinear(r, step, zero)  y = MatMul(e, v)
    }"""
    model, x = onward.load(model_from(text, weights)), normal(32, 6)
    w, v = (torch.tensor(weights[name], requires_grad=True) for name in "wv")
    optimizer = torch.optim.SGD([w, v], 0.1)
    for _ in range(3):
        d = torch.fake_quantize_per_channel_affine(
            w, torch.full([5], 0.01), torch.zeros(5).int(), 1, -128, 127
        )
        y = torch.fake_quantize_per_tensor_affine(torch.tensor(x) @ d, 0.02, 3, 0, 255) @ v
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(y, torch.tensor(LABELS)).backward()
        optimizer.step()
    train(model, x, LABELS, steps=3)
    close(model.state_dict()["w"], w.detach())
    close(model.state_dict()["v"], v.detach())


def test_the_recipe_moves_integers_by_small_updates_and_a_resumed_run_agrees(tmp_path):
    proto, x = quantized(tmp_path, textual, "dynamic", reduce_range=True)

    def tuned(folder, *callbacks):
        model = onward.load(proto)
        trainer = onward.Trainer(model, "cross_entropy", onward.optim.FineTune(lr=0.01))
        trainer.fit((x, LABELS), 3, 8, out=folder, resume=True, callbacks=callbacks, verbose=False)
        return initializers(exported(model, tmp_path))

    whole = tuned(tmp_path / "whole")
    assert 0 < (whole["w1_quantized"] != initializers(proto)["w1_quantized"]).mean() < 0.5
    tuned(tmp_path / "parts", lambda event: event.step == 5 and event.stop())
    np.testing.assert_equal(tuned(tmp_path / "parts"), whole)


def test_weights_that_were_saved_without_the_quantised_ones_load(tmp_path):
    model = onward.load(quantized(tmp_path, textual, "dynamic")[0])
    model.load_state_dict({"b1": np.ones(32, np.float32)})
    assert (model.state_dict()["b1"] == 1).all()
