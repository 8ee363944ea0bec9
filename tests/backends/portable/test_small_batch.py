import numpy as np
import pytest
import torch

from onward import ir, passes
from onward.backends import STANDARD
from onward.backends.portable import small_batch
from tests.graphs import graph_of, random_arrays, run


def assert_matches_pytorch(x, w, pads, strides, dilations, group):
    rank = len(x) - 2
    arrays = random_arrays(x=x, w=w)
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays.values()]
    widths = [pad for axis in reversed(range(rank)) for pad in (pads[axis], pads[rank + axis])]
    padded = torch.nn.functional.pad(inputs[0], widths)
    y = torch.convolution(padded, inputs[1], None, strides, [0], dilations, False, [0], group)
    arrays |= random_arrays(g=tuple(y.shape))

    def function(x, w, g):
        y = ir.op.Conv(x, w, pads=pads, strides=strides, dilations=dilations, group=group)
        return dict(zip(("y", "dx", "dw"), [y, *passes.gradients({y: g}, [x, w])], strict=True))

    graph = STANDARD.finish(graph_of(function, arrays))
    expected = [y.detach(), *torch.autograd.grad(y, inputs, torch.tensor(arrays["g"]).double())]
    for found, exact in zip(run(graph, arrays).values(), expected, strict=True):
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-5 * exact.abs().max().item())
    return {node.op for node in graph.nodes}


@pytest.mark.parametrize("seed", range(60))
def test_any_window_matches_pytorch(seed, monkeypatch):
    monkeypatch.setattr(small_batch, "_MIN_RUNS", 0)
    draw = np.random.default_rng(seed).integers
    rank = seed % 3 + 1
    group, channels, filters = [(1, 3, 4), (3, 1, 3), (2, 2, 6), (2, 1, 4)][seed % 4]
    x, w = (int(draw(1, 4)), group * channels, *draw(5, 9, rank)), (filters, channels, *draw(1, 4, rank))
    pads, dilations = draw(0, 4, 2 * rank).tolist(), draw(1, 3, rank).tolist()
    strides = draw(1, 4 if seed % 5 < 3 else 2, rank).tolist()
    assert "Conv" in assert_matches_pytorch(x, w, pads, strides, dilations, group)


@pytest.mark.parametrize(("batch", "chosen"), [(1, True), (4, True), (16, False)])
def test_it_is_chosen_by_the_batch(batch, chosen):
    ops = assert_matches_pytorch((batch, 4, 20, 20), (4, 4, 3, 3), [1] * 4, [1, 1], [1, 1], 1)
    assert ("Conv" in ops) == chosen
