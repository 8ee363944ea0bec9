import numpy as np
import torch
import torch.nn.functional as F

from onward import ir
from tests.passes.autodiff.sample import Fixed, Sample, cross, tied


def window(spatial, kernel, stride, pad, ceil_mode):
    rank = len(spatial)
    return {
        "kernel_shape": [kernel] * rank,
        "strides": [stride] * rank,
        "pads": [pad] * 2 * rank,
        "ceil_mode": ceil_mode,
    }


def max_pool(spatial, kernel, stride, pad=0, ceil_mode=0, dilation=1):
    pool = getattr(F, f"max_pool{len(spatial)}d")
    attrs = window(spatial, kernel, stride, pad, ceil_mode) | {"dilations": [dilation] * len(spatial)}
    return Sample(
        "MaxPool",
        [tied((2, 3, *spatial))],
        lambda x: pool(x, kernel, stride, pad, dilation, bool(ceil_mode)),
        attrs,
    )


def average_pool(spatial, kernel, stride, pad=0, ceil_mode=0, count=0):
    pool = getattr(F, f"avg_pool{len(spatial)}d")
    attrs = window(spatial, kernel, stride, pad, ceil_mode) | {"count_include_pad": count}
    return Sample(
        "AveragePool",
        [(2, 3, *spatial)],
        lambda x: pool(x, kernel, stride, pad, bool(ceil_mode), bool(count)),
        attrs,
    )


def dilated_average_pool(count):
    def reference(x):
        def sums(image):
            return F.conv2d(image, torch.ones(3, 1, 2, 2, dtype=x.dtype), padding=1, dilation=2, groups=3)

        return sums(x) / (4 if count else sums(torch.ones_like(x)))

    attrs = window((5, 6), 2, 1, 1, 0) | {"count_include_pad": count, "dilations": [2, 2]}
    return Sample("AveragePool", [(2, 3, 5, 6)], reference, attrs)


def lp_pool(spatial, kernel, stride, pad=0, ceil_mode=0, p=2):
    def reference(x):
        sums = F.avg_pool2d(x.abs() ** p, kernel, stride, pad, bool(ceil_mode), divisor_override=1)
        return sums ** (1 / p)

    return Sample(
        "LpPool", [(2, 3, *spatial)], reference, window(spatial, kernel, stride, pad, ceil_mode) | {"p": p}
    )


def pool_and_unpool(spatial, stride):
    attrs = {"kernel_shape": [2] * len(spatial), "strides": [stride] * len(spatial)}
    pool = getattr(F, f"max_pool{len(spatial)}d")

    def build(x):
        y, indices = ir.emit("MaxPool", [x], attrs, outputs=2)
        return y, ir.op.MaxUnpool(y, indices, x.shape, **attrs)

    def reference(x):
        y, indices = pool(x, 2, stride, return_indices=True)
        winners = torch.zeros_like(x).flatten(2).scatter(2, indices.flatten(2), 1)
        return y, x * winners.reshape(x.shape)

    return Sample("MaxUnpool", [tied((2, 3, *spatial))], reference, attrs, build=build)


def max_roi_pool():
    rois = np.array([[1, 0, 2, 10, 8], [0, 4, 4, 4, 4], [1, 2, 0, 8, 10], [0, 20, 20, 24, 24]], np.float32)

    def reference(x):
        regions = [
            x[n, :, top // 2 : bottom // 2 + 1, left // 2 : right // 2 + 1]
            for n, left, top, right, bottom in rois[:3].astype(int)
        ]
        pooled = [F.adaptive_max_pool2d(region, (2, 3)) for region in regions]
        return torch.stack([*pooled, torch.zeros_like(pooled[0])])

    attrs = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
    return Sample("MaxRoiPool", [tied((2, 3, 6, 7)), Fixed(rois)], reference, attrs)


PLANES = cross(spatial=[(5, 5), (6, 8)], kernel=[2, 3], stride=[1, 2], pad=[0, 1], ceil_mode=[0, 1])
OTHER_RANKS = cross(spatial=[(9,), (4, 5, 4)], kernel=[2, 3], stride=[2], pad=[0, 1])
SAMPLES = [
    *(max_pool(**case) for case in PLANES + OTHER_RANKS),
    max_pool((7, 7), 2, 1, dilation=2),
    max_pool((9, 9), 7, 2, pad=2),
    *(average_pool(**case, count=count) for case in PLANES + OTHER_RANKS for count in (0, 1)),
    *(dilated_average_pool(count) for count in (0, 1)),
    *(lp_pool((6, 5), 3, 2, **case) for case in cross(pad=[0, 1], ceil_mode=[0, 1], p=[1, 2, 3])),
    Sample(
        "LpPool",
        [np.array([[[0, 0, 3, -4]]], np.float32)],
        lambda x: x.reshape(1, 1, 2, 2).norm(dim=3),
        window((4,), 2, 2, 0, 0),
    ),
    *(
        Sample("GlobalLpPool", [x], lambda x, p=p: x.norm(p, list(range(2, x.ndim)), keepdim=True), {"p": p})
        for p in (1, 2, 3)
        for x in [(2, 3, 5), (2, 3, 2, 3, 2), np.zeros((1, 2, 2, 2), np.float32)]
    ),
    *(pool_and_unpool(**case) for case in cross(spatial=[(7,), (4, 5), (4, 3, 4)], stride=[1, 2])),
    max_roi_pool(),
    Sample("GlobalAveragePool", [(2, 3, 4, 5)], lambda x: x.mean((2, 3), keepdim=True)),
    Sample("GlobalMaxPool", [tied((2, 3, 4, 5))], lambda x: F.adaptive_max_pool2d(x, 1)),
]
