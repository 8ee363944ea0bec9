"""Triton code that serves all shapes. A kernel's source is one of these files, after its constants."""

import os
from functools import cache
from pathlib import Path

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"


def specialised(name: str, functions: str = "", /, **constants: float | str) -> str:
    """`functions` is further code that the file calls."""
    lines = "".join(f"{key} = tl.constexpr({value!r})\n" for key, value in constants.items())
    return f"{_HEADER}{lines}\n\n{functions}{_text(name)}"


@cache
def _text(name: str) -> str:
    return Path(__file__).with_name(f"{name}.triton").read_text("utf-8")


def dot_precision() -> str:
    """How `tl.dot` takes float32. It follows the variable that cuBLAS and cuDNN obey."""
    return "ieee" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else "tf32"


def padded_size(size: int, least: int = 16) -> int:
    """Triton's blocks are powers of two, and those of `tl.dot` are at least 16 long."""
    return max(1 << (size - 1).bit_length(), least)


def count_blocks(size: int, block: int) -> int:
    return -(-size // block)
