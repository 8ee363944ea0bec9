import numpy as np
import pytest

from onward.ir import op
from tests.backends.cpu.harness import graph_for, kernel_names, seeds, standard_ops
from tests.backends.fused.images.harness import DTYPES, assert_agrees, small_integers
from tests.backends.fused.loops.harness import FUSED


@pytest.mark.parametrize("seed", seeds(12, 90))
def test_a_random_padding_agrees_with_the_portable_target(seed):
    """Negative amounts crop."""
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)] - rank * (seed % 2)
    pads = rng.integers(-1, 3, 2 * len(axes))
    arrays = small_integers(rng, x=rng.integers(3, 6, rank))
    fused = assert_agrees(lambda x: op.Pad(x, pads.tolist(), None, axes.tolist()), arrays, DTYPES[seed % 3])
    assert not standard_ops(fused)


def test_a_shift_keeps_the_shape_but_is_not_left_out():
    arrays = small_integers(np.random.default_rng(0), x=(3, 4))
    assert "Pad" in kernel_names(assert_agrees(lambda x: op.Pad(x, [1, 0, -1, 0]), arrays, DTYPES[0]))


@pytest.mark.parametrize(("fill", "mode"), [(1.0, "constant"), (-0.0, "constant"), (None, "edge")])
def test_other_padding_stays_a_standard_op(fill, mode):
    graph = graph_for(lambda x: op.Pad(x, [1, 1], fill, mode=mode), {"x": np.ones(3, np.float32)})
    assert standard_ops(FUSED.finish(graph)) == ["Pad"]
