"""Checks a model, as Onward reads it, against ONNX Runtime running the original: in value and in gradient."""

import numpy as np
import onnx_ir
from onnx import helper, numpy_helper

from onward import ir, passes
from onward.backends import STANDARD
from onward.ir.ort import open_session, plain_options, run_once
from onward.ir.reading import Reader
from tests.passes.autodiff.sample import Fixed


class Fed:
    """An operand that comes at run time, but is not differentiated."""

    def __init__(self, elements, dtype=None):
        self.array = np.asarray(elements, dtype)


def model_of(nodes, feeds, outputs, initializers=(), opset=21):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "model", inputs, declared, initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_node(op, operands, outputs=1, opset=21, **attrs):
    """The model, its feeds and the names to differentiate.

    An operand is a shape (random floats), a float array, `Fed`, `Fixed`, an integer literal or None.
    `outputs` is a count or the positions of those that the node has.
    """
    rng = np.random.default_rng(0)
    feeds, wrt, initializers = {}, [], []
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    for name, operand in zip(names, operands, strict=True):
        given = rng.standard_normal(operand).astype(np.float32) if isinstance(operand, tuple) else operand
        if isinstance(given, Fed):
            feeds[name] = given.array
        elif isinstance(given, np.ndarray) and given.dtype.kind == "f":
            feeds[name] = given
            wrt.append(name)
        elif given is not None:
            initializers.append(
                numpy_helper.from_array(given.array if isinstance(given, Fixed) else np.array(given), name)
            )
    positions = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{i}" if i in positions else "" for i in range(max(positions) + 1)]
    domain, _, op_type = op.rpartition(".")
    node = helper.make_node(op_type, names, results, domain=domain, **attrs)
    return model_of([node], feeds, filter(None, results), initializers, opset), feeds, wrt


def read(model, feeds, declared=None):
    """`declared` holds arrays whose shapes the outputs are stated to have."""
    source = onnx_ir.from_proto(model)
    for output, array in zip(source.graph.outputs, declared or (), strict=False):
        output.type = onnx_ir.TensorType(onnx_ir.DataType.from_numpy(array.dtype))
        output.shape = onnx_ir.Shape(array.shape)
    values = {value: ir.placeholder(ir.type_of(feeds[value.name])) for value in source.graph.inputs}
    inputs = {key.name: value for key, value in values.items()}
    outputs = Reader(source.opset_imports, values, trust_shapes=True).read(source.graph)
    return passes.prepare(ir.Graph(inputs, {f"output{i}": y for i, y in enumerate(outputs)}))


def outputs_and_gradients(forward, feeds, wrt):
    """The outputs, the random cotangents by position, and the gradients."""
    rng = np.random.default_rng(1)
    outputs = list(forward.outputs.values())
    cotangents = {
        i: rng.standard_normal(y.shape).astype(y.dtype) for i, y in enumerate(outputs) if y.is_float
    }
    inputs = [forward.inputs[name] for name in wrt]
    found = passes.gradients([(outputs[i], ir.constant(g)) for i, g in cotangents.items()], inputs)
    results = {f"d{i}": ir.full(x.type, 0) if found[i] is None else found[i] for i, x in enumerate(inputs)}
    graph = STANDARD.finish(ir.Graph(forward.inputs, forward.outputs | results))
    arrays = run_once(ir.to_proto(graph), feeds)
    return arrays[: len(outputs)], cotangents, arrays[len(outputs) :]


def assert_agrees(model, feeds, wrt, *, original=None, step=1e-2):
    """`original` stands in for a model that has no CPU kernel. `step` is that of the central differences."""
    session = open_session(original or model, plain_options(threads=1))
    expected = session.run(None, feeds)
    outputs, cotangents, gradients = outputs_and_gradients(read(model, feeds, expected), feeds, wrt)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)

    def projected(name, shift):
        results = session.run(None, feeds | {name: feeds[name] + shift})
        return sum(
            np.sum(np.where(abs(results[i]) < 1e30, results[i], 0) * g, dtype=float)
            for i, g in cotangents.items()
        )

    rng = np.random.default_rng(2)
    for name, gradient in zip(wrt, gradients, strict=True):
        direction = rng.uniform(-1, 1, gradient.shape).astype(np.float32)
        slope = (projected(name, step * direction) - projected(name, -step * direction)) / (2 * step)
        terms = gradient * direction
        np.testing.assert_allclose(
            terms.sum(), slope, atol=5e-3 * max(np.linalg.norm(terms), 1), err_msg=name
        )


def assert_node_agrees(op, operands, step=1e-2, **options):
    assert_agrees(*one_node(op, operands, **options), step=step)
