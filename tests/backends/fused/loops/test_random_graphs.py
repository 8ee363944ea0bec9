import pytest

from tests.backends.cpu.harness import seeds
from tests.backends.cpu.random_graphs import RandomGraph
from tests.backends.fused.loops.harness import assert_agrees


@pytest.mark.parametrize("seed", seeds(24, 200))
def test_a_random_graph_agrees_with_the_portable_target(seed):
    made = RandomGraph(seed)
    assert_agrees(made.graph, made.arrays, tolerance=5e-5)
