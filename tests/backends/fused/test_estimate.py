import json

import numpy as np
import pytest

from benchmarks.gpu import estimate
from benchmarks.gpu.__main__ import main
from onward import ir
from onward.backends.cuda import Cuda
from onward.backends.cuda.calls import GpuKernel, Launch
from onward.ir import op
from onward.ir.ops.kernel import call_kernel
from onward.runtime.in_place import order_writes_last
from tests.graphs import graph_of, random_arrays


def counted(function, **shapes):
    return list(estimate.kernels_of(order_writes_last(graph_of(function, random_arrays(**shapes)))))


def test_a_reshape_is_a_copy_only_as_a_result():
    assert counted(lambda x: op.Relu(x.reshape((6,))), x=(2, 3)) == [("Relu", 48)]
    assert counted(lambda x: op.Relu(x).reshape((6,)), x=(2, 3)) == [("Relu", 48), ("copy", 48)]


def test_the_addend_of_a_gemm_is_written_and_read_again():
    found = counted(lambda a, b, c: op.Gemm(a, b, c), a=(2, 3), b=(3, 5), c=(5,))
    assert found == [("Gemm's addend", 4 * (5 + 10)), ("Gemm", 4 * (6 + 15 + 2 * 10))]


def test_a_gather_reads_only_what_it_picks():
    assert counted(lambda x: x.take(np.int32([1, 4])), x=(100, 3)) == [("Gather", 8 + 2 * 24)]


def test_ordering_the_writes_in_place_costs_nothing():
    assert counted(lambda w: {"y": op.Exp(w), "next.w": -w}, w=(4,)) == [("Exp", 32), ("Neg", 32)]


def test_each_launch_counts_with_its_own_buffers_and_temporaries():
    def two_launches(x):
        kernel = GpuKernel("Twice", "", calls=(Launch("a", (0, 2), (1,)), Launch("b", (2, 1), (1,))))
        return call_kernel(kernel, [x], [x.type, ir.TensorType(x.dtype, (100,))])[0]

    assert counted(two_launches, x=(3,)) == [("Twice", 412), ("Twice", 412)]


@pytest.mark.long
def test_both_steps_reach_their_goals(capsys):
    assert main(["--estimate", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found.keys() == {"resnet50", "bert"}
    for name, gigabytes in {"resnet50": 32, "bert": 18}.items():
        assert 200 < found[name]["kernels"] <= 900
        assert 10 < found[name]["gigabytes"] <= gigabytes


@pytest.mark.long
def test_standard_ops_miss_the_goals_by_far():
    for name, goal in estimate.GOALS.items():
        found = estimate.totals(estimate.estimate(name, Cuda(device=estimate.GPU)).values())
        assert all(found[key] > 3 * most for key, most in goal.items())
