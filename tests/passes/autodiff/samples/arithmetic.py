from functools import reduce

import numpy as np
import onnx
import torch

from onward.ir import constant, op
from onward.ir.ops.gradients import scale_gradient
from tests.passes.autodiff.sample import Fixed, Sample, tied, uniform

ANYWHERE = "Neg Abs Exp Erf Sin Cos Atan Sinh Cosh Asinh"
DOMAINS = {
    **dict.fromkeys(ANYWHERE.split(), (-2, 2)),
    **dict.fromkeys(["Tan", "Asin", "Acos", "Atanh"], (-0.9, 0.9)),
    **dict.fromkeys(["Log", "Sqrt", "Reciprocal", "Acosh"], (1.1, 3)),
}
BROADCASTS = [[(3, 4), (3, 4)], [(2, 1, 4), (3, 1)], [(), (2, 3)], [(2, 3), (1,)]]
CONDITION = tied((3, 1)) >= 0


def floats(*elements):
    return np.array(elements, np.float32)


def scalar(element):
    return np.array(element, np.float32)


def evenly(reduction):
    return lambda *xs: reduction(torch.stack(torch.broadcast_tensors(*xs)), 0)


SAMPLES = [
    Sample(
        "onward.ScaleGradient",
        [(2, 3)],
        lambda x: 3 * x - 2 * x.detach(),
        build=lambda x: scale_gradient(x, constant(3, x.dtype)),
    ),
    *(Sample(name, [uniform((3, 4), *span)], getattr(torch, name.lower())) for name, span in DOMAINS.items()),
    *(Sample(name, [(3, 4)], getattr(torch, name.lower())) for name in ("Ceil", "Floor", "Round", "Sign")),
    Sample("Abs", [tied((3, 4))], torch.abs),
    Sample("Identity", [(3,)], torch.clone),
    Sample("Cast", [(3,)], torch.clone, {"to": onnx.TensorProto.DOUBLE}),
    Sample("CastLike", [(3,), np.zeros(2)], lambda x, like: x.clone()),
    *(
        Sample(name, shapes, getattr(torch, name.lower()))
        for name in ("Add", "Sub", "Mul")
        for shapes in BROADCASTS
    ),
    *(Sample("Div", [a, uniform(b, 0.5, 2)], torch.div) for a, b in BROADCASTS),
    *(Sample("Mod", [uniform(a, -5, 5), uniform(b, 0.5, 2)], torch.fmod, {"fmod": 1}) for a, b in BROADCASTS),
    *(Sample("Pow", [uniform(a, 0.5, 2), b], torch.pow) for a, b in BROADCASTS),
    Sample("Pow", [floats(0, 0, 0, 2), floats(0, 1, 2, 0)], torch.pow),
    *(Sample("Pow", [floats(-2, 0, 3), n], lambda x, n=n: x**n) for n in (0.0, 1.0, 2.0, 3.0, 3)),
    Sample("Pow", [floats(-2, 0, 3), [3, 0, 2]], lambda x: x ** torch.tensor([3, 0, 2])),
    Sample("Pow", [Fixed(scalar(2)), (3,)], lambda x: 2**x),
    *(
        Sample("Where", [CONDITION, *shapes], lambda a, b: torch.where(torch.tensor(CONDITION), a, b))
        for shapes in ([(3, 4), (4,)], [(), (2, 1, 1)])
    ),
    *(
        Sample("Clip", [(4, 5), scalar(low), scalar(high)], torch.clamp)
        for low, high in ((-0.5, 0.7), (0.5, -0.5))
    ),
    Sample("Clip", [(4, 5), scalar(0.1)], lambda x, low: x.clamp(min=low)),
    Sample("Clip", [(4, 5), None, scalar(0.1)], lambda x, high: x.clamp(max=high)),
    Sample("Clip", [tied((4, 5)), 0.0, 1.0], lambda x: x.clamp(0, 1)),
    *(
        Sample(name, inputs, reference)
        for name, reference in (("Max", torch.maximum), ("Min", torch.minimum))
        for inputs in (*BROADCASTS, [tied((4, 5)), tied((5,))])
    ),
    Sample("Max", [tied((4, 5)), tied((5,)), tied((4, 1))], evenly(torch.amax)),
    Sample("Min", [(3,)], torch.clone),
    Sample("Sum", [(3,)], torch.clone),
    Sample("Sum", [(2, 3), (3,), (2, 1)], lambda *xs: reduce(torch.add, xs)),
    Sample("Mean", [(2, 3), (3,), (2, 1)], evenly(torch.mean)),
    # An infinite cotangent meets a closed gate, and must not become NaN.
    Sample("Sqrt", [(9,)], lambda x: x.relu().sqrt(), build=lambda x: op.Sqrt(op.Relu(x))),
    Sample("Pow", [(9,)], lambda x: (2 * x.relu()) ** 0.3, build=lambda x: (2 * op.Relu(x)) ** 0.3),
    Sample("Sqrt", [(3, 3)], lambda x: x.clamp(min=0).T.sqrt(), build=lambda x: op.Sqrt(op.Max(x, 0).mT)),
    Sample(
        "Acos",
        [floats(-2, 0.5, 3)],
        lambda x: x.clamp(-1, 1).acos(),
        build=lambda x: op.Acos(op.Clip(x, -1, 1)),
    ),
]
