"""Holds a function's results and gradients, on the fused backend's kernels, against the portable target's."""

import numpy as np

from onward import ir, passes
from onward.backends import PORTABLE
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED, kernels

# Against the largest element. The 16-bit ones are a few units in the last place.
TOLERANCES = {FLOAT32: 1e-5, FLOAT16: 3e-3, BFLOAT16: 2.5e-2}
DTYPES = list(TOLERANCES)


def with_gradients(forward, trained):
    rng, results = np.random.default_rng(1), list(forward.outputs.values())
    cotangents = [(y, ir.constant(rng.standard_normal(y.shape), y.dtype)) for y in results]
    results += passes.gradients(cotangents, list(forward.inputs.values())[:trained]) if trained else []
    return ir.Graph(forward.inputs, {f"y{i}": y for i, y in enumerate(results)})


def finished(function, arrays, trained, dtype=FLOAT32):
    """The first `trained` arrays get gradients."""
    forward = FUSED.fuse_forward(passes.prepare(cpu.graph_for(function, arrays)), dtype)
    step = with_gradients(forward, trained)
    return FUSED.finish(step if dtype == FLOAT32 else FUSED.mix_precision(step, dtype))


def assert_agrees(function, arrays, trained, dtype=FLOAT32):
    """The reference is the graph as it was written, in float32. Returns the fused graph."""
    plain = with_gradients(passes.prepare(cpu.graph_for(function, arrays)), trained)
    expected, graph = cpu.run(PORTABLE.finish(plain), arrays), finished(function, arrays, trained, dtype)
    assert all(np.isfinite(array).all() for array in expected.values())
    found = run(graph, arrays, backwards=True)
    cpu.assert_same_results(found, found, expected, TOLERANCES[dtype])
    return graph


def names(graph):
    return [kernel.name for kernel in kernels(graph)]
