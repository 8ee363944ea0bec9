import pytest

from onward import ir
from onward.backends.cuda.loops import nests
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu.harness import seeds
from tests.backends.cpu.random_graphs import RandomGraph
from tests.backends.fused.loops.harness import FUSED, assert_agrees, assert_compiles

# For 16-bit floats, one unit in the last place.
TOLERANCES = {FLOAT32: 5e-5, BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10}


def random_graph(seed):
    """A graph, its arrays and a tolerance. The seed also picks the dtype in which floats are stored."""
    made, dtype = RandomGraph(seed), list(TOLERANCES)[seed % 3]
    arrays = {name: a.astype(dtype) if a.dtype == FLOAT32 else a for name, a in made.arrays.items()}
    inputs = {name: ir.placeholder(ir.type_of(array)) for name, array in arrays.items()}
    results = made.graph(*(inputs[name].astype(x.dtype) for name, x in made.graph.inputs.items()))
    outputs = (y.astype(dtype) if y.is_float else y for y in results)
    return ir.Graph(inputs, dict(zip(made.graph.outputs, outputs, strict=True))), arrays, TOLERANCES[dtype]


@pytest.mark.parametrize("seed", seeds(15, 200))
def test_a_random_graph_agrees_with_the_portable_target(seed):
    assert_agrees(*random_graph(seed))


@pytest.mark.parametrize("seed", [3, *(pytest.param(n, marks=pytest.mark.long) for n in range(200, 240))])
def test_the_code_for_huge_tensors_agrees_too(seed, monkeypatch):
    monkeypatch.setattr(nests, "_MAX_INT32_ELEMENTS", 0)
    assert_agrees(*random_graph(seed))


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_every_kernel_of_the_random_graphs_compiles(capability):
    assert_compiles([FUSED.finish(random_graph(seed)[0]) for seed in range(200)], capability)
