"""The CUDA form of a step is checked for its dtypes, and run by ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onward import ir, passes
from onward.backends import PORTABLE
from onward.backends.cuda import Cuda
from onward.backends.cuda.fused import FusedCuda
from onward.ir import op
from onward.ir.ops.normalization import BATCH_NORM, BATCH_NORM_GRADIENT, training_batch_norm
from onward.ir.ort import run_once
from onward.ir.schema import IR_VERSION, OPSET
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from onward.passes import precision

CPU, CUDA, FUSED = PORTABLE, Cuda(), FusedCuda()
LOW = pytest.mark.parametrize("low", [BFLOAT16, FLOAT16], ids=str)
PRODUCTS = ("Conv", "Gemm", "MatMul", "com.microsoft.FusedMatMul")


def residual_block(x, stem, first, shortcut, bias, scale, head):
    def normalised(x, weight, *bias):
        return training_batch_norm(
            op.Conv(x, weight, *bias, auto_pad="SAME_UPPER"), scale, scale, epsilon=1e-5
        )[0]

    x = op.MaxPool(op.Relu(normalised(x, stem, bias)), kernel_shape=[2, 2], strides=[2, 2])
    x = op.Relu(normalised(x, first) + normalised(x, shortcut))
    return op.LogSoftmax(op.Gemm(x.mean([2, 3]), head))


def attention_block(x, query, key, bias, scale):
    h = op.LayerNormalization(x, scale, bias)
    scores = (h @ query + bias) @ (h @ key).mT * 0.25 + np.triu(np.full((5, 5), -1e9, np.float32), 1)
    return x + op.Gelu(op.Relu(op.Softmax(scores) @ h) @ key)


def gated_block(x, first, second, scale):
    x = training_batch_norm(op.Conv(x, first), scale, scale, epsilon=1e-5)[0]
    return op.Conv(x * op.Clip(x + 3, 0, 6) / 6, second).mean([2, 3]) @ second.mean([2, 3])


def frozen_block(x, first, second, scale, mean):
    h = op.BatchNormalization(op.Conv(x, first), scale, scale, mean, mean * mean + 1)
    return op.Conv(op.AveragePool(h + op.Conv(h, second), kernel_shape=[2, 2]), second)


def normalised_block(x, first, second, scale):
    for weight in (first, second):
        x = x + op.Tanh(op.LayerNormalization(x, scale) @ weight)
    return op.LayerNormalization(x, scale)


def selecting_block(x, weight, scale, floor):
    """These gradients compare results with operands, so both must be rounded alike."""
    h = op.Conv(x, weight)
    y = training_batch_norm(h, scale, scale, epsilon=1e-5)[0]
    pooled = op.MaxPool(y, kernel_shape=[2, 2])
    floored = op.Max(h, 0.1) + op.Max(h, floor.reshape((4, 1, 1))) + op.Min(y, 0.5)
    return op.Exp(pooled) + floored.mean([2, 3], keepdims=True)


MODELS = {
    frozen_block: [(2, 2, 6, 6), (4, 2, 3, 3), (4, 4, 1, 1), (4,), (4,)],
    normalised_block: [(2, 5, 8), (8, 8), (8, 8), (8,)],
    selecting_block: [(4, 2, 4, 4), (4, 2, 3, 3), (4,), (4,)],
    gated_block: [(4, 2, 4, 4), (4, 2, 3, 3), (4, 4, 1, 1), (4,)],
    residual_block: [(4, 2, 6, 6), (4, 2, 3, 3), (4, 4, 3, 3), (4, 4, 1, 1), (4,), (4,), (4, 3)],
    attention_block: [(2, 5, 8), (8, 8), (8, 8), (8,), (8,)],
}
EACH_MODEL = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)


def forward_of(model, shapes):
    rng = np.random.default_rng(0)
    feeds = {f"x{i}": rng.normal(0, 0.5, shape).astype(np.float32) for i, shape in enumerate(shapes)}
    inputs = {name: ir.placeholder(ir.type_of(array)) for name, array in feeds.items()}
    return passes.prepare(ir.Graph(inputs, {"y": model(*inputs.values())})), feeds


def step_of(model):
    forward, feeds = forward_of(model, MODELS[model])
    y = forward.outputs["y"]
    cotangent = ir.constant(np.random.default_rng(1).normal(size=y.shape), FLOAT32)
    found = passes.gradients({y: cotangent}, list(forward.inputs.values())[1:])
    return ir.Graph(forward.inputs, {"y": y} | {f"d{i}": g for i, g in enumerate(found)}), feeds


class MaxPool(OpRun):
    """At stride 1 the evaluator counts indices within each plane, and runtimes over the whole tensor."""

    def _run(self, x, **_):
        wide = onnx.helper.make_tensor_value_info(self.input[0], onnx.TensorProto.FLOAT, x.shape)
        outputs = [onnx.ValueInfoProto(name=name) for name in self.output]
        graph = onnx.helper.make_graph([self.onnx_node], "pool", [wide], outputs)
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        y, *indices = run_once(model, {self.input[0]: x.astype(FLOAT32)})
        return y.astype(x.dtype), *indices


def run(graph, target, feeds):
    """The CPU provider would skip some roundings between float16 ops."""
    if target == CPU:
        return run_once(ir.to_proto(CPU.finish(graph)), feeds)
    if target == FUSED:
        pytest.importorskip("triton")
        from tests.backends.fused import interpreter

        return list(interpreter.run(FUSED.finish(graph), feeds).values())
    standard = Cuda(contrib_ops=False).finish(graph)
    return ReferenceEvaluator(ir.to_proto(standard), new_ops=[MaxPool]).run(None, feeds)


@LOW
@EACH_MODEL
@pytest.mark.parametrize("target", [CPU, CUDA, FUSED], ids=["cpu", "cuda", "fused"])
def test_results_are_float32_and_near_those_of_float32(model, low, target):
    graph, feeds = step_of(model)
    exact, mixed = run(graph, CPU, feeds), run(target.mix_precision(graph, low), target, feeds)
    assert {array.dtype for array in mixed} == {FLOAT32}
    exact, mixed = (np.concatenate([array.ravel() for array in arrays]) for arrays in (exact, mixed))
    assert 1e-5 < np.linalg.norm(mixed - exact) / np.linalg.norm(exact) < (0.05 if low == BFLOAT16 else 0.005)


@LOW
@EACH_MODEL
def test_cuda_steps_keep_to_its_kernels_and_have_no_back_to_back_casts(model, low):
    graph = CUDA.finish(CUDA.mix_precision(step_of(model)[0], low))
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    assert not [node for node in graph.nodes if node.op == "Cast" and node.operands[0].made_by("Cast")]
    in_low = {node.op for node in graph.nodes if any(x.dtype == low for x in node.operands)}
    assert in_low & set(PRODUCTS)
    assert "Relu" in in_low or model not in (residual_block, attention_block)
    assert not in_low & {"LayerNormalization", "LogSoftmax", "ReduceMean", "Softmax"}
    if low == BFLOAT16:
        assert not in_low & {"Clip", "Conv", "Equal", "Greater", "Less", "Log", "ReduceMax"}


@LOW
@EACH_MODEL
def test_every_product_is_low_on_cuda(model, low):
    graph = CUDA.mix_precision(step_of(model)[0], low)
    products = [node for node in graph.nodes if node.op in precision.LOW_PRECISION_OPS]
    assert {x.dtype for node in products for x in node.operands} == {low}


@LOW
def test_fused_batch_norm_has_low_activations_and_float32_statistics(low):
    graph = CUDA.mix_precision(step_of(residual_block)[0], low)
    fused = next(node for node in graph.nodes if node.op == BATCH_NORM)
    assert fused.attrs["relu"]
    assert [x.dtype for x in (*fused.operands, *fused.outputs)] == [low, FLOAT32, FLOAT32] * 2
    gradient = next(node for node in graph.nodes if node.op == BATCH_NORM_GRADIENT)
    assert [y.dtype for y in gradient.outputs[:3]] == [low, FLOAT32, FLOAT32]


@LOW
def test_with_fused_loops_pooling_and_a_frozen_batch_norm_are_low_too(low):
    nodes = {node.op: node for node in FUSED.mix_precision(step_of(frozen_block)[0], low).nodes}
    assert [x.dtype for x in nodes["BatchNormalization"].operands] == [low, *[FLOAT32] * 4]
    ops = "BatchNormalization", "AveragePool", "onward.AveragePoolGradient"
    assert {nodes[name].outputs[0].dtype for name in ops} == {low}


@pytest.mark.parametrize(
    ("tail", "dtype"),
    [
        (lambda y, bias, other: y + bias, FLOAT16),
        (lambda y, bias, other: y * 0.5, FLOAT16),
        (lambda y, bias, other: y.masked(other > 0), FLOAT16),
        (lambda y, bias, other: op.Max(y, 0.5), FLOAT16),
        (lambda y, bias, other: op.Max(y, 0.1), FLOAT32),
        (lambda y, bias, other: y + other, FLOAT32),
        (lambda y, bias, other: y + -1e9, FLOAT32),
        (lambda y, bias, other: y + 1e-12, FLOAT32),
        (lambda y, bias, other: y * y, FLOAT32),
        (lambda y, bias, other: op.Exp(y), FLOAT32),
        (lambda y, bias, other: op.Sin(y), FLOAT32),
    ],
)
def test_an_op_follows_a_product_only_where_that_is_safe(tail, dtype):
    graph, _ = forward_of(lambda a, b, *rest: tail(a @ b, *rest), [(3, 4), (4, 4), (4,), (3, 4)])
    last = [node for node in CUDA.mix_precision(graph, FLOAT16).nodes if node.op != "Cast"][-1]
    assert last.outputs[0].dtype == dtype


@LOW
def test_the_cpu_rounds_the_factors_and_nothing_else(low):
    graph, feeds = forward_of(lambda a, b, c: op.Gemm(a, b, c), [(3, 4), (4, 5), (5,)])
    a, b, c = feeds.values()
    (y,) = run(CPU.mix_precision(graph, low), CPU, feeds)
    np.testing.assert_allclose(
        y, a.astype(low).astype(FLOAT32) @ b.astype(low).astype(FLOAT32) + c, atol=1e-6
    )


def test_no_op_is_on_two_lists():
    lists = precision.LOW_PRECISION_OPS, precision.FLOAT32_OPS, precision.FOLLOWING_OPS
    assert sum(map(len, lists)) == len(frozenset().union(*lists))
