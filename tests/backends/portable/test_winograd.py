import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onward import ir, passes
from onward.backends import PORTABLE
from onward.backends.portable import winograd
from tests.graphs import graph_of, random_arrays, run

# Of the largest element of the exact result.
ERROR_BOUND = 2e-5


@pytest.mark.parametrize("side", [2, 3, 4])
@pytest.mark.parametrize(
    ("size", "kernel", "pads"),
    [
        ((8, 8), (3, 3), (1, 1)),
        ((7, 10), (3, 3), (0, 2)),
        ((12, 12), (5, 5), (0, 0)),
        ((4, 5), (2, 3), (1, 1)),
    ],
)
def test_every_tiling_stays_within_its_error_bound(monkeypatch, side, size, kernel, pads):
    monkeypatch.setattr(winograd, "choose_tiling", lambda window, *_: winograd.Tiling(window, side))
    output = [n + 2 * pad - k + 1 for n, k, pad in zip(size, kernel, pads, strict=True)]
    arrays = random_arrays(x=(9, 33, *size), w=(21, 33, *kernel), g=(9, 21, *output))

    def function(x, w, g):
        y = ir.op.Conv(x, w, pads=pads * 2)
        return dict(zip(("y", "dx", "dw"), [y, *passes.gradients({y: g}, [x, w])], strict=True))

    actual = run(PORTABLE.finish(graph_of(function, arrays)), arrays)
    x, w, g = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays.values())
    y = F.conv2d(x, w, padding=pads)
    for found, exact in zip(actual.values(), [y.detach(), *torch.autograd.grad(y, [x, w], g)], strict=True):
        assert np.abs(found - exact.numpy()).max() < ERROR_BOUND * exact.abs().max()


def test_it_is_chosen_only_where_it_saves_work():
    def chosen(channels, size, stride=1):
        window = ir.Window.of(
            {"pads": (1,) * 4, "strides": (stride,) * 2}, (size,) * 2, (size // stride,) * 2, (3, 3)
        )
        return winograd.choose_tiling(window, channels, 128, 32) is not None

    assert chosen(128, 16)
    assert not chosen(3, 16)
    assert not chosen(128, 16, stride=2)
    assert not chosen(128, 1)
