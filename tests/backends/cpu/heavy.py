"""What the tests of products, convolutions and the LSTM share."""

import numpy as np
import pytest

from onward.ir.ops.kernel import kernel_of


def seeds(quick, long):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(quick, long))]


def normal(rng, **shapes):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def kernel_names(graph):
    """Of all nodes but reshapes."""
    return [kernel.name if (kernel := kernel_of(n)) else n.op for n in graph.nodes if n.op != "Reshape"]
