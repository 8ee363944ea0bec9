"""Files with RNN, GRU and LSTM, against ONNX Runtime's own kernels."""

import numpy as np
import onnx
import pytest

import onward
from onward.errors import ModelError, ShapeError, UnsupportedError
from onward.ir.ops.recurrent import GATES
from onward.ir.ort import run_once
from tests.ir.reading.runtime_oracle import Fed, assert_node_agrees, one_node, outputs_and_gradients, read
from tests.passes.autodiff.sample import uniform

LENGTHS = Fed([3, 1], np.int32)


def operands(op, directions=1, lengths=None):
    rows, state = 5 * GATES[op], (directions, 2, 5)
    weights = [uniform((directions, *shape), -0.6, 0.6) for shape in ((rows, 4), (rows, 5), (2 * rows,))]
    cell = [state, uniform((directions, 15), -0.5, 0.5)] if op == "LSTM" else []
    return [(3, 2, 4), *weights, lengths, state, *cell]


@pytest.mark.parametrize("opset", [7, 14, 22])
@pytest.mark.parametrize("op", GATES)
def test_both_directions_with_lengths(op, opset):
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 2 + (op == "LSTM")}
    assert_node_agrees(op, operands(op, 2, LENGTHS), opset=opset, **options)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"outputs": [2]}),
        ("LSTM", {"outputs": [0, 2], "direction": "reverse", "input_forget": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"activations": ["hardsigmoid", "Elu", "Affine"], "activation_alpha": [0.1, 0.7, 0.5]}),
        ("GRU", {"outputs": [1], "clip": 0.5, "linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "LeakyRelu"]}),
        ("RNN", {"activations": ["ScaledTanh"], "activation_alpha": [2.0], "activation_beta": [0.5]}),
    ],
)
def test_attributes_mean_what_they_do_in_the_runtime(op, options):
    assert_node_agrees(op, operands(op), step=1e-3, hidden_size=5, **options)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout(op):
    x, w, r, b, _, *states = operands(op)[:7]
    given = [(2, 3, 4), w, r, b, None, *[(2, 1, 5)] * len(states)]
    model, feeds, wrt = one_node(op, given, outputs=2, hidden_size=5, layout=1)
    found = outputs_and_gradients(read(model, feeds), feeds, wrt)[0]

    time_first = {name: x.swapaxes(0, 1) if name in ("x0", "x5", "x6") else x for name, x in feeds.items()}
    plain, *_ = one_node(op, [x, w, r, b, None, *states], outputs=2, hidden_size=5)
    y, h = run_once(plain, {name: np.ascontiguousarray(x) for name, x in time_first.items()})
    np.testing.assert_allclose(found[0], y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(found[1], h.swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_padding_adds_no_gradient(direction):
    model, feeds, wrt = one_node(
        "GRU", operands("GRU", 1, LENGTHS), outputs=2, hidden_size=5, direction=direction
    )
    _, _, clean = outputs_and_gradients(read(model, feeds), feeds, wrt)
    assert not clean[0][1:, 1].any() and clean[0][0].all()
    feeds["x0"][1:, 1] = np.nan
    for actual, wanted in zip(outputs_and_gradients(read(model, feeds), feeds, wrt)[2], clean, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({0: (3, 2, 7)}, {}, ShapeError, r"needs W to be \[1, 15, 7\]"),
        ({5: (1, 1, 5)}, {}, ShapeError, "needs initial_h"),
        ({0: (3, 4)}, {}, ShapeError, "three axes"),
        ({}, {"activations": ["Sigmoid", "Gelu"]}, UnsupportedError, "no activation 'Gelu'"),
        ({}, {"activations": ["Sigmoid"]}, ModelError, "needs 2 activations"),
        ({}, {"direction": "sideways"}, ModelError, "'sideways'"),
    ],
)
def test_a_malformed_node_is_named(change, options, error, message):
    given = [change.get(i, operand) for i, operand in enumerate(operands("GRU"))]
    model, feeds, _ = one_node("GRU", given, hidden_size=5, **options)
    with pytest.raises(error, match=message):
        read(model, feeds)


@pytest.mark.parametrize(
    ("file", "x", "weight"),
    [
        ("keras_lstm_squats.onnx", uniform((3, 8, 392), -0.3, 0.3), "R0__40"),
        ("tract_bidi_lstm.onnx", np.frombuffer(b"a few wordsand another", np.uint8).reshape(2, 11), "191"),
    ],
    ids=["keras", "pytorch"],
)
def test_real_files_differentiate(shared, file, x, weight):
    model = onnx.load(shared(f"onnx/{file}"))
    feeds = {model.graph.input[0].name: x}
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == weight)
    backward = onward.grad(model, [weight], shapes=dict.fromkeys(feeds, x.shape))
    start = onnx.numpy_helper.to_array(tensor)
    g = uniform(run_once(model, feeds)[0].shape, -1, 1)
    (gradient,) = run_once(backward, feeds | {f"grad_{model.graph.output[0].name}": g})

    def projected(distance):
        moved = start + distance * gradient / np.linalg.norm(gradient)
        tensor.CopyFrom(onnx.numpy_helper.from_array(moved, weight))
        return np.sum(run_once(model, feeds)[0] * g, dtype=float)

    assert (projected(0.01) - projected(-0.01)) / 0.02 == pytest.approx(np.linalg.norm(gradient), rel=0.01)
