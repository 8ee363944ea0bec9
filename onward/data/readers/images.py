"""Decodes image files into rows of one size."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onward.data.readers.files import errors_about, opened
from onward.data.readers.limits import MAX_PIXELS
from onward.errors import DataError
from onward.ir import Array

ImageShape = tuple[int, int, int]  # channels, height, width

# Pillow reads more formats, but some of those run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_THREADS = 4
# Smaller images spend their time in Python, where threads only contend for the GIL.
_BYTES_WORTH_A_THREAD = 1 << 13


def shape_of(path: Path) -> ImageShape:
    """Reads the shape from the header, after the EXIF rotation."""
    with open_image(path) as image:
        width, height = image.size
        # `getexif` decodes a PNG that has no EXIF block in its header. Pillow rotates a TIFF itself.
        if "exif" in image.info and image.getexif().get(_ORIENTATION) in _SIDEWAYS:
            width, height = height, width
        palette = image.getpalette() if image.mode == "P" else None
        grey = palette[0::3] == palette[1::3] == palette[2::3] if palette else image.mode in _GREY_MODES
        return 1 if grey else 3, height, width


def decode(paths: Sequence[Path], shape: ImageShape) -> Array:
    """Returns uint8 NCHW. Images are turned upright, composited on white, and resized to `shape`."""
    read = partial(_pixels, shape=shape)
    row_type = np.dtype((np.uint8, shape))
    if len(paths) > 1 and paths[0].is_file() and paths[0].stat().st_size >= _BYTES_WORTH_A_THREAD:
        with ThreadPoolExecutor(_THREADS) as pool:
            return np.fromiter(pool.map(read, paths), row_type, len(paths))
    return np.fromiter(map(read, paths), row_type, len(paths))


def _pixels(path: Path, shape: ImageShape) -> Array:
    channels, height, width = shape
    with open_image(path) as stored:
        side = 2 * max(height, width)
        stored.draft(None, (side, side))  # a large JPEG is decoded at a fraction of its size
        ImageOps.exif_transpose(stored, in_place=True)
        image = _opaque(_eight_bits(stored)).convert({1: "L", 4: "RGBA"}.get(channels, "RGB"))
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, -1).transpose(2, 0, 1)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit and float images, which `convert` would clip."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    scaled = np.nan_to_num(np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@cache
def _formats() -> list[str]:
    # Pillow warns of corrupt metadata, which does not matter here, and of sizes that the limit allows.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    with errors_about(path), opened(path) as file:
        try:
            with Image.open(file, formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError as error:
            raise DataError(f"It has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from error
        except UnidentifiedImageError as error:
            raise DataError("This is not an image. Remove it, or save it as PNG or JPEG.") from error
        except Exception as error:  # Pillow's decoders raise nearly anything on a corrupt file.
            raise DataError(f"It is damaged or cut short ({error}). Remove or replace it.") from error
