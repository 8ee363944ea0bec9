"""Stands in for cuDNN's convolutions, and refuses the descriptors that cuDNN would."""

import torch
from torch.nn import functional as F


def convolve(call, images, weights, result):
    """Takes flat tensors, and overwrites the one that `call.kind` computes."""
    window, (batch, channels, *sizes), (filters, group_channels, *kernel) = call[2:]
    groups, geometry = channels // group_channels, (window.strides, window.before, window.dilations)
    assert images.dtype == weights.dtype == result.dtype != torch.float64
    assert window.rank in (2, 3)
    assert (tuple(sizes), tuple(kernel), window.before) == (window.input, window.kernel, window.after)
    assert channels % group_channels == filters % groups == 0 <= min(window.before)
    steps = zip(sizes, kernel, *geometry, strict=True)
    output = tuple(
        1 + (n + 2 * pad - (k - 1) * dilation - 1) // stride for n, k, stride, pad, dilation in steps
    )
    assert output == window.output
    shapes = call.images, call.weights, (batch, filters, *output)
    views = [_channels_last(*pair) for pair in zip((images, weights, result), shapes, strict=True)]
    written = ("input gradient", "weight gradient", "forward").index(call.kind)
    # The sums are wide, and only the result is rounded.
    x, w, y = (view.double() if i != written else view.double().zero_() for i, view in enumerate(views))
    with torch.enable_grad():
        product = getattr(F, f"conv{window.rank}d")(
            x.requires_grad_(), w.requires_grad_(), None, *geometry, groups
        )
    answer = (
        product.detach() if call.kind == "forward" else torch.autograd.grad(product, (x, w)[written], y)[0]
    )
    views[written].copy_(answer)


def _channels_last(flat, shape):
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
