"""Small fused nodes, written out so that the launcher's tests depend on no lowering."""

from onward.backends.cuda.calls import Convolution, GpuKernel, Launch
from onward.ir import TensorType, Window
from onward.ir.ops.kernel import call_kernel

_IMPORTS = "import triton\nimport triton.language as tl\n"
BLOCK = 128
# Its operands take more than 48 KB of shared memory.
PRODUCT = """short, long = tl.arange(0, 64), tl.arange(0, 512)
a, b = tl.load(x + short[:, None] * 512 + long), tl.load(x + long[:, None] * 64 + short)
tl.store(y + short[:, None] * 64 + short, tl.dot(a, b))"""


def function(body, parameters="x, y", name="run"):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return f"@triton.jit\ndef {name}({parameters}):\n{lines}"


def kernel_node(body, x, *, grid=(1,), buffers=(0, 1), exact=False, **launch):
    """One launch of `body`, which reads `x` and writes `y`."""
    calls = (Launch("run", buffers, grid, **launch),)
    kernel = GpuKernel(name="test", source=_IMPORTS + function(body), calls=calls, exact=exact)
    return call_kernel(kernel, [x], [x.type])[0]


def _elementwise(name, parameters, size, value):
    body = (
        f"i = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})\nm = i < {size}\ntl.store(y + i, {value}, m)"
    )
    return function(body, parameters, name)


def doubled_plus(x, other):
    """`2 * x + other` in two launches, with a temporary between them. It may overwrite `x`."""
    source = _IMPORTS + _elementwise("double", "x, y", x.size, "2 * tl.load(x + i, m)")
    source += _elementwise("add", "a, b, y", x.size, "tl.load(a + i, m) + tl.load(b + i, m)")
    grid = (-(-x.size // BLOCK),)
    calls = (Launch("double", (0, 2), grid), Launch("add", (2, 1, 3), grid, warps=2))
    kernel = GpuKernel(name="doubled plus", source=source, calls=calls, in_place=frozenset({(0, 1)}))
    return call_kernel(kernel, [x, other], [x.type, x.type])[1]


def convolution(kind, a, b, images, weights, **attrs):
    """`a` and `b` are the two tensors that are read, in the order images, weights, results."""
    rank = len(images) - 2
    strides, dilations = attrs.get("strides", (1,) * rank), attrs.get("dilations", (1,) * rank)
    pads = attrs.get("pads", (0,) * 2 * rank)
    sizes = zip(images[2:], weights[2:], pads, pads[rank:], strides, dilations, strict=False)
    output = tuple((n + p + q - (k - 1) * d - 1) // s + 1 for n, k, p, q, s, d in sizes)
    buffers, shape = {
        "forward": ((0, 1, 2), (images[0], weights[0], *output)),
        "input gradient": ((2, 0, 1), images),
        "weight gradient": ((0, 2, 1), weights),
    }[kind]
    call = Convolution(kind, buffers, Window.of(attrs, images[2:], output, weights[2:]), images, weights)
    kernel = GpuKernel(name=kind, source="", calls=(call,))
    return call_kernel(kernel, [a, b], [TensorType(a.dtype, channels_last(shape))])[0]


def channels_last(shape):
    return (shape[0], *shape[2:], shape[1])
