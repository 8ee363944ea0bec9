import numpy as np
import pytest

from onward.ir.ops.indexing import segment_sum
from onward.ir.types import FLOAT32, FLOAT64
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import assert_compiles, fused
from tests.backends.fused.sequences.harness import DTYPES, TOLERANCES, assert_agrees, names


def summed(rows, ids, count):
    arrays = {"rows": rows, "ids": ids}
    return fused(lambda rows, ids: segment_sum(rows, ids, count), arrays), arrays


def assert_sums(rows, ids, count):
    graph, arrays = summed(rows, ids, count)
    expected = np.zeros((count, rows.shape[1]))
    np.add.at(expected, ids, rows.astype(FLOAT64))
    assert set(cpu.kernel_names(graph)) == {"sort ids", "SegmentSum"}
    found = run(graph, arrays, backwards=True)
    cpu.assert_same_results(found, found, {"y0": expected.astype(rows.dtype)}, TOLERANCES[rows.dtype])


@pytest.mark.parametrize("seed", cpu.seeds(4, 48))
def test_random_ids(seed):
    rng = np.random.default_rng(seed)
    length, count = int(rng.choice([1, 2, 17, 64, 65, 150])), int(rng.choice([1, 3, 40, 1000]))
    ids = rng.integers(0, count, length) * (rng.random(length) < rng.choice([0.3, 1]))
    rows = rng.standard_normal((length, rng.choice([1, 7, 64, 130, 300]))).astype(DTYPES[seed % 3])
    assert_sums(rows, ids, count)


@pytest.mark.parametrize(("length", "width"), [(330, 256), pytest.param(4200, 3, marks=pytest.mark.long)])
def test_an_id_that_spans_more_chunks_than_a_program_takes_at_once(length, width):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(length) < 0.99, 2, rng.integers(0, 5, length))
    assert_sums(rng.standard_normal((length, width), FLOAT32), ids, 5)


def test_a_nan_stays_in_its_own_row():
    graph, arrays = summed(np.array([[1], [np.nan], [2]], FLOAT32), np.array([0, 1, 0]), 3)
    np.testing.assert_array_equal(run(graph, arrays)["y0"], [[3], [np.nan], [0]])


def test_it_is_the_gradient_of_an_embedding():
    arrays = cpu.normal(np.random.default_rng(0), table=(9, 5)) | {"ids": np.array([[3, -1, 3], [8, 0, 3]])}
    assert "SegmentSum" in names(assert_agrees(lambda table, ids: table.take(ids), arrays, 1))


@pytest.mark.parametrize("capability", [90, *(pytest.param(n, marks=pytest.mark.long) for n in (80, 120))])
def test_the_kernels_compile(capability):
    assert_compiles([summed(np.zeros((4096, 768), FLOAT32), np.zeros(4096, np.int64), 30522)[0]], capability)
