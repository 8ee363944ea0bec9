import numpy as np
import torch
import torch.nn.functional as F

from tests.passes.autodiff.sample import Sample, cross, uniform


def grid_sample(spatial, mode, padding, align, channels=3):
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    grid = uniform((2, *(3, 4, 2)[: len(spatial)], len(spatial)), -2.5, 2.5) * uniform(len(spatial), 0.5, 1)
    return Sample(
        "GridSample",
        [(2, channels, *spatial), grid],
        lambda x, grid: F.grid_sample(x, grid, name, padding, bool(align)),
        {"mode": mode, "padding_mode": padding, "align_corners": align},
    )


def affine_grid(size, align):
    theta = (size[0], len(size) - 2, len(size) - 1)
    return Sample(
        "AffineGrid", [theta, size], lambda x: F.affine_grid(x, size, bool(align)), {"align_corners": align}
    )


def read(x, rows, columns, padding):
    """Interpolates `x` at places [batch, height, width] given in pixels."""
    grid = torch.stack([columns / (x.shape[3] - 1), rows / (x.shape[2] - 1)], -1) * 2 - 1
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=True)


def deform_conv(group, fields, stride, dilation):
    sizes = [(size + 2 - (taps - 1) * dilation - 1) // stride + 1 for size, taps in [(5, 2), (6, 3)]]
    rows, columns = torch.meshgrid(*(torch.arange(size) * stride - 1 for size in sizes), indexing="ij")

    def reference(x, w, offset, bias, mask):
        y = bias.reshape(-1, 1, 1)
        for tap, (i, j) in enumerate(np.ndindex(2, 3)):
            down, across = offset.reshape(2 * fields, 6, 2, *sizes)[:, tap].unbind(1)
            images = x.reshape(2 * fields, -1, 5, 6)
            moved = read(images, rows + i * dilation + down, columns + j * dilation + across, "zeros")
            moved = moved * mask.reshape(2 * fields, 6, 1, *sizes)[:, tap]
            y = y + F.conv2d(moved.reshape(2, 4, *sizes), w[..., i, j, None, None], groups=group)
        return y

    inputs = [(2, 4, 5, 6), (6, 4 // group, 2, 3), (2, fields * 12, *sizes), (6,), (2, fields * 6, *sizes)]
    attrs = {"group": group, "offset_group": fields, "pads": [1] * 4}
    return Sample(
        "DeformConv", inputs, reference, attrs | {"strides": [stride] * 2, "dilations": [dilation] * 2}
    )


def roi_align(ratio, half_pixel):
    rois = np.array([[0.7, 1.3, 10.2, 8.1], [3.1, 2.3, 3.9, 9.4], [-9.3, -71.1, 65.2, 40.7]], np.float32)
    images = [1, 0, 1]

    def places(start, end, bins):
        extent = end - start if half_pixel else (end - start).clamp(min=1)
        count = ratio or int((extent / bins).ceil())
        return start + (torch.arange(bins * count).double() + 0.5) * extent / (bins * count)

    def region(x, left, top, right, bottom):
        rows, columns = torch.meshgrid(places(top, bottom, 2), places(left, right, 3), indexing="ij")
        inside = (rows >= -1) & (rows <= 5) & (columns >= -1) & (columns <= 6)
        return F.adaptive_avg_pool2d(read(x[None], rows[None], columns[None], "border")[0] * inside, (2, 3))

    def reference(x, rois):
        return torch.stack(
            [region(x[n], *roi) for n, roi in zip(images, rois / 2 - half_pixel / 2, strict=True)]
        )

    attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.5}
    attrs["coordinate_transformation_mode"] = "half_pixel" if half_pixel else "output_half_pixel"
    return Sample("RoiAlign", [(2, 3, 5, 6), rois, images], reference, attrs)


PADDINGS = cross(padding=["zeros", "border", "reflection"], align=[0, 1])
SAMPLES = [
    *(grid_sample((4, 5), mode, **case) for mode in ("nearest", "linear", "cubic") for case in PADDINGS),
    *(grid_sample((3, 1, 4), mode, **case) for mode in ("nearest", "linear") for case in PADDINGS),
    *(grid_sample(spatial, "linear", "zeros", 0, channels=9) for spatial in [(4, 5), (2, 3, 4)]),
    *(affine_grid(**case) for case in cross(size=[[2, 3, 4, 5], [2, 1, 3, 2, 4]], align=[0, 1])),
    *(deform_conv(**case, stride=1, dilation=1) for case in cross(group=[1, 2], fields=[1, 2])),
    deform_conv(2, 4, stride=2, dilation=2),
    *(roi_align(**case) for case in cross(ratio=[0, 2], half_pixel=[False, True])),
]
