"""Triton kernels in which each pixel of a channels-last result gathers from pixels of another image."""

import math
from collections.abc import Sequence
from textwrap import indent

from onward.backends.cuda.calls import GpuKernel, Launch
from onward.ir import Node, Shape, TensorType, Value
from onward.ir.ops.kernel import call_kernel
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32

KERNEL_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_TILE, _MAX_CHANNEL_BLOCK = 1024, 128
_MAX_UNROLLED = 16
# Leaves room for the indices that a mask switches off.
_MAX_INT32_ELEMENTS = 1 << 30

_SOURCE = """\
import triton
import triton.language as tl


@triton.jit
def gather({pointers}):
    program = tl.program_id(0){widen}
    row = program // {blocks} * {height} + tl.arange(0, {height})[:, None]
    c = program % {blocks} * {width} + tl.arange(0, {width})[None, :]
    wanted = (row < {rows}) & (c < {channels})
    out = row * {channels} + c
    zeros = tl.zeros(({height}, {width}), tl.float32)
{start}
    for t in {loop}({trips}):
{step}
{end}
"""


def has_plain_floats(node: Node) -> bool:
    """Whether all tensors have elements, and one dtype that is float32 or narrower."""
    dtype = node.outputs[0].dtype
    return dtype in KERNEL_FLOATS and all(
        x.dtype == dtype and min(x.shape) > 0 for x in (*node.operands, *node.outputs)
    )


def gather_pixels(
    name: str,
    inputs: dict[str, Value],
    outputs: dict[str, TensorType],
    trips: Shape,
    *,
    locate: Sequence[str],
    start: str,
    step: str,
    end: str,
) -> tuple[Value, ...]:
    """Runs `start`, then `step` for each index into `trips`, then `end`, on tiles of the first output.

    The code sees the pointers by their names, and a tile's offsets `out` with their mask `wanted`. For each
    axis, `locate` turns the result's coordinate `i` and the trip `k` into the first input's coordinate `j`,
    and may narrow `inside`. `step` then has that input's `pixel`, and its offsets `at` with the mask `found`.
    """
    source, result = next(iter(inputs.values())), next(iter(outputs.values()))
    _, *sizes, channels = result.shape
    rows = math.prod(result.shape[:-1])
    width = min(1 << (channels - 1).bit_length(), _MAX_CHANNEL_BLOCK)
    height, blocks = _TILE // width, -(-channels // width)
    lines = [f"pixel = row // {math.prod(sizes)}", f"inside = row < {rows}"]
    for axis, (code, limit) in enumerate(zip(locate, source.shape[1:-1], strict=True)):
        lines += [f"i = {_digit('row', sizes, axis)}", f"k = {_digit('t', trips, axis)}", code]
        lines += [f"inside = inside & (j >= 0) & (j < {limit})", f"pixel = pixel * {limit} + j"]
    lines += [f"at = pixel * {source.shape[-1]} + c", f"found = inside & (c < {source.shape[-1]})", step]
    code = _SOURCE.format(
        pointers=", ".join([*inputs, *outputs]),
        widen=".to(tl.int64)" if max(source.size, rows * channels) > _MAX_INT32_ELEMENTS else "",
        rows=rows,
        channels=channels,
        height=height,
        width=width,
        blocks=blocks,
        loop="tl.static_range" if math.prod(trips) <= _MAX_UNROLLED else "range",
        trips=math.prod(trips),
        start=indent(start, " " * 4),
        step=indent("\n".join(lines), " " * 8),
        end=indent(end, " " * 4),
    )
    launch = Launch("gather", tuple(range(len(inputs) + len(outputs))), (-(-rows // height) * blocks,))
    return call_kernel(GpuKernel(name, code, calls=(launch,)), [*inputs.values()], [*outputs.values()])


def _digit(number: str, sizes: Sequence[int], axis: int) -> str:
    return f"{number} // {math.prod(sizes[axis + 1 :])} % {sizes[axis]}"
