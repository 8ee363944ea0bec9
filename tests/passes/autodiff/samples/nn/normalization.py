import torch
from torch.nn import functional as F

from onward.ir import op
from onward.ir.ops import normalization
from tests.passes.autodiff.sample import Sample, cross, uniform


def moments(x, axes):
    return x.mean(axes, keepdim=True), x.var(axes, correction=0, keepdim=True)


def training_batch_norm(shape, tail):
    def apply_tail(y, relu, residual):
        y = y + residual[0] if residual else y
        return relu(y) if "relu" in tail else y

    def build(x, scale, bias, *residual):
        y, mean, variance = normalization.training_batch_norm(x, scale, bias, epsilon=1e-3)
        return apply_tail(y, op.Relu, residual), mean, variance

    def reference(x, scale, bias, *residual):
        y = F.batch_norm(x, None, None, scale, bias, training=True, eps=1e-3)
        mean, variance = moments(x, [0, *range(2, x.ndim)])
        return apply_tail(y, F.relu, residual), mean.flatten(), variance.flatten()

    inputs = [shape, shape[1:2], shape[1:2], *[shape] * ("add" in tail)]
    return Sample(normalization.BATCH_NORM, inputs, reference, {"tail": tail}, build=build)


def inference_batch_norm(shape):
    def reference(x, *vectors):
        scale, bias, mean, variance = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
        return (x - mean) / (variance + 0.01).sqrt() * scale + bias

    inputs = [shape, *[shape[1:2]] * 3, uniform(shape[1:2], 0.5, 2)]
    return Sample("BatchNormalization", inputs, reference, {"epsilon": 0.01})


def layer_normalization(axis, scale, bias, outputs):
    def reference(x, scale, bias=0):
        mean, variance = moments(x, list(range(axis % x.ndim, x.ndim)))
        inverse = (variance + 0.01).rsqrt()
        return [(x - mean) * inverse * scale + bias, mean, inverse][:outputs]

    attrs = {"axis": axis, "epsilon": 0.01}
    return Sample("LayerNormalization", [(2, 3, 5), scale, bias], reference, attrs, outputs)


def local_response(size):
    def reference(x):
        squares = F.pad((x * x).movedim(1, -1), [(size - 1) // 2, size // 2])
        return x / (2 + 0.5 * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** 0.6

    return Sample("LRN", [(2, 5, 2, 3)], reference, {"size": size, "alpha": 0.5, "beta": 0.6, "bias": 2.0})


def lp_normalization(p, axis):
    return Sample("LpNormalization", [(2, 3, 4)], lambda x: F.normalize(x, p, axis), {"p": p, "axis": axis})


SAMPLES = [
    *(
        training_batch_norm(**case)
        for case in cross(shape=[(6, 3), (2, 3, 4, 5)], tail=["", "relu", "add", "add relu"])
    ),
    training_batch_norm((9, 2, 512), "add relu"),
    *(inference_batch_norm(shape) for shape in [(4, 3), (2, 3, 4, 5)]),
    layer_normalization(-1, (5,), (5,), 1),
    layer_normalization(-1, (5,), None, 3),
    layer_normalization(1, (3, 5), (3, 5), 2),
    layer_normalization(0, (2, 3, 5), None, 3),
    layer_normalization(1, (5,), (3, 1), 3),
    layer_normalization(-1, (2, 1, 5), None, 1),
    Sample(
        normalization.LAYER_NORM,
        [(4, 6)],
        lambda x: F.layer_norm(x, [6]),
        build=lambda x: normalization.layer_norm(x, None, None, 1e-5)[0],
    ),
    *(
        Sample(
            "InstanceNormalization", [shape, (3,), (3,)], lambda x, w, b: F.instance_norm(x, None, None, w, b)
        )
        for shape in [(2, 3, 5), (2, 3, 4, 5)]
    ),
    Sample(
        "GroupNormalization",
        [(2, 6, 3), (6,), (6,)],
        lambda x, w, b: F.group_norm(x, 2, w, b),
        {"num_groups": 2},
    ),
    *(lp_normalization(**case) for case in cross(p=[1, 2], axis=[1, -1])),
    *(local_response(size) for size in [1, 3, 4, 7]),
    Sample("Dropout", [(3, 4)], torch.clone),
    Sample("Dropout", [(3, 4), 0.5, False], torch.clone, outputs=2),
]
