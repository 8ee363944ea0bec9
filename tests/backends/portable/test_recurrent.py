import numpy as np
import pytest

from onward import ir, passes
from onward.backends import PORTABLE, STANDARD
from onward.backends.cuda import Cuda
from onward.ir.ops.recurrent import GATES
from onward.ir.ort import run_once

CUDA = Cuda()


def layer(op, steps=4, *, dtype=np.float32, trained=True, **attrs):
    """The graph of both directions with lengths, and its feeds."""
    rng, rows = np.random.default_rng(0), 5 * GATES[op]
    shapes = {"x": (steps, 3, 2), "w": (2, rows, 2), "r": (2, rows, 5), "b": (2, 2 * rows), "h": (2, 3, 5)}
    feeds = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    feeds["lengths"] = np.array([steps, 0, 2], np.int32)
    inputs = {name: ir.placeholder(ir.type_of(array)) for name, array in feeds.items()}
    x, w, r, b, h, lengths = inputs.values()
    attrs |= {"hidden_size": 5, "direction": "bidirectional"}
    y, last = ir.emit(op, [x, w, r, b, lengths, h], attrs, outputs=2)
    outputs = passes.prepare(ir.Graph(inputs, {"y": y, "last": last})).outputs
    if trained:
        found = passes.gradients({value: ir.op.Sin(value) for value in outputs.values()}, [x, w, r, b, h])
        outputs |= {f"gradient{i}": g for i, g in enumerate(found)}
    return ir.Graph(inputs, outputs), feeds


def ops(graph, target=STANDARD):
    return [node.op for node in target.finish(graph).nodes]


def run(graph, feeds, target=STANDARD):
    return run_once(ir.to_proto(target.finish(graph)), feeds)


@pytest.mark.parametrize("op", GATES)
def test_each_direction_takes_one_sweep_each_way_whatever_the_length(op):
    short, long = ops(layer(op, 4)[0]), ops(layer(op, 400)[0])
    assert short.count("Scan") == long.count("Scan") == 4 and op not in short
    assert len(long) <= len(short) + 6  # long constants are left unfolded


def test_a_time_step_of_an_lstm_does_one_product():
    for node in PORTABLE.finish(layer("LSTM")[0]).nodes:
        if node.op == "Scan":
            body = [inner.op for inner in node.attrs["body"].nodes]
            assert body.count("Gemm") + body.count("MatMul") == 1 and len(body) <= 13


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["Tanh", "LeakyRelu"], "activation_alpha": [0.0, 0.3]}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
        ("GRU", {"activations": ["HardSigmoid", "Softplus", "Softsign", "ThresholdedRelu"]}),
        ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "ScaledTanh", "Elu"] * 2}),
    ],
)
def test_a_layer_without_gradient_keeps_the_runtimes_kernel(op, attrs):
    frozen, feeds = layer(op, trained=False, **attrs)
    assert op in ops(frozen) and "Scan" not in ops(frozen)
    for actual, wanted in zip(run(frozen, feeds), run(*layer(op, **attrs)), strict=False):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float16, 2e-2)])
@pytest.mark.parametrize("trained", [True, False])
def test_other_precisions(dtype, tolerance, trained):
    found = run(*layer("LSTM", dtype=dtype, trained=trained))
    for actual, wanted in zip(found, run(*layer("LSTM")), strict=False):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, wanted, atol=tolerance)


@pytest.mark.parametrize("op", GATES)
def test_cuda_unrolls_short_sequences_to_the_same_numbers(op):
    graph, feeds = layer(op)
    assert "Scan" not in ops(graph, CUDA)
    for actual, wanted in zip(run(graph, feeds, CUDA), run(graph, feeds), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_cuda_leaves_long_sequences_to_a_scan_or_to_cudnn():
    assert "Scan" in ops(layer("LSTM", 400)[0], CUDA)
    assert "LSTM" in ops(layer("LSTM", 400, trained=False)[0], CUDA)
    assert "GRU" not in ops(layer("GRU", 400, trained=False)[0], CUDA)  # cuDNN resets after the product
