import numpy as np
import pytest

from onward.backends.cpu.compiler import NativeProgram
from onward.backends.cpu.compiler.bundles import Bundle, bundled
from onward.errors import DataError
from onward.ir import Graph, TensorType, emit, placeholder, scope
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.runtime import Segment, Variable
from tests.backends.cpu.harness import needs_native

pytestmark = needs_native
FLOATS = TensorType(np.dtype(np.float32), (2, 3))
COUNT = TensorType(np.dtype(np.int64), ())

MIXED = """
#include <omp.h>
#include <stdlib.h>
#include <dnnl.h>
#include "kernel.h"
const char *setup(void **state, size_t *scratch, int threads) {
    *scratch = 1 << 20;
    *state = malloc(8);
    *(int64_t *)*state = 100 * dnnl_version()->major + 10 * threads;
    return NULL;
}
void teardown(void *state) { free(state); }
const char *run(const Call *call) {
    int64_t factor = *(const int64_t *)call->in[1];
    if (factor < 0) return "the factor is negative";
    ((char *)call->scratch)[(1 << 20) - 1] = 1;
    for (int i = 0; i < 6; i++) ((float *)call->out[0])[i] = ((const float *)call->in[0])[i] * factor;
    *(int64_t *)call->out[1] = *(int64_t *)call->state + omp_get_max_threads();
    return NULL;
}
"""

REVERSE = """
#include "kernel.h"
const char *run(const Call *call) {
    for (int i = 0; i < 6; i++) ((float *)call->out[0])[i] = ((const float *)call->in[0])[5 - i];
    return NULL;
}
"""


def scaling_program(threads):
    x, factor = placeholder(FLOATS), placeholder(COUNT)
    kernel = Kernel("scale", MIXED, in_place=frozenset({(0, 0)}), onednn=True)
    y, seen = call_kernel(kernel, [x, factor], [FLOATS, COUNT])
    graph = Graph({"x": x, "factor": factor}, {"before": -x, "next.x": y, "seen": seen})
    return NativeProgram([Segment(graph)], {"x": Variable.holding(np.ones((2, 3), np.float32))}, threads)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_kernel_gets_its_operands_state_and_threads(threads):
    program = scaling_program(threads)
    for _ in range(2):
        program.run({"factor": np.array(3)})
    assert (program.result("x") == 9).all()
    assert (program.result("before") == -3).all()
    assert program.result("seen") == 300 + 11 * threads


def test_a_message_from_a_kernel_is_an_error():
    with pytest.raises(DataError, match="the factor is negative"):
        scaling_program(1).run({"factor": np.array(-1)})


def test_a_kernel_that_cannot_work_in_place_writes_through_a_copy():
    x = placeholder(FLOATS)
    graph = Graph({"x": x}, {"next.x": call_kernel(Kernel("reverse", REVERSE), [x], [FLOATS])[0]})
    start = np.arange(6, dtype=np.float32).reshape(2, 3)
    program = NativeProgram([Segment(graph)], {"x": Variable.holding(start)}, 1)
    program.run({})
    assert (program.result("x") == start[::-1, ::-1]).all()


def test_a_tensor_that_is_shorter_than_its_type_is_an_error():
    x, end = placeholder(FLOATS), placeholder(TensorType(COUNT.dtype, (1,)))
    (rows,) = emit("Slice", [x, [0], end], types=[FLOATS])
    graph = Graph({"x": x, "end": end}, {"y": call_kernel(Kernel("reverse", REVERSE), [rows], [FLOATS])[0]})
    program = NativeProgram([Segment(graph)], {}, 1)
    program.run({"end": np.array([2])})
    with pytest.raises(DataError, match="size changes with the data"):
        program.run({"end": np.array([1])})


def reversed_by_kernel(x, type_=FLOATS):
    return call_kernel(Kernel("reverse", REVERSE), [x], [type_])[0]


def test_small_kernels_share_a_node_and_still_give_what_is_read_outside():
    x = placeholder(FLOATS)
    first = reversed_by_kernel(x)
    second = reversed_by_kernel(first)
    third = reversed_by_kernel(reversed_by_kernel(second))
    graph = Graph({"x": x}, {"first": first, "third": third, "again": reversed_by_kernel(-second)})
    together, _, alone = bundled(graph)
    assert [len(part) for part in together] == [4, 1, 3, 1]
    assert len(alone.nodes) == 1
    assert sum(isinstance(item, Bundle) for item in bundled(graph, apart=True)) == 5
    program, given = NativeProgram([Segment(graph)], {}, 1), np.arange(6, dtype=np.float32).reshape(2, 3)
    program.run({"x": given})
    found = [program.result(name) for name in graph.outputs]
    np.testing.assert_array_equal(found, [np.flip(given), given, -np.flip(given)])


def test_a_large_result_gets_its_memory_from_onnx_runtime():
    x = placeholder(FLOATS)
    large = reversed_by_kernel(reversed_by_kernel(x), TensorType(FLOATS.dtype, (1 << 20,)))
    assert [len(bundle.nodes) for bundle in bundled(Graph({"x": x}, {"y": reversed_by_kernel(large)}))] == [
        1
    ] * 3


def test_an_error_in_a_shared_node_names_its_layer():
    x, factor = placeholder(FLOATS), placeholder(COUNT)
    operands = [reversed_by_kernel(x), factor]
    with scope("100%s sure"):
        y, _ = call_kernel(Kernel("scale", MIXED, onednn=True), operands, [FLOATS, COUNT])
    program = NativeProgram([Segment(Graph({"x": x, "factor": factor}, {"y": reversed_by_kernel(y)}))], {}, 1)
    with pytest.raises(DataError, match=r"negative \(in '100%s sure'\)"):
        program.run({"factor": np.array(-1)})
