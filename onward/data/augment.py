"""Random changes to training images, drawn from (seed, epoch, sample) alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from onward.ir import Array

_SMALLEST_AREA, _MOST_STRETCH, _JITTER = 0.7, 1.25, 0.2
_CLEAR_SLANT = 0.5  # in standard deviations; MNIST has 1.1, and CIFAR-10 0.07
_SIDED = re.compile("left|right|clockwise|east|west", re.IGNORECASE)


def epoch_entropy(seed: int, epoch: int) -> np.random.SeedSequence:
    """The seed sequence for all random choices of one epoch. `seed` may be negative."""
    return np.random.SeedSequence(int(seed) % 2**64, spawn_key=(int(epoch),))


def sample_bits(seed: int, epoch: int, samples: NDArray[np.int64]) -> NDArray[np.uint64]:
    """64 random bits for each sample: SplitMix64, which can jump straight to any place in its stream."""
    key = epoch_entropy(seed, epoch).generate_state(1, np.uint64)
    bits: NDArray[np.uint64] = key + samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class CropAndFlip:
    """Pads NCHW images with black, crops them back to size at random, and mirrors half of them."""

    padding: int = 4

    def __call__(self, images: Array, bits: NDArray[np.uint64]) -> Array:
        rows, channels, height, width = images.shape
        pad, offsets = self.padding, 2 * self.padding + 1
        mirrored = (bits & np.uint64(1)).astype(bool)
        top, left = np.divmod((bits >> np.uint64(1)).astype(np.int64) % offsets**2, offsets)

        padded = np.zeros((rows, channels, height + 2 * pad, width + 2 * pad), images.dtype)
        padded[:, :, pad : pad + height, pad : pad + width] = images
        windows = sliding_window_view(padded, (rows, channels, height, width))[0, 0]
        crops: Array = windows[top, left, np.arange(rows)]
        crops[mirrored] = crops[mirrored, :, :, ::-1]
        return crops


@dataclass(frozen=True)
class PhotoAugmentation:
    """For uint8 NCHW images: a crop that is scaled back to size, a mirror image, and a change of colour."""

    flips: bool

    @classmethod
    def suiting(cls, images: Array, class_names: Iterable[str] | None) -> "PhotoAugmentation":
        """A mirror may change the meaning of a grey scan, of "turn left", and of writing, which leans."""
        return cls(
            images.shape[1] > 1 and not any(map(_SIDED.search, class_names or ())) and not _lean(images)
        )

    def __str__(self) -> str:
        return "crop, flip and colour" if self.flips else "crop and colour"

    def __call__(self, images: Array, bits: NDArray[np.uint64]) -> Array:
        moved = self._moved(images, bits, "BILINEAR").astype(np.float32)
        brightness, contrast, saturation = 1 + _JITTER * (2 * _uniforms(bits)[5:, :, None, None, None] - 1)
        grey = moved.mean(axis=1, keepdims=True)
        mean = grey.mean(axis=(2, 3), keepdims=True)
        changed: Array = (mean + (grey + (moved - grey) * saturation - mean) * contrast) * brightness
        return (changed + 0.5).clip(0, 255).astype(np.uint8)

    def masks(self, masks: Array, bits: NDArray[np.uint64]) -> Array:
        """The same crops and mirror images, of [N, H, W] classes."""
        return self._moved(masks[:, None].astype(np.int32), bits, "NEAREST")[:, 0]

    def _moved(self, images: Array, bits: NDArray[np.uint64], resampling: str) -> Array:
        from PIL import Image

        moved, size = np.empty_like(images), np.array(images.shape[:1:-1])
        for image, out, (area, ratio, *place, mirror) in zip(
            images, moved, _uniforms(bits)[:5].T, strict=True
        ):
            side, stretch = np.sqrt(1 - (1 - _SMALLEST_AREA) * area), _MOST_STRETCH ** (ratio - 0.5)
            extent = np.minimum(side * np.array([stretch, 1 / stretch]), 1) * size
            corner = (size - extent) * place
            box = (*corner.tolist(), *np.minimum(corner + extent, size).tolist())
            for plane, new in zip(image, out[..., ::-1] if self.flips and mirror < 0.5 else out, strict=True):
                new[:] = Image.fromarray(plane).resize(size.tolist(), Image.Resampling[resampling], box)
        return moved


def _lean(images: Array) -> bool:
    """Whether the edges of these images slant to one side, as those of their mirror images would not."""
    if min(images.shape[2:]) < 2:
        return False
    slants = []
    for image in images:
        down, across = np.gradient(image, axis=(1, 2))
        slants.append((down * across).sum() / ((down**2 + across**2).sum() + 1e-9))
    return bool(abs(np.mean(slants)) > np.std(slants) * max(_CLEAR_SLANT, 4 / np.sqrt(len(slants))))


def _uniforms(bits: NDArray[np.uint64]) -> Array:
    """Eight numbers from 0 to 1 for each sample."""
    return bits.astype("<u8").view(np.uint8).reshape(-1, 8).T / np.float32(255)
