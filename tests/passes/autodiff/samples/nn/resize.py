import numpy as np
import torch.nn.functional as F

from tests.passes.autodiff.sample import Fixed, Sample

NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def resize(spatial, sizes, kind, *, align=False, antialias=False, by_scale=False):
    attrs = {
        "mode": kind,
        "coordinate_transformation_mode": "align_corners" if align else "pytorch_half_pixel",
    }
    options = {"mode": LINEAR[len(spatial)] if kind == "linear" else "bicubic", "align_corners": align}
    if kind == "nearest":
        attrs, options = NEAREST, {"mode": kind}
    if antialias:
        attrs |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    scales = Fixed(np.array([1, 1, *np.divide(sizes, spatial)], np.float32))
    return Sample(
        "Resize",
        [(2, 3, *spatial), None, *([scales] if by_scale else [None, [2, 3, *sizes]])],
        lambda x: F.interpolate(x, sizes, antialias=antialias, **options),
        attrs,
    )


PLANES = [((4, 5), (8, 10)), ((4, 5), (7, 3)), ((5, 31), (5, 47)), ((1, 1), (3, 2))]
OTHER_RANKS = [((5,), (10,)), ((7,), (3,)), ((2, 3, 4), (4, 5, 3))]
# Long enough for products by blocks, and for gathers.
LONG = [((70, 80), (140, 160)), ((128,), (2,)), ((4096,), (8192,)), ((4096,), (512,)), ((4096, 2), (8192, 4))]
SAMPLES = [
    *(resize(*shapes, "nearest") for shapes in PLANES + OTHER_RANKS + LONG),
    *(resize(*shapes, "linear") for shapes in PLANES + OTHER_RANKS + LONG),
    *(resize(*shapes, "linear", align=True) for shapes in PLANES + OTHER_RANKS),
    *(resize(*shapes, "cubic", align=align) for shapes in PLANES for align in (False, True)),
    *(resize((4, 8), (8, 2), kind, by_scale=True) for kind in ("nearest", "linear", "cubic")),
    *(
        resize(*shapes, kind, antialias=True)
        for shapes in [((9, 90), (4, 37)), ((4, 9), (7, 2))]
        for kind in ("linear", "cubic")
    ),
]
