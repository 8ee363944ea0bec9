"""Runs the loop IR on a NumPy interpreter, with limits unlike the CPU's, so that no C is involved."""

import math
import operator
from dataclasses import dataclass, replace

import numpy as np
import pytest

from onward.backends import PORTABLE
from onward.ir import op
from onward.ir.ops.kernel import Kernel, kernel_of
from onward.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64
from onward.passes import simplify
from onward.passes.fusion.loops import LoopKernel, LoopLimits, fuse_loops
from onward.passes.fusion.loops.expressions import CHECKED_INDEX, Constant, Load
from tests.backends.cpu.harness import graph_for, run, run_by_node, seeds, standard_ops, with_wide_sums
from tests.backends.cpu.random_graphs import RandomGraph

FUNCTIONS = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum},
    **{"Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Tanh": np.tanh, "Reciprocal": np.reciprocal},
    **{"Equal": operator.eq, "Greater": operator.gt, "Less": operator.lt, "Where": np.where},
    "Cast": lambda x: x,
    "Cos": np.cos,  # which the CPU's loops lack
    "Relu": lambda x: np.maximum(x, 0),
}
START = {"Add": 0, "Max": -np.inf, "Min": np.inf}
LIMITS = LoopLimits(
    dtypes={FLOAT32, FLOAT16, BFLOAT16, INT32, INT64, BOOL},
    can_compute=lambda node: node.op in (*FUNCTIONS, CHECKED_INDEX),
    op_cost=lambda name: 1,
    row_piece=lambda rows, length: math.gcd(length, 8) if length % 2 == 0 else length,
    max_expression_cost=5,
    max_recomputed_cost=2,
    max_unrolled_terms=3,
    max_steps=6,
    max_nest_cost=20,
    max_nests=2,
    small_size=64,
)


@dataclass(frozen=True)
class Interpreted(Kernel):
    loops: LoopKernel = None


def fused(graph, limits=LIMITS):
    return fuse_loops(simplify(graph), limits, lambda loops: Interpreted(loops.name, "", loops=loops))


def offsets(access, shape):
    return access.offset + np.tensordot(access.strides(shape), np.indices(shape), 1)


def evaluate(expression, shape, memory):
    if isinstance(expression, Constant):
        return np.full(shape, expression.number)
    if isinstance(expression, Load):
        return memory[expression.buffer][offsets(expression.access, shape)]
    operands = [evaluate(operand, shape, memory) for operand in expression.operands]
    if expression.op == CHECKED_INDEX:
        return np.arange(expression.attrs["size"], dtype=np.int32)[operands[0]]
    return FUNCTIONS[expression.op](*operands).astype(expression.dtype)


def interpret(kernel, inputs, outputs):
    loops = kernel.loops
    memory = {x: array.ravel() for x, array in zip(loops.inputs, inputs, strict=True)}
    kept = {*loops.inputs, *loops.outputs, *loops.temporaries}
    for nest in loops.nests:
        for step in sorted(nest.phases, key=nest.phases.get):
            values, at = evaluate(step.expression, nest.shape, memory), offsets(step.access, nest.shape)
            if step.reduction:
                result = np.full(step.result.size, START[step.reduction], np.float64)
                FUNCTIONS[step.reduction].at(result, at, values)
            else:
                result = np.empty(step.result.size, values.dtype)
                result[at] = values
            memory[step.result] = result.astype(step.result.dtype)
        memory = {buffer: array for buffer, array in memory.items() if buffer in kept}
    return [memory[y].reshape(array.shape) for y, array in zip(loops.outputs, outputs, strict=True)]


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_a_random_graph_agrees_with_the_portable_target(seed):
    made = RandomGraph(seed)
    expected = run(PORTABLE.finish(with_wide_sums(made.graph)), made.arrays)
    for name, actual in run_by_node(fused(made.graph), made.arrays, interpret).items():
        scale = np.abs(expected[name]).max(initial=1)
        np.testing.assert_allclose(actual, expected[name], rtol=0, atol=5e-5 * scale, strict=True)


def test_the_backend_decides_which_ops_and_dtypes_are_fused():
    arrays = {"x": np.linspace(-2, 2, 12, dtype=np.float16)}
    graph = graph_for(lambda x: op.Sin(op.Cos(x) * x), arrays)
    assert standard_ops(fused(graph)) == ["Sin"]
    assert standard_ops(fused(graph, replace(LIMITS, dtypes={FLOAT32}))) == ["Cos", "Mul", "Sin"]
    expected = np.sin(np.cos(arrays["x"]) * arrays["x"])
    np.testing.assert_allclose(run_by_node(fused(graph), arrays, interpret)["y0"], expected, atol=1e-3)


def test_the_backend_decides_how_much_is_fused():
    graph = graph_for(op.Softmax, {"x": np.zeros((5, 37), np.float32)})

    def steps_per_nest(**changes):
        kernels = map(kernel_of, fused(graph, replace(LIMITS, **changes)).nodes)
        return [[len(nest.steps) for nest in kernel.loops.nests] for kernel in kernels if kernel]

    ((steps,),) = steps_per_nest()
    assert steps > 1
    assert steps_per_nest(max_steps=1, max_nests=1) == [[1]] * steps
