from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from onward.ir import op
from tests.passes.autodiff.sample import Sample

KINKS_AND_TAILS = np.array([-60, -3, -1, -0.5, 0, 0.5, 1, 3, 60], np.float32)
ACTIVATIONS = [
    ("Relu", {}, F.relu),
    ("LeakyRelu", {}, F.leaky_relu),
    ("LeakyRelu", {"alpha": -2.0}, partial(F.leaky_relu, negative_slope=-2.0)),
    ("ThresholdedRelu", {"alpha": 0.5}, lambda x: F.threshold(x, 0.5, 0)),
    ("Shrink", {}, F.hardshrink),
    ("Shrink", {"lambd": 1.0, "bias": 1.0}, partial(F.softshrink, lambd=1.0)),
    ("Elu", {"alpha": 2.0}, partial(F.elu, alpha=2.0)),
    ("Selu", {}, F.selu),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * F.elu(x, 2.0)),
    ("Celu", {"alpha": 2.0}, partial(F.celu, alpha=2.0)),
    *(("Gelu", {"approximate": kind}, partial(F.gelu, approximate=kind)) for kind in ("none", "tanh")),
    ("Mish", {}, F.mish),
    ("Sigmoid", {}, F.sigmoid),
    ("HardSigmoid", {"alpha": 1 / 6}, F.hardsigmoid),
    ("HardSigmoid", {"alpha": 0.5, "beta": 0.25}, lambda x: F.hardtanh(0.5 * x + 0.25, 0, 1)),
    ("HardSwish", {}, F.hardswish),
    ("Tanh", {}, F.tanh),
    ("Softplus", {}, F.softplus),
    ("Softsign", {}, F.softsign),
]
MASK = np.array([[0, -np.inf, 0], [-np.inf] * 3], np.float32)


def guarded_softmax(x):
    """What PyTorch exports for the Softmax of an attention, whose masked rows it sets to zero."""
    y = op.Softmax(x + MASK)
    return op.Where(op.IsNaN(y), 0, y)


SAMPLES = [
    Sample(
        "Softmax", [(2, 3)], lambda x: torch._safe_softmax(x + torch.tensor(MASK), 1), build=guarded_softmax
    ),
    *(Sample(name, [x], f, attrs) for name, attrs, f in ACTIVATIONS for x in ((3, 4), KINKS_AND_TAILS)),
    *(
        Sample("PRelu", [x, slope], lambda x, slope: torch.where(x > 0, x, slope * x))
        for x, slope in (((2, 3, 4), (3, 1)), ((2, 3), (1,)), ((2, 3), (2, 3)), (KINKS_AND_TAILS, ()))
    ),
    *(
        Sample(name, [(2, 3, 4)], partial(f, dim=axis), {"axis": axis})
        for name, f in (("Softmax", F.softmax), ("LogSoftmax", F.log_softmax))
        for axis in (0, 1, -1)
    ),
]
