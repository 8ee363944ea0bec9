import numpy as np
import pytest

from onward.ir import op
from onward.ir.ops.packed import unpack_blocks
from tests.backends.cpu.harness import (
    MACHINES,
    assert_agrees,
    graph_for,
    kernel_names,
    needs_native,
    normal,
    seeds,
)

pytestmark = [needs_native, pytest.mark.usefixtures("without_loops")]


def packed(rng, rows, columns, bits=4, size=32, zeros=None):
    blocks = -(-columns // size)
    arrays = {"codes": rng.integers(0, 256, (rows, blocks, size * bits // 8), np.uint8)}
    arrays |= normal(rng, scales=(rows, blocks))
    if zeros == "float":
        arrays |= normal(rng, zeros=(rows, blocks))
    if zeros == "packed":
        arrays["zeros"] = rng.integers(0, 256, (rows, -(-blocks * bits // 8)), np.uint8)

    def unpack(codes, scales, zeros=None):
        return unpack_blocks(codes, scales, zeros, bits=bits, block_size=size, columns=columns)

    return arrays, unpack


@pytest.mark.parametrize("seed", seeds(3, 45))
def test_the_matmul_unpacks_blocks_forward_and_for_dx(seed):
    rng = np.random.default_rng(seed)
    bits, zeros = (4, 8, 2)[seed % 3], (None, "packed", "float")[(seed + seed // 3) % 3]
    size = int(rng.choice([16, 32, 128]))
    for _ in range(6):
        tokens, rows, columns = (int(n) for n in rng.choice([2, 5, 32, 50, 131, 300, 640], 3))
        weight, unpack = packed(rng, rows, columns, bits, size, zeros)
        arrays = normal(rng, x=(2, tokens, columns), g=(tokens, rows), bias=(rows,)) | weight

        def products(x, g, bias, *weight, unpack=unpack):
            w = unpack(*weight)
            return [x @ w.mT, g @ w, op.Gemm(x.take(0), w, bias, transB=1, alpha=0.5), w @ x.take(1).mT]

        names = kernel_names(
            assert_agrees(graph_for(products, arrays), arrays, MACHINES[seed % len(MACHINES)])
        )
        assert names.count("quantized_matmul") == 4


@pytest.mark.parametrize(
    ("axis", "start", "stays_packed"), [(0, 7, True), (1, 32, True), (1, 7, False)], ids=str
)
def test_a_slice_stays_packed_if_its_vectors_lie_within_blocks(axis, start, stays_packed):
    rng = np.random.default_rng(0)
    weight, unpack = packed(rng, 96, 96)
    arrays = normal(rng, x=(9, 50 if axis else 96)) | weight
    graph = graph_for(lambda x, *weight: x @ unpack(*weight).slice(axis, start, start + 50).mT, arrays)
    names = kernel_names(assert_agrees(graph, arrays, MACHINES[0]))
    assert names == (["quantized_matmul"] if stays_packed else ["unpack", "matmul"])
