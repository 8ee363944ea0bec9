"""Each fault of the CUDA kernels: the result is right, and without the workaround the stand-in objects."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import onward
from onward import nn, optim
from onward.backends import BackendChoice
from onward.backends.cuda import lowerings as cuda, workarounds
from onward.errors import OutOfMemoryError
from onward.ir import Graph, TensorType, emit, op, placeholder, type_of
from onward.ir.types import FLOAT32, INT64
from onward.runtime import CPU, Device, Segment
from tests.backends.cuda import kernel_faults
from tests.backends.cuda.stand_in import stand_in_gpu

pytestmark = pytest.mark.filterwarnings("error::onward.OnwardWarning")
generator = np.random.default_rng(0)


def graph_of(function, *types):
    inputs = {f"x{i}": placeholder(type_) for i, type_ in enumerate(types)}
    return Graph(inputs, {f"y{i}": y for i, y in enumerate(function(*inputs.values()))})


def run(device, function, *arrays):
    graph = graph_of(function, *map(type_of, arrays))
    program = BackendChoice("portable", device, 1).backend.program([Segment(graph)], {}, 1)
    program.run(dict(zip(graph.inputs, arrays, strict=True)))
    return [program.variables[name].read() for name in graph.outputs]


def on_gpu(function, *arrays):
    with stand_in_gpu():
        return run(Device("cuda"), function, *arrays)


@contextmanager
def planted(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(workarounds._WORKAROUNDS, name)
        yield


def moves(device, make, x, y, loss="cross_entropy", **settings):
    onward.manual_seed(0)
    trainer = onward.Trainer(make(), loss, optim.SGD(0.1), device=device, **settings)
    before = trainer.model.state_dict()
    for _ in range(2):
        trainer.step(x, y)
    return np.concatenate([(w - before[name]).ravel() for name, w in trainer.model.state_dict().items()])


@pytest.mark.parametrize("count", [32, 33, 65, 1025])
def test_a_concat_of_any_length_is_captured(count):
    x = generator.normal(size=(2, count)).astype(np.float32)
    with stand_in_gpu() as gpu:
        (y,) = run(
            Device("cuda"), lambda x: [op.Concat(*(x.slice(1, i, i + 1) for i in range(count)), axis=-1)], x
        )
    assert gpu.sessions[-1].replays
    np.testing.assert_array_equal(y, x)


def test_a_long_concat_is_refused_under_capture():
    with planted("Concat"), pytest.warns(onward.OnwardWarning, match="at most 32 inputs"):
        on_gpu(lambda x: [op.Concat(*[x] * 33, axis=0)], np.ones(2, np.float32))


class FrozenStack(nn.Module):
    def __init__(self):
        self.body, self.head = nn.Linear(160, 128), nn.Linear(128, 3)
        self.body.freeze()

    def forward(self, x):
        return self.head(self.body(onward.cat([x * i for i in range(40)], 1)))


def test_a_long_concat_in_a_frozen_part_is_captured():
    x, y = generator.normal(size=(4, 4)).astype(np.float32) / 40, np.arange(4) % 3
    with stand_in_gpu() as gpu:
        found = moves("cuda", FrozenStack, x, y)
    assert sum(session.replays for session in gpu.sessions) == 1
    np.testing.assert_allclose(found, moves("cpu", FrozenStack, x, y), atol=1e-6)


def images_with(first, dtype, shape=(2, 2, 6, 6)):
    x = generator.permutation(np.prod(shape)).reshape(shape).astype(dtype)
    x[1, 0, 2, 2] = x[0, 1, 0, 0] = first
    return x


def pooled(**attrs):
    return lambda x: emit("MaxPool", [x], {"kernel_shape": (2, 2), "strides": (2, 2)} | attrs, outputs=2)


@pytest.mark.parametrize(
    ("first", "dtype"), [(np.inf, "f4"), (np.nan, "f4"), (1e9, "f4"), (4096, "f2"), (np.inf, "f2")]
)
def test_max_pooling_finds_a_first_element_that_is_large_or_nan(first, dtype):
    x = images_with(first, dtype)
    values, indices = torch.nn.functional.max_pool2d(torch.from_numpy(x).float(), 2, return_indices=True)
    indices = indices.numpy() + 36 * np.arange(4).reshape(2, 2, 1, 1)
    found = on_gpu(pooled(), x)
    np.testing.assert_array_equal(found[0], values)
    np.testing.assert_array_equal(found[1], indices)
    with planted("MaxPool"):
        assert (on_gpu(pooled(), x)[1] != indices).sum() == 2


@pytest.mark.parametrize(
    "attrs", [{"storage_order": 1}, {"pads": (1, 1, 1, 1), "kernel_shape": (3, 2)}, {"dilations": (2, 2)}]
)
@pytest.mark.parametrize("outputs", [1, 2])
def test_max_pooling_keeps_its_other_settings(attrs, outputs):
    def pool(x):
        return emit("MaxPool", [x], {"kernel_shape": (2, 2), "strides": (2, 2)} | attrs, outputs=outputs)

    x = images_with(np.inf, "f4", (2, 2, 5, 7))
    for found, expected in zip(on_gpu(pool, x), run(CPU, pool, x), strict=True):
        np.testing.assert_array_equal(found, expected)


class Pooled(nn.Module):
    def __init__(self):
        self.gain = nn.Parameter(np.ones((2, 6, 6), np.float32))

    def forward(self, x):
        return nn.MaxPool2d(2)(x * self.gain).flatten(1) * 1e-9


def test_the_gradient_of_max_pooling_goes_to_a_large_first_element():
    x, y = images_with(1e9, "f4"), np.array([0, 1])
    expected = moves("cpu", Pooled, x, y)
    with stand_in_gpu():
        np.testing.assert_allclose(moves("cuda", Pooled, x, y), expected, atol=1e-6)
    with planted("MaxPool"), stand_in_gpu():
        assert abs(moves("cuda", Pooled, x, y) - expected).max() > 1e-3


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "i1", "u1", "?"])
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_integers_are_scattered_exactly(dtype, reduction):
    x, updates = generator.integers(-3, 4, (2, 3, 9)).astype(dtype)
    if dtype[1:] == "8" and reduction != "mul":  # more bits than a float64 has
        x, updates = (each + generator.integers(-1, 2, (3, 9)).astype(dtype) * 2**59 for each in (x, updates))
    x, indices = x[:, :4].copy(), generator.integers(-4, 3, (3, 9))
    expected = x.copy()
    ufunc = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    if dtype[0] == "u" and reduction == "mul":
        updates %= 3
        expected = (x := x % 3).copy()
    ufunc.at(expected, (np.arange(3)[:, None], indices), updates)

    def scatter(*operands):
        return [op.ScatterElements(*operands, axis=1, reduction=reduction)]

    np.testing.assert_array_equal(on_gpu(scatter, x, indices, updates)[0], expected)
    with planted("ScatterElements"), pytest.raises(AssertionError, match="bits of integers"):
        on_gpu(scatter, x, indices, updates)


@pytest.mark.parametrize(("inputs", "outputs"), [(5, 1), (1, 5)])
def test_a_weight_of_one_row_or_column_is_not_summed_in_place(inputs, outputs):
    x, y = (generator.normal(size=(4, width)).astype(np.float32) for width in (inputs, outputs))
    case = (lambda: nn.Linear(inputs, outputs), x, y, "mse")
    with stand_in_gpu():
        np.testing.assert_allclose(
            moves("cuda", *case, accumulate=2), moves("cpu", *case, accumulate=2), atol=1e-6
        )
    with planted("Gemm"), stand_in_gpu(), pytest.raises(AssertionError, match="addend onto itself"):
        moves("cuda", *case, accumulate=2)


def windowed():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.MaxPool2d(2, stride=1, dilation=2),
        nn.ConvTranspose2d(4, 4, 3),
        nn.AvgPool2d(3, stride=1),
        nn.Conv2d(4, 3, 3, stride=2),
        nn.Flatten(),
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_patches_gathered_for_parts_of_the_batch_give_the_same_step(precision, tolerance, monkeypatch):
    x, y = generator.normal(size=(7, 2, 8, 8)).astype(np.float32), np.arange(7)

    def step():
        with stand_in_gpu() as gpu:
            found = moves("cuda", windowed, x, y, precision=precision)
        return found, max(y.size for node in gpu.sessions[-1].graph.nodes for y in node.outputs)

    whole, largest = step()
    monkeypatch.setattr(cuda, "_MAX_PATCH_ELEMENTS", 4000)
    in_parts, largest_part = step()
    assert largest_part <= 4000 < largest
    assert np.linalg.norm(in_parts - whole) < tolerance * np.linalg.norm(whole)


def test_a_tensor_of_2_to_the_31_elements_is_refused():
    graph = graph_of(lambda x, i: [x.take(i)], TensorType(FLOAT32, (4, 2**16)), TensorType(INT64, (2**15,)))
    with pytest.raises(OutOfMemoryError, match=r"Gather .* 2\^31 elements. Use a smaller batch"):
        workarounds.avoid_kernel_faults(graph)
    with pytest.raises(AssertionError, match="overflows int32"):
        kernel_faults.check(graph)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: op.Clip(x, 3, 200), (97, 257, 673)),
        (lambda x: x.transpose((2, 1, 0)), (97, 257, 673)),
        (lambda x: x.take(np.arange(257) % 5, axis=1), (97, 5, 673)),
        (lambda x: x.take(np.arange(97 * 257).reshape(97, 257) % 5), (5, 673)),
        (lambda x: op.Pad(x, [1, 2, 0, 1, 0, 0], 7), (95, 255, 673)),
        (lambda x: op.Pad(x, [0, 2, 0, 0, 0, 0], mode="reflect"), (97, 255, 673)),
    ],
)
def test_a_result_of_2_to_the_24_elements_and_one_is_written_to_its_end(function, shape):
    x = generator.integers(0, 255, shape, np.uint8)
    (found,), (expected,) = on_gpu(lambda x: [function(x)], x), run(CPU, lambda x: [function(x)], x)
    assert found.size == 2**24 + 1 and np.array_equal(found, expected)
    with pytest.raises(AssertionError, match="unwritten"):
        kernel_faults.check(graph_of(lambda x: [function(x)], type_of(x)))
