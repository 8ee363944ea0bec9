import math

import torch.nn.functional as F

from tests.passes.autodiff.sample import Sample, cross


def torch_pads(pads):
    rank = len(pads) // 2
    return [pad for axis in reversed(range(rank)) for pad in (pads[axis], pads[rank + axis])]


def conv(spatial, kernel, *, batch=3, group=1, channels=4, stride=1, dilation=1, pads=None, auto_pad=None):
    rank = len(spatial)
    pads = pads or [0] * 2 * rank
    attrs = {"group": group, "strides": [stride] * rank, "dilations": [dilation] * rank}
    attrs |= {"auto_pad": auto_pad} if auto_pad else {"pads": pads}

    def reference(x, w, b):
        return getattr(F, f"conv{rank}d")(F.pad(x, torch_pads(pads)), w, b, stride, 0, dilation, group)

    return Sample(
        "Conv", [(batch, channels, *spatial), (8, channels // group, *kernel), (8,)], reference, attrs
    )


def conv_transpose(spatial, kernel, *, group=1, stride=1, dilation=1, pads=None, extra=0, **placing):
    """`placing` stands in the node in place of `pads`, which then say what it must come to."""
    rank = len(spatial)
    pads = pads or [0] * 2 * rank
    attrs = {"group": group, "strides": [stride] * rank, "dilations": [dilation] * rank}
    attrs |= {"output_padding": [extra] * rank} | (placing or {"pads": pads})

    def reference(x, w, b):
        full = getattr(F, f"conv_transpose{rank}d")(x, w, None, stride, 0, extra, group, dilation)
        return F.pad(full, [-pad for pad in torch_pads(pads)]) + b.reshape(-1, *[1] * rank)

    return Sample("ConvTranspose", [(2, 4, *spatial), (4, 6 // group, *kernel), (6,)], reference, attrs)


def col2im(image, block, stride, dilation, pads):
    sizes = [size + pads[i] + pads[2 + i] for i, size in enumerate(image)]
    blocks = math.prod((n - (k - 1) * dilation - 1) // stride + 1 for n, k in zip(sizes, block, strict=True))
    return Sample(
        "Col2Im",
        [(2, 3 * math.prod(block), blocks), list(image), list(block)],
        lambda x: F.pad(F.fold(x, sizes, block, dilation, 0, stride), [-pad for pad in torch_pads(pads)]),
        {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads},
    )


SAMPLES = [
    *(
        conv_transpose((4, 3), (3, 2), **case)
        for case in cross(group=[1, 2], stride=[1, 3], dilation=[1, 2], pads=[None, [1, 0, 2, 1]])
    ),
    *(
        conv_transpose(spatial, kernel, stride=2, extra=1, **case)
        for spatial, kernel in [((5,), (4,)), ((3, 3), (1, 1)), ((2, 3, 2), (2, 3, 1))]
        for case in cross(group=[1, 2], dilation=[1, 2])
    ),
    conv_transpose((4, 3), (2, 2), dilation=3, extra=2),
    conv_transpose((4, 4), (3, 3), stride=2, extra=1, pads=[1] * 4),
    conv_transpose((3, 3), (3, 4), stride=2, pads=[0, 1, 1, 1], auto_pad="SAME_UPPER"),
    conv_transpose((3, 3), (3, 4), stride=2, pads=[1, 1, 0, 1], auto_pad="SAME_LOWER"),
    conv_transpose((3, 3), (3, 4), stride=2, auto_pad="VALID"),
    conv_transpose((3, 3), (3, 3), stride=2, pads=[2, 0, 1, -1], output_shape=[4, 8]),
    *(
        col2im((6, 7), **case)
        for case in cross(block=[(2, 3)], stride=[1, 2], dilation=[1, 2], pads=[[0] * 4, [1, 0, 2, 1]])
    ),
    *(
        conv((7, 6), (3, 2), **case)
        for case in cross(
            group=[1, 2, 4], stride=[1, 2], dilation=[1, 2], pads=[None, [1, 1, 1, 0], [0, 2, 3, 1]]
        )
    ),
    *(
        conv((6, 6), (3, 3), pads=[1] * 4, **case)
        for case in cross(batch=[1, 16], group=[1, 4], stride=[1, 2])
    ),
    *(conv((5, 5), (1, 1), **case) for case in cross(stride=[1, 2], group=[1, 2])),
    *(conv((9,), (3,), **case) for case in cross(stride=[1, 4], pads=[None, [2, 1]])),
    *(conv((4, 5, 4), (2, 3, 1), **case) for case in cross(stride=[1, 2], pads=[None, [1, 1, 0, 0, 1, 1]])),
    conv((12, 12), (5, 5), batch=16, channels=1),
    conv((12, 9), (5, 4), batch=16),
    conv((3, 3), (3, 3)),
    conv((1, 1), (3, 3), pads=[1] * 4),
    conv((6, 6), (2, 3), stride=2, pads=[0, 0, 0, 1], auto_pad="SAME_UPPER"),
    conv((6, 6), (2, 3), pads=[1, 1, 0, 1], auto_pad="SAME_LOWER"),
    conv((6, 6), (2, 3), auto_pad="VALID"),
]
