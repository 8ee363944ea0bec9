import numpy as np
import pytest

from onward.backends.cuda.calls import Convolution
from onward.ir import op
from onward.ir.types import BFLOAT16, FLOAT32, FLOAT64
from tests.backends.cpu.harness import kernel_names, seeds
from tests.backends.cpu.lowerings.test_convolution import random_geometry
from tests.backends.fused.images.harness import DTYPES, assert_agrees, small_integers, with_gradients
from tests.backends.fused.loops.harness import FUSED, kernels


def calls_in(graph):
    return [call for kernel in kernels(graph) for call in kernel.calls if isinstance(call, Convolution)]


def random_layer(rng):
    image, kernel, attrs = random_geometry(rng)
    group, (channels, filters) = int(rng.choice([1, 1, 2, 5])), rng.choice([1, 1, 3, 4, 9], 2).tolist()
    x, w = (int(rng.integers(1, 3)), group * channels, *image), (group * filters, channels, *kernel)
    return x, w, attrs | {"group": group}


@pytest.mark.parametrize("seed", seeds(18, 240))
def test_a_random_convolution_agrees_with_the_portable_target(seed):
    rng = np.random.default_rng(seed)
    x, w, attrs = random_layer(rng)
    arrays = small_integers(rng, x=x, w=w)
    fused = assert_agrees(lambda x, w: op.Conv(x, w, **attrs), arrays, DTYPES[seed % 3])
    assert len(calls_in(fused)) + kernel_names(fused).count("Gemm") == 3


@pytest.mark.parametrize("seed", seeds(9, 90))
def test_a_random_transposed_convolution_agrees_with_the_portable_target(seed):
    rng = np.random.default_rng([seed, 1])
    x, w, attrs = random_layer(rng)
    y = with_gradients(lambda x, w: op.Conv(x, w, **attrs), small_integers(rng, x=x, w=w)).outputs["y0"]
    attrs["output_padding"] = [int(rng.integers(stride)) for stride in attrs["strides"]]
    # Padding that is wider than the kernel would leave no output.
    reach = np.tile((np.array(w[2:]) - 1) * attrs["dilations"], 2)
    attrs["pads"] = np.minimum(attrs["pads"], reach // 2).tolist()
    arrays = small_integers(rng, x=y.shape, w=w)
    fused = assert_agrees(lambda x, w: op.ConvTranspose(x, w, **attrs), arrays, DTYPES[seed % 3])
    assert len(calls_in(fused)) + kernel_names(fused).count("Gemm") == 3


def test_a_bias_is_added():
    arrays = small_integers(np.random.default_rng(0), x=(2, 8, 4, 5), w=(3, 8, 2, 2), bias=(3,))
    assert_agrees(op.Conv, arrays, FLOAT32)


def test_a_pointwise_layer_is_a_matmul_but_for_its_weight_gradient():
    arrays = small_integers(np.random.default_rng(0), x=(2, 8, 3, 5), w=(6, 8, 1, 1))
    fused = assert_agrees(op.Conv, arrays, BFLOAT16)
    assert kernel_names(fused).count("Gemm") == 2
    assert [call.kind for call in calls_in(fused)] == ["weight gradient"]


def test_a_pointwise_layer_of_constants_in_bfloat16():
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, x=(2, 8, 3, 3), w=(4, 8, 1, 1)).values()
    assert_agrees(lambda bias: op.Conv(x, w, bias), small_integers(rng, bias=(4,)), BFLOAT16)


def test_a_first_layer_gets_a_fourth_channel_once():
    arrays = small_integers(np.random.default_rng(0), x=(2, 3, 9, 8), w=(8, 3, 7, 7))
    fused = assert_agrees(lambda x, w: op.Conv(x, w, strides=[2, 2], pads=[3] * 4), arrays, BFLOAT16)
    assert {(call.images, call.window.before) for call in calls_in(fused)} == {((2, 4, 9, 8), (3, 3))}
    assert kernel_names(fused).count("Pad") == 2  # the images and the weights


@pytest.mark.parametrize(("size", "pads"), [(7, 0), (8, 1)])
def test_images_are_padded_only_if_cudnn_cannot(size, pads):
    """Both have more padding at the end than at the start, but the odd size leaves it unread."""
    arrays = small_integers(np.random.default_rng(0), x=(1, 8, size, size), w=(2, 8, 3, 3))
    fused = assert_agrees(lambda x, w: op.Conv(x, w, strides=[2, 2], pads=[0, 0, 1, 1]), arrays, FLOAT32)
    assert kernel_names(fused).count("Pad") == pads


@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [((1, 2, 3, 3), (2, 2, 2, 2), FLOAT64), ((1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2), FLOAT32)],
)
def test_what_cudnn_is_not_asked_for_stays_with_standard_ops(x, w, dtype):
    arrays = small_integers(np.random.default_rng(0), x=x, w=w)
    assert not calls_in(FUSED.finish(with_gradients(op.Conv, arrays, dtype)))
