import numpy as np
import pytest

from onward import ir
from onward.backends.cuda.launcher.cubins import compile_functions, functions_in
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu import harness as cpu
from tests.backends.fused.interpreter import run
from tests.backends.fused.loops.harness import kernels
from tests.backends.fused.sequences.harness import DTYPES, assert_agrees, finished, names

TRAINED = 6


def layer(steps, batch, width, direction="forward", lengths=None, **attrs):
    count, rng = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    weights = {"w": (count, 4 * width, 5), "r": (count, 4 * width, width), "b": (count, 8 * width)}
    arrays = cpu.normal(rng, x=(steps, batch, 5), **weights, h=(count, batch, width), c=(count, batch, width))
    arrays["r"] *= width**-0.5
    arrays["w"] *= 0.4
    if lengths is not None:
        arrays["lengths"] = np.asarray(lengths, np.int32)

    def function(x, w, r, b, h, c, lengths=None):
        options = {"hidden_size": width, "direction": direction, **attrs}
        return ir.emit("LSTM", [x, w, r, b, lengths, h, c], options, outputs=3)

    return function, arrays


def launches(graph):
    return [len(kernel.calls) for kernel in kernels(graph) if kernel.name.startswith("LSTM")]


@pytest.mark.parametrize("seed", cpu.seeds(6, 72))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    steps, batch, is_wide = int(rng.choice([1, 2, 4])), int(rng.choice([1, 3, 17])), seed % 2
    width = int(rng.choice([65, 80] if is_wide else [1, 16, 21, 64]))
    direction = ["forward", "reverse", "bidirectional"][rng.integers(3)]
    lengths = rng.integers(0, steps + 1, batch) if rng.integers(3) else None
    graph = assert_agrees(*layer(steps, batch, width, direction, lengths), TRAINED, DTYPES[seed % 3])
    assert launches(graph) == [steps if is_wide else 1] * (4 if direction == "bidirectional" else 2)


@pytest.mark.parametrize("width", [5, 65])
def test_lengths_and_both_directions(width):
    assert_agrees(*layer(3, 4, width, "bidirectional", [3, 0, 1, 2]), TRAINED)


@pytest.mark.long
def test_the_larger_tile(monkeypatch):
    monkeypatch.setattr("onward.backends.cuda.kernels.lstm._ENOUGH_PROGRAMS", 1)
    graph = assert_agrees(*layer(3, 35, 70), TRAINED)
    assert [kernel.calls[0].grid for kernel in kernels(graph) if "LSTM" in kernel.name] == [(2, 3)] * 2


@pytest.mark.parametrize("width", [5, 65])
def test_inference_saves_nothing(width):
    graph = assert_agrees(*layer(3, 2, width), 0)
    assert (
        sum(y.shape == (3, 2, width) for node in graph.nodes if node.op != "Reshape" for y in node.outputs)
        == 1
    )


def test_nan_in_the_padding_has_no_effect():
    function, arrays = layer(3, 2, 4, lengths=[3, 1])
    arrays["x"][1:, 1] = np.nan
    assert all(np.isfinite(y).all() for y in run(finished(function, arrays, TRAINED), arrays).values())


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_mixed_precision_reaches_every_matmul(dtype):
    graph = finished(*layer(3, 2, 4), TRAINED, dtype)
    assert {node.outputs[0].dtype for node in graph.nodes if node.op == "Gemm"} == {dtype}


def test_other_cells_use_standard_ops():
    graph = assert_agrees(*layer(2, 2, 3, clip=0.5), TRAINED)
    assert not any(name.startswith("LSTM") for name in names(graph))


def assert_fits(graphs, capability):
    functions = [f for graph in graphs for f in functions_in(graph) if "def cell_gradient" in f.source]
    assert max(cubin.shared_bytes for cubin in compile_functions(functions, capability).values()) <= 99 * 1024


def test_the_sweeps_compile():
    assert_fits([finished(*layer(9, 32, 64), TRAINED, BFLOAT16)], 90)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize(("dtype", "tf32"), [(FLOAT32, "0"), (FLOAT32, "1"), (FLOAT16, "1"), (BFLOAT16, "1")])
def test_every_tile_fits_into_shared_memory(dtype, tf32, capability, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", tf32)
    layers = layer(9, 32, 64), layer(9, 7, 100), layer(9, 256, 512)
    assert_fits([finished(*each, TRAINED, dtype) for each in layers], capability)
