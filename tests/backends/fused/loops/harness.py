"""Runs a graph as fused loops under Triton's interpreter, and on the portable target."""

from onward.backends import PORTABLE
from onward.backends.cuda.fused import FusedCuda
from onward.backends.cuda.launcher.cubins import compile_functions, functions_in
from onward.ir.ops.kernel import kernel_of
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run

FUSED = FusedCuda()


def kernels(graph):
    return list(filter(None, map(kernel_of, graph.nodes)))


def fused(function, arrays):
    return FUSED.finish(cpu.graph_for(function, arrays))


def assert_agrees(graph, arrays, tolerance=1e-5):
    """Errors count against the largest finite element of each output. Returns the fused graph.

    The second run has its programs reversed and its state in place, so a race makes the two differ.
    """
    expected = cpu.run(PORTABLE.finish(cpu.with_wide_sums(graph)), arrays)
    finished = FUSED.finish(graph)
    runs = run(finished, arrays), run(finished, arrays, backwards=True, in_place=True)
    cpu.assert_same_results(*runs, expected, tolerance)
    return finished


def assert_compiles(graphs, capability):
    functions = {function for graph in graphs for function in functions_in(graph)}
    cubins = compile_functions(functions, capability)
    assert functions and all(8 * cubins[function].parameters <= 4096 for function in functions)
