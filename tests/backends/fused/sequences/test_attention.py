import math
from types import SimpleNamespace

import numpy as np
import pytest

from onward import ir, passes
from onward.backends import PORTABLE
from onward.backends.cuda.launcher.cubins import compile_functions, functions_in
from onward.ir import op
from onward.ir.ops.attention import attend, band_mask, merge_heads, split_heads
from onward.ir.ops.flash_attention import ATTENTION
from onward.ir.ops.kernel import kernel_of
from onward.ir.ops.random_mask import keep_mask
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu import harness as cpu
from tests.backends.cpu.lowerings.test_attention import nan_rows_zeroed, random_mask, softmax
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import FUSED, kernels
from tests.backends.fused.sequences.harness import DTYPES, assert_agrees, finished, names, with_gradients

KERNELS = ["attention", "attention dq", "attention dk, dv"]
LOWEST = np.finfo(np.float32).min
SEED = {"seed": np.array(7)}


def operands(batch=(2, 2), queries=20, keys=24, size=8, value_size=8, shared=None):
    shared = batch if shared is None else shared
    shapes = {"q": (*batch, queries, size), "k": (*shared, keys, size), "v": (*shared, keys, value_size)}
    return cpu.normal(np.random.default_rng(0), **shapes)


def dropped(x, seed, rows=2, p=0.3):
    key = SimpleNamespace(seed=seed, update=seed, first_row=seed, site=0, rows=rows)
    return x * (keep_mask(key, x.shape, p).astype(x.dtype) * (1 / (1 - p)))


def repeated(x, times):
    batch, heads, *matrix = x.shape
    return x.unsqueeze(2).expand((batch, heads, times, *matrix)).reshape((batch, heads * times, *matrix))


def fused(function, arrays):
    return FUSED.fuse_forward(passes.prepare(cpu.graph_for(function, arrays)))


def assert_fuses(function, arrays, dtype=FLOAT32, trained=3):
    graph = assert_agrees(function, arrays, trained, dtype)
    assert [name for name in names(graph) if name in KERNELS] == KERNELS
    return graph


@pytest.mark.parametrize("seed", cpu.seeds(7, 126))
def test_the_kernels_on_random_shapes_and_masks(seed):
    rng = np.random.default_rng(seed)
    batch = [(), (2,), (1, 1), (2, 1, 1)][rng.integers(4)]
    queries, keys = rng.choice([1, 7, 32, 64, 70, 129, 150], 2).tolist()
    arrays = operands(batch, queries, keys, *rng.choice([1, 5, 16, 24, 67], 2).tolist()) | SEED
    if seed % 7 < 6:
        arrays["allowed"] = random_mask(rng, seed % 7, batch, queries, keys)
    filling, drops = [-math.inf, LOWEST, -1e4][rng.integers(3)], rng.integers(2)
    if (
        filling != LOWEST and "allowed" in arrays
    ):  # a row that is all filling would be NaN, or keep few digits
        arrays["allowed"] |= ~arrays["allowed"].any(-1, keepdims=True)

    def function(q, k, v, seed, allowed=None):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = softmax(scores if allowed is None else scores + op.Where(allowed, 0.0, filling))
        return (dropped(weights, seed, rows=1) if drops else weights) @ v

    # With one key, the gradients of q and k are zero, so 16 bits would leave nothing but rounding errors.
    assert_fuses(function, arrays, DTYPES[seed % 3] if keys > 1 else FLOAT32)


def by_repeating(q, k, v, seed):
    return dropped(
        softmax(q @ repeated(k, 2).mT + op.Where(band_mask(20, 24), 0.0, LOWEST)), seed
    ) @ repeated(v, 2)


SHARED = {
    "stacked": lambda q, k, v, seed: attend(q, k, v).output,
    "stacked, with a mask and dropout": lambda q, k, v, seed: (
        attend(q, k, v, [band_mask(20, 24, -3)], dropout=lambda weights: dropped(weights, seed)).output
    ),
    "repeated": by_repeating,
    "broadcast": lambda q, k, v, seed: softmax(q @ k.slice(1, 0, 1).mT) @ v.slice(1, 1, 2),
}


@pytest.mark.parametrize("way", SHARED)
def test_shared_keys_are_not_copied(way):
    arrays = operands((2, 4), shared=(2, 2)) | SEED
    graph = assert_fuses(SHARED[way], arrays)
    (last,) = (node for node in graph.nodes if kernel_of(node) and kernel_of(node).name == KERNELS[2])
    assert max(x.size for x in (*last.operands[1:3], *last.outputs)) <= arrays["k"].size


def test_a_large_group_of_heads_is_split_among_programs():
    arrays = operands((1, 12), 180, 20, shared=(1, 2)) | {
        "allowed": np.arange(20) < np.arange(4, 16)[:, None, None]
    }
    graph = assert_fuses(lambda q, k, v, allowed: attend(q, k, v, [allowed]).output, arrays, BFLOAT16)
    assert [kernel.calls[0].grid for kernel in kernels(graph) if kernel.name == KERNELS[2]] == [(4,)]


WRITTEN = {
    "keys shared across the batch": lambda q, k, v: softmax(q @ k.slice(0, 0, 1).mT) @ v.slice(0, 1, 2),
    "only the keys shared": lambda q, k, v: softmax(q @ k.slice(1, 0, 1).mT) @ v,
    "keys that lie by columns": lambda q, k, v: softmax(q @ k.reshape((2, 2, 8, 24))) @ v,
    "reversed keys": lambda q, k, v: softmax(q @ k.slice(2, -1, -25, -1).mT) @ v,
    "keys that are values": lambda q, k, v: softmax(q @ k.mT) @ k + v.sum(),
    "a finite filling": lambda q, k, v: softmax(op.Where(band_mask(20, 24), q @ k.mT, -1e9)) @ v,
    "rows that are all filling": lambda q, k, v: (
        softmax(op.Where(~band_mask(20, 24, -3), -1e9, q @ k.mT)) @ v
    ),
    "a bias": lambda q, k, v: (
        softmax(q @ k.mT + np.linspace(-3, 3, 48, dtype=np.float32).reshape(2, 1, 24)) @ v
    ),
}


@pytest.mark.parametrize("way", WRITTEN)
def test_ways_to_write_it(way):
    assert_fuses(WRITTEN[way], operands())


LEFT_ALONE = {
    "a mild filling": lambda q, k, v, seed: softmax(op.Where(band_mask(20, 24), q @ k.mT, -5)) @ v,
    "dropout of whole keys": lambda q, k, v, seed: (
        (softmax(q @ k.mT) * dropped(ir.constant(np.ones((2, 1, 1, 24), np.float32)), seed).node.operands[1])
        @ v
    ),
    "rows that change their head": lambda q, k, v, seed: (
        softmax(q @ k.mT).reshape((2, 1, 40, 24)) @ v.slice(1, 0, 1)
    ),
    "large heads": lambda q, k, v, seed: softmax(q @ k.mT) @ op.Tile(v, [1, 1, 1, 33]),
}


@pytest.mark.parametrize("way", LEFT_ALONE)
def test_what_only_looks_like_it_is_left_alone(way):
    assert all(node.op != ATTENTION for node in fused(LEFT_ALONE[way], operands() | SEED).nodes)


def test_the_portable_expansion_takes_shared_keys_and_dropout():
    arrays = operands((2, 4), shared=(2, 2)) | SEED
    graphs = fused(by_repeating, arrays), passes.prepare(cpu.graph_for(by_repeating, arrays))
    found, expected = (cpu.run(PORTABLE.finish(with_gradients(graph, 3)), arrays) for graph in graphs)
    assert any(node.op == ATTENTION for node in graphs[0].nodes)
    cpu.assert_same_results(found, found, expected, 1e-5)


@pytest.mark.parametrize(("batch", "queries", "keys"), [((2, 3), 30, 20), ((2, 1), 3, 520), ((4,), 5, 7)])
def test_dropout_keeps_the_same_weights_as_on_the_portable_target(batch, queries, keys):
    """With values that are rows of the identity, the result shows the weights of the last keys."""
    arrays = operands(batch, queries, keys) | SEED
    arrays["v"] = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, -64:], (*batch, keys, min(keys, 64)))

    def function(q, k, v, seed):
        return dropped(softmax(q @ k.mT), seed) @ v

    (expected,) = cpu.run(PORTABLE.finish(cpu.graph_for(function, arrays)), arrays).values()
    graph = finished(function, arrays, 0)
    assert "attention" in names(graph) and 0.2 < (expected == 0).mean() < 0.4
    np.testing.assert_array_equal(run(graph, arrays)["y0"] == 0, expected == 0)


@pytest.mark.parametrize(("filling", "dtype"), [(-math.inf, FLOAT32), (LOWEST, BFLOAT16)])
def test_a_query_that_may_look_nowhere(filling, dtype):
    arrays = operands((1, 1), 70, 140) | {"allowed": np.arange(140) < np.arange(70)[:, None] // 40 * 50}

    def function(q, k, v, allowed):
        weights = softmax(q @ k.mT * 0.3 + op.Where(allowed, 0.0, filling))
        return nan_rows_zeroed(weights) @ v

    if filling == LOWEST:
        assert_fuses(function, arrays, dtype)
        return
    # Written with standard ops, the gradient is NaN. The op's own expansion says what it should be.
    expected = cpu.run(PORTABLE.finish(with_gradients(fused(function, arrays), 3)), arrays)
    found = run(finished(function, arrays, 3), arrays)
    assert not expected["y0"][:, :, :40].any() and all(np.isfinite(y).all() for y in found.values())
    cpu.assert_same_results(found, found, expected, 1e-5)


def test_without_zeroing_such_a_query_gives_nan():
    arrays = operands()
    graph = finished(
        lambda q, k, v: softmax(op.Where(band_mask(20, 24, -1), q @ k.mT, -math.inf)) @ v, arrays, 0
    )
    (y,) = run(graph, arrays).values()
    assert np.isnan(y[:, :, 0]).all() and np.isfinite(y[:, :, 1:]).all()


def test_blocks_that_the_mask_rules_out_are_never_read():
    """NaN in such a block would spread, even with a weight of zero."""
    arrays = operands((1, 1), 256, 256)

    def causal(q, k, v):
        return attend(q, k, v, [band_mask(256, 256)]).output

    graph = assert_fuses(causal, arrays)
    assert not any("Max" in name for name in names(graph))  # a constant mask's tables are constants
    late, early = ({name: x.copy() for name, x in arrays.items()} for _ in range(2))
    late["v"][:, :, 128:], early["q"][:, :, :128] = np.nan, np.nan
    result, dq, _, _ = run(graph, late).values()
    _, _, dk, dv = run(graph, early).values()
    assert all(
        np.isfinite(y).all() for y in (result[:, :, :128], dq[:, :, :128], dk[:, :, 128:], dv[:, :, 128:])
    )


@pytest.mark.parametrize("tokens_first", [False, True])
def test_packed_projections_are_read_where_they_lie(tokens_first):
    arrays = cpu.normal(np.random.default_rng(0), packed=(20, 2, 48) if tokens_first else (2, 20, 48))

    def function(packed):
        parts = ir.emit("Split", [packed.moveaxis(int(tokens_first), 0), [16] * 3], {"axis": -1}, outputs=3)
        attended = attend(*(split_heads(x, 2) for x in parts)).output
        return merge_heads(attended).moveaxis(0, int(tokens_first))

    assert cpu.kernel_names(assert_fuses(function, arrays, trained=1)) == [*KERNELS, "Concat"]


def test_keys_that_an_exporter_regroups_are_not_copied():
    arrays = cpu.normal(np.random.default_rng(0), q=(2, 20, 16), k=(2, 24, 16), v=(2, 24, 16))

    def function(*projected):
        q, k, v = (split_heads(x, 2) for x in projected)
        return merge_heads(softmax(q @ k.reshape((4, 24, 8)).mT.reshape((2, 2, 8, 24))) @ v)

    assert cpu.kernel_names(assert_fuses(function, arrays)) == KERNELS


def with_every_option(dtype, size, *, by_rows=True):
    """With `by_rows`, the mask and dropout's multipliers are tiles. Without, they are vectors."""
    length = 256 if by_rows else 520
    arrays = operands((2, 2), length, length, size, size, (2, 1)) | SEED
    arrays["allowed"] = np.ones((2, 1, length if by_rows else 1, length), bool)

    def function(q, k, v, seed, allowed):
        return attend(q, k, v, [allowed], dropout=lambda weights: dropped(weights, seed)).output

    return finished(function, arrays, 3, dtype)


def assert_fits(graphs, capability):
    functions = [f for graph in graphs for f in functions_in(graph) if "def key_gradients" in f.source]
    cubins = compile_functions(functions, capability)
    assert len(cubins) == 3 * len(graphs)
    assert max(cubin.shared_bytes for cubin in cubins.values()) <= 99 * 1024


def test_the_kernels_compile():
    assert_fits([with_every_option(BFLOAT16, 64)], 90)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize("kind", ["bf16", "fp16", "tf32", "ieee"])
def test_every_head_size_fits_into_shared_memory(kind, capability, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0" if kind == "ieee" else "1")
    dtype = {"bf16": BFLOAT16, "fp16": FLOAT16}.get(kind, FLOAT32)
    graphs = [with_every_option(dtype, size) for size in (5, 64, 128, 256)]
    assert_fits([*graphs, with_every_option(dtype, 48, by_rows=False)], capability)
