"""Holds an op and its gradients on the fused backend, in any precision, against the portable target."""

import numpy as np

from onward import ir, passes
from onward.backends import PORTABLE
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED

DTYPES = (FLOAT32, FLOAT16, BFLOAT16)


def small_integers(rng, **shapes):
    """Every precision holds them exactly, and they tie often."""
    return {name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}


def with_gradients(function, arrays, dtype=FLOAT32):
    """The result, and each array's gradient. They are computed in `dtype`, and returned in float32."""

    def outputs(*inputs):
        y = function(*inputs)
        cotangent = small_integers(np.random.default_rng(0), g=y.shape)["g"]
        return [y, *passes.gradients({y: ir.constant(cotangent)}, inputs)]

    return _computed_in(cpu.graph_for(outputs, arrays), dtype)


def _computed_in(graph, dtype):
    """As mixed precision does it, since ONNX's own Conv takes no bfloat16."""

    def retyped(node, inputs):
        if node.outputs[0].static:
            return None
        operands = [x.astype(dtype) if x is not None and x.dtype == FLOAT32 else x for x in inputs]
        (y,) = ir.emit(node.op, operands, node.attrs, types=[ir.TensorType(dtype, node.outputs[0].shape)])
        return y.astype(FLOAT32)

    return graph.rewrite(retyped)


def assert_agrees(function, arrays, dtype):
    """Each result may be off by one rounding to `dtype`. Returns the fused graph."""
    expected = cpu.run(PORTABLE.finish(with_gradients(function, arrays)), arrays)
    fused = FUSED.finish(with_gradients(function, arrays, dtype))
    rounding = {FLOAT32: 0, FLOAT16: 2**-11, BFLOAT16: 2**-8}[dtype]
    for name, found in run(fused, arrays).items():
        assert found.shape == expected[name].shape
        scale = np.abs(expected[name][np.isfinite(expected[name])]).max(initial=1)
        np.testing.assert_allclose(found, expected[name], rtol=rounding, atol=1e-5 * scale, err_msg=name)
    return fused
