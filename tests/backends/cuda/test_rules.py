"""The samples of all gradient rules, lowered for CUDA and run with its kernels' faults."""

import pytest

from onward.backends.cuda import Cuda, lowerings as cuda
from onward.backends.cuda.workarounds import avoid_kernel_faults
from tests.backends.cuda import kernel_faults
from tests.graphs import run
from tests.passes.autodiff.test_rules import SAMPLES, assert_as_expected, differentiated

_TOUCHED = ("Gemm", "MaxPool", "MaxUnpool")


@pytest.mark.parametrize(
    "sample",
    [pytest.param(s, id=str(s), marks=() if s.op in _TOUCHED else pytest.mark.long) for _, s in SAMPLES],
)
def test_a_rule_agrees_with_pytorch_on_patches_of_one_row_at_a_time(sample, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_PATCH_ELEMENTS", 1)
    graph, feeds, expected = differentiated(sample)
    graph = avoid_kernel_faults(Cuda().finish(graph))
    kernel_faults.check(graph)
    assert_as_expected(run(kernel_faults.as_cuda_computes(graph), feeds), expected)
