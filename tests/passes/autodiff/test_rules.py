import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

from onward import ir, passes
from onward.backends import PORTABLE, STANDARD
from onward.backends.cuda import Cuda
from onward.ir.ops.codes import TRAINED
from onward.ir.ops.collectives import SUM
from onward.passes.autodiff import registry
from tests.graphs import run
from tests.passes.autodiff.sample import Fixed

FOLDER = Path(__file__).parent / "samples"
FAMILIES = sorted(".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in FOLDER.rglob("*.py"))
SAMPLES = [
    (family, sample)
    for family in FAMILIES
    for sample in importlib.import_module(f"tests.passes.autodiff.samples.{family}").SAMPLES
]


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def differentiated(sample):
    """The graph of its results and gradients, the feeds, and what PyTorch makes of them."""
    rng = np.random.default_rng(0)
    feeds, inputs, operands = {}, {}, []
    for position, given in enumerate(sample.inputs):
        operand = rng.standard_normal(given).astype(np.float32) if isinstance(given, tuple) else given
        if isinstance(operand, np.ndarray) and operand.dtype.kind == "f":
            feeds[f"x{position}"] = operand
            operand = inputs[f"x{position}"] = ir.placeholder(ir.type_of(operand))
        operands.append(operand.array if isinstance(operand, Fixed) else operand)
    if sample.build:
        outputs = as_list(sample.build(*operands))
    else:
        outputs = ir.emit(sample.op, operands, sample.attrs, outputs=sample.outputs)
    forward = passes.prepare(ir.Graph(inputs, {f"y{i}": y for i, y in enumerate(outputs) if y.is_float}))

    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in feeds.values()]
    expected = [y for y in as_list(sample.reference(*tensors)) if y.is_floating_point()]
    cotangents = {
        f"g{i}": rng.standard_normal(y.shape).astype(y.dtype) for i, y in enumerate(forward.outputs.values())
    }
    projection = sum((y * torch.tensor(g)).sum() for y, g in zip(expected, cotangents.values(), strict=True))
    expected += torch.autograd.grad(projection, tensors, materialize_grads=True)

    seeds = {name: ir.placeholder(ir.type_of(g)) for name, g in cotangents.items()}
    found = passes.gradients(
        zip(forward.outputs.values(), seeds.values(), strict=True), list(inputs.values())
    )
    results = forward.outputs | {
        f"d{name}": ir.full(x.type, 0) if g is None else g
        for (name, x), g in zip(inputs.items(), found, strict=True)
    }
    return ir.Graph(inputs | seeds, results), feeds | cotangents, expected


def assert_as_expected(found, expected):
    for (name, actual), wanted in zip(found.items(), expected, strict=True):
        assert actual.shape == wanted.shape, name
        np.testing.assert_allclose(actual, wanted.detach(), rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("sample", [pytest.param(s, id=f"{family}:{s}") for family, s in SAMPLES])
def test_rule_agrees_with_pytorch(sample):
    graph, feeds, expected = differentiated(sample)
    on_cuda = [Cuda()] if "Conv" in sample.op or "Pool" in sample.op else []
    for target in (STANDARD, PORTABLE, *on_cuda):
        assert_as_expected(run(target.finish(graph), feeds), expected)


def test_every_rule_has_a_sample():
    ruled = {*registry.INPUT_RULES, *registry.JOINT_RULES, *registry.COMPOSITES}
    # tests/training/test_ranks.py and tests/frontend/imported/quantized cover these two.
    assert ruled - {sample.op for _, sample in SAMPLES} == {SUM, TRAINED}
