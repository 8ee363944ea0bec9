"""Weights that are packed in blocks: they give ONNX Runtime's numbers, and stay packed while frozen."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onward
from onward import optim
from tests.graphs import peak_bytes

RNG = np.random.default_rng(0)


def file_of(nodes, stored, x):
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    ports = [helper.make_tensor_value_info("x", code, ["N", *x.shape[1:]])]
    tensors = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "packed", ports, [helper.make_tensor_value_info("y", 1, None)], tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def stock(file, x):
    session = onnxruntime.InferenceSession(file.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


def random_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def floats(*shape, scale=1.0):
    return (RNG.standard_normal(shape) * scale).astype(np.float32)


def nbits(x, y, inputs, outputs, bits=4, size=32, zeros=None, bias=False):
    blocks = -(-inputs // size)
    stored = {f"{y}_q": random_bytes(outputs, blocks, size * bits // 8)}
    stored[f"{y}_s"] = floats(outputs * blocks, scale=0.3 / 2**bits)
    if zeros:
        packed = random_bytes(outputs * -(-blocks * bits // 8))
        stored[f"{y}_z"] = packed if zeros == "packed" else floats(outputs, blocks) + 2 ** (bits - 1)
    if bias:
        stored[f"{y}_b"] = floats(outputs)
    names = [x, *(name if name in stored else "" for name in (f"{y}_{part}" for part in "qszgb"))]
    attrs = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
    return helper.make_node("MatMulNBits", names, [y], domain="com.microsoft", **attrs), stored


@pytest.mark.parametrize(
    ("bits", "size", "inputs", "zeros"),
    [
        (2, 16, 80, "packed"),
        (4, 32, 70, None),
        (4, 16, 48, "packed"),
        (4, 64, 64, "float"),
        (8, 128, 130, None),
    ],
)
def test_matmul_gives_the_numbers_of_onnx_runtime(bits, size, inputs, zeros):
    node, stored = nbits("x", "y", inputs, 5, bits, size, zeros, bias=zeros is None)
    file = file_of([node], stored, x := floats(2, 3, inputs))
    np.testing.assert_allclose(onward.load(file)(x), stock(file, x), atol=1e-5)


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
def test_columns_may_take_the_scales_of_any_block(zeros):
    node, stored = nbits("x", "y", 96, 5, zeros=zeros)
    node.input[4], stored["groups"] = "groups", RNG.permutation(96).astype(np.int32) // 32
    file = file_of([node], stored, x := floats(2, 96))
    expected = stock(file, x)
    if zeros == "packed":  # beside groups, ONNX Runtime's kernel takes 8 for each of them
        scales, points = (stored[name].reshape(5, -1) for name in node.input[2:4])
        points = np.stack([points & 15, points >> 4], -1).reshape(5, -1)[:, :3]
        expected += x @ ((8.0 - points) * scales)[:, stored["groups"]].T
    np.testing.assert_allclose(onward.load(file)(x), expected, atol=1e-5)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "axes"),
    [
        *(("u1", bits, (0, 1)) for bits in (2, 4, 8)),
        *((ml_dtypes.int4, 4, axes) for axes in [(0, 1), (1, 1)]),
        (ml_dtypes.uint4, 4, (1, 0)),
    ],
)
def test_gather_gives_the_numbers_of_onnx_runtime(dtype, bits, axes, with_zeros):
    per_byte = 8 // bits if dtype == "u1" else 1
    blocks = (40, 3) if axes[1] else (3, 40)
    stored = {"q": random_bytes(40, 40 // per_byte).astype(dtype), "s": floats(*blocks)}
    if with_zeros:
        stored["z"] = random_bytes(blocks[0], -(-blocks[1] // per_byte)).astype(dtype)
    attrs = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    names = ["q", "x", *list(stored)[1:]]
    node = helper.make_node("GatherBlockQuantized", names, ["y"], domain="com.microsoft", **attrs)
    file = file_of([node], stored, x := np.array([[0, 39, -2], [17, 17, 5]]))
    np.testing.assert_allclose(onward.load(file)(x), stock(file, x), atol=1e-5)


def sandwich(width, layers):
    """Packed layers between two float ones."""
    nodes, stored = [helper.make_node("MatMul", ["x", "first"], ["h0"])], {"first": floats(8, width)}
    for i in range(layers):
        node, weights = nbits(f"h{i}", f"h{i + 1}", width, width, zeros="packed" if i % 2 else None)
        nodes, stored = [*nodes, node], stored | weights
    nodes.append(helper.make_node("MatMul", [f"h{layers}", "last"], ["y"]))
    return file_of(nodes, stored | {"last": floats(width, 3, scale=0.01)}, floats(1, 8))


@pytest.mark.parametrize("graph", [True, False])
def test_the_gradient_passes_through_a_frozen_layer(graph):
    file, x = sandwich(64, 1), floats(4, 8)
    model = onward.load(file).train_only("first")
    before = model.state_dict()
    onward.Trainer(model, lambda y, _: y.sum(), optim.SGD(1.0), graph=graph).step(x)
    file.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.eye(64, dtype="f4"), "first"))
    file.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 64
    expected = np.outer(x.sum(0), stock(file, np.eye(64, dtype="f4")).sum(1))
    np.testing.assert_allclose(before["first"] - model.state_dict()["first"], expected, atol=1e-5)


def test_frozen_weights_stay_packed():
    width = 512
    trainer = onward.Trainer(onward.load(sandwich(width, 8)).train_only("first"), "mse", optim.SGD(0.01))
    trainer.step(floats(4, 8), floats(4, 3))
    (compiled,) = trainer._stepper.jit.cache.values()
    graph, held = compiled.program.stages[0].graph, compiled.program.variables.values()
    assert sum(v.is_view and v.host.nbytes == width**2 // 2 for v in held) == 8
    assert max(v.host.nbytes for v in held) == width**2 // 2
    assert max(x.nbytes for node in graph.nodes for x in node.operands if x.static) < width**2 // 2
    assert peak_bytes(graph) < 3 * 4 * width**2
