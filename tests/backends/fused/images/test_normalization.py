import numpy as np
import pytest

from onward import passes
from onward.ir import op
from onward.ir.ops.normalization import group_standardize, per_channel, training_batch_norm
from onward.ir.types import BFLOAT16
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED, assert_agrees


def with_gradients(forward, prepare=passes.prepare):
    """`forward` has the cotangent of its first output as its last input, `g`."""
    graph = prepare(forward)
    *inputs, g = graph.inputs.values()
    gradients = passes.gradients({graph.outputs["y0"]: g}, inputs)
    return type(graph)(graph.inputs, graph.outputs | {f"d{i}": d for i, d in enumerate(gradients)})


def layer_arrays(shape, **more):
    vector = shape[1:2]
    return cpu.normal(np.random.default_rng(0), x=shape, scale=vector, bias=vector, **more, g=shape)


@pytest.mark.parametrize("shape", [(70, 3), (3, 5, 7), (3, 8, 5, 6), (2, 3, 2, 3, 4), (2, 4, 1, 1)], ids=str)
@pytest.mark.parametrize("tail", ["none", "relu", "residual"])
def test_batch_norm_agrees_with_the_portable_target(shape, tail):
    arrays = layer_arrays(shape, **{"residual": shape} if tail == "residual" else {})
    forward = cpu.graph_for(
        lambda *inputs: training_batch_norm(*inputs[:-1], epsilon=1e-2, relu=tail != "none"), arrays
    )
    assert not cpu.standard_ops(assert_agrees(with_gradients(forward), arrays))


def variances(x):
    arrays = {"x": x, "ones": np.ones(x.shape[1], np.float32)}
    graph = cpu.graph_for(lambda x, ones: training_batch_norm(x, ones, ones, epsilon=0)[2], arrays)
    return run(FUSED.finish(graph), arrays)["y0"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16], ids=["fp32", "fp16", "bf16"])
def test_a_large_mean_leaves_the_variance_its_digits(dtype):
    mean = 1e5 if dtype == np.float32 else 200
    x = (mean + np.random.default_rng(0).standard_normal((8, 4, 9, 9))).astype(dtype)
    np.testing.assert_allclose(variances(x), x.astype(np.float64).var((0, 2, 3)), rtol=5e-6)


def test_no_single_outlier_spoils_the_variance():
    """Each channel has it in another row."""
    x = (1000.1 + 77.7 * np.eye(256)).astype(np.float32)
    np.testing.assert_allclose(variances(x), x.astype(np.float64).var(0), rtol=1e-6)


def test_inference_batch_norm_agrees_with_the_portable_target():
    arrays = layer_arrays((2, 5, 3, 4), mean=(5,), root=(5,))
    forward = cpu.graph_for(lambda *v: op.BatchNormalization(*v[:4], v[4] * v[4] + 1), arrays)
    assert not cpu.standard_ops(assert_agrees(with_gradients(forward), arrays))


@pytest.mark.parametrize(
    ("shape", "groups", "mean"),
    [
        ((2, 6, 5, 4), 3, 0),
        ((3, 4, 9, 9), 4, 0),
        ((2, 4, 70), 1, 0),
        ((1, 4, 2, 3, 2), 2, 0),
        ((2, 4, 6, 6), 2, 300),
    ],
    ids=str,
)
def test_group_norm_agrees_with_the_portable_target(shape, groups, mean):
    def layer(x, scale, bias, g):
        return group_standardize(x, groups, 1e-3) * per_channel(scale, x) + per_channel(bias, x)

    arrays = layer_arrays(shape)
    arrays["x"] += mean + np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    expected = cpu.run(FUSED.without_kernels().finish(with_gradients(cpu.graph_for(layer, wide))), wide)
    graph = with_gradients(cpu.graph_for(layer, arrays), lambda g: FUSED.fuse_forward(passes.prepare(g)))
    assert not any("LayerNorm" in node.op for node in graph.nodes)
    # The mean itself is rounded to float32.
    tolerance = 1e-5 + mean * 2**-22
    for name, found in run(FUSED.finish(graph), arrays).items():
        np.testing.assert_allclose(
            found, expected[name], atol=tolerance * abs(expected[name]).max(), err_msg=name
        )
