import numpy as np
import torch

from onward.ir import constant
from onward.ir.ops.indexing import segment_sum
from tests.passes.autodiff.sample import Sample, cross, tied

ELEMENTS = np.array([[0, 2, 2], [-1, 0, 2]])
TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def ids(count, shape):
    """Half of the ids are one and the same, as padding is, so that runs of equal ids span many blocks."""
    rng = np.random.default_rng(3)
    return np.where(rng.random(shape) < 0.5, 5, rng.integers(-count, count, shape))


def gather(shape, indices, axis=0):
    where = (slice(None),) * (axis % len(shape)) + (torch.tensor(indices),)
    return Sample("Gather", [shape, np.array(indices)], lambda x: x[where], {"axis": axis})


def gather_nd(indices, batch_dims):
    columns = torch.tensor(indices).unbind(-1)
    batch = [torch.arange(2)[:, None]] * batch_dims
    return Sample("GatherND", [(2, 3, 4), indices], lambda x: x[*batch, *columns], {"batch_dims": batch_dims})


def scatter(reduction, axis, operands):
    def reference(x, updates):
        positions = torch.tensor(ELEMENTS) % x.shape[axis]
        return x.scatter_reduce(axis, positions, updates, TORCH_REDUCTIONS[reduction])

    inputs = [operands[0], ELEMENTS, operands[1]]
    return Sample("ScatterElements", inputs, reference, {"axis": axis, "reduction": reduction})


def top_k(axis, largest):
    attrs = {"axis": axis, "largest": largest}
    return Sample("TopK", [(4, 5), [2]], lambda x: x.topk(2, axis, bool(largest)), attrs, outputs=2)


SAMPLES = [
    *(
        gather((5, 6, 7), indices, axis)
        for indices in (2, -1, [0, 2, 4], [3, 2, 1], [4, 0, 1], [3, 0, 4, 1, 2], [[0, -1], [4, 0]])
        for axis in (0, 1, -1)
    ),
    *(gather((7, width), ids(7, (3, 9))) for width in (2, 32)),
    *(gather((90, 32), ids(90, shape)) for shape in [(2,), (4, 32), (129,), (37, 61)]),
    gather((4, 90, 8), ids(90, (200,)), 1),
    *(
        Sample(
            "GatherElements",
            [(3, 4), ELEMENTS],
            lambda x, a=a: x.gather(a, torch.tensor(ELEMENTS) % x.shape[a]),
            {"axis": a},
        )
        for a in (0, -1)
    ),
    Sample(
        "onward.SegmentSum",
        [(4, 2)],
        lambda x: x.new_zeros(3, 2).index_add(0, torch.tensor([2, 0, 2, 2]), x),
        build=lambda x: segment_sum(x, constant([2, 0, 2, 2]), 3),
    ),
    gather_nd([[1], [0], [1]], 0),
    gather_nd([[[1, -1], [0, 2]], [[1, 2], [0, 0]]], 0),
    gather_nd([[1, 2, 3], [0, 0, -1]], 0),
    gather_nd([[[1], [1]], [[0], [-1]]], 1),
    gather_nd([[[1, 3]], [[0, 2]]], 1),
    *(
        scatter(**case)
        for case in cross(
            reduction=TORCH_REDUCTIONS,
            axis=[0, -1],
            operands=[[(3, 4), (2, 3)], [tied((3, 4)), tied((2, 3))]],
        )
    ),
    Sample(
        "ScatterElements",
        [(2, 4), [[3, 0], [1, 2]], (2, 2)],
        lambda x, updates: x.scatter(1, torch.tensor([[3, 0], [1, 2]]), updates),
        {"axis": 1},
    ),
    Sample(
        "ScatterND",
        [(4, 3, 2), [[3, 0], [1, -1]], (2, 2)],
        lambda x, updates: x.index_put((torch.tensor([3, 1]), torch.tensor([0, 2])), updates),
    ),
    *(top_k(**case) for case in cross(axis=[0, -1], largest=[0, 1])),
]
