"""Renders a kernel of the loop IR as one Triton launch, in which each nest has a range of the programs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from onward.backends.cuda.calls import GpuKernel, Launch
from onward.backends.cuda.loops.nests import NestWriter
from onward.ir import Value
from onward.passes.fusion.loops import LoopKernel

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def render_kernel(kernel: LoopKernel) -> GpuKernel:
    """Expects nests that are independent of each other. Equal nests share their code, to compile faster."""
    # The nests run at the same time, so one may not overwrite what another reads.
    in_place = frozenset(
        (i, j)
        for i, j in kernel.in_place
        if all(kernel.outputs[j] in nest.steps for nest in kernel.nests if kernel.inputs[i] in nest.reads)
    )
    stored, overwriting = set(kernel.outputs), {kernel.outputs[j] for _, j in in_place}
    alike: dict[object, list[NestWriter]] = defaultdict(list)
    for nest in kernel.nests:
        writer = NestWriter(nest, stored, overwriting)
        alike[(*writer.lines, *(x.dtype for x in writer.buffers), writer.tiling.programs)].append(writer)
    writers = [writer for group in alike.values() for writer in group]
    buffers = dict.fromkeys(buffer for writer in writers for buffer in writer.buffers)
    names = {buffer: f"a{i}" for i, buffer in enumerate(buffers)}
    functions, main, start = [], ["program = tl.program_id(0)"], 0
    for i, group in enumerate(alike.values()):
        pointers = [f"p{j}" for j in range(len(group[0].buffers))]
        functions.append(_function(f"nest{i}", ["program", *pointers], group[0].lines))
        calls, end = list(_call(i, group, names, start)), start + len(group) * group[0].tiling.programs
        # An `if` for each range, since a long chain of `elif` would nest too deeply for the compiler.
        test = f"if (program >= {start}) & (program < {end}):"
        main += [test, *_indented(calls)] if len(alike) > 1 else calls
        start = end
    source = "\n\n".join([_HEADER, *functions, _function("loops", names.values(), main)])
    positions = {buffer: i for i, buffer in enumerate([*kernel.inputs, *kernel.outputs])}
    warps = max(writer.tiling.warps for writer in writers)
    launch = Launch("loops", tuple(positions[buffer] for buffer in buffers), (start,), warps)
    return GpuKernel(kernel.name, source, in_place, exact=True, calls=(launch,))


def _call(number: int, group: Sequence[NestWriter], names: dict[Value, str], start: int) -> Iterator[str]:
    """Calls the function of some equal nests, with the buffers of the one that the program belongs to."""
    programs = group[0].tiling.programs
    arguments = [names[buffer] for buffer in group[0].buffers]
    for position, first in enumerate(group[0].buffers):
        if any(writer.buffers[position] is not first for writer in group):
            arguments[position] = chosen = f"b{number}_{position}"
            yield f"{chosen} = {names[first]}"
            for i, writer in enumerate(group[1:], 1):
                own = names[writer.buffers[position]]
                yield f"{chosen} = tl.where(program >= {start + i * programs}, {own}, {chosen})"
    program = f"(program - {start})" if start else "program"
    yield f"nest{number}({program}{f' % {programs}' if group[1:] else ''}, {', '.join(arguments)})"


def _function(name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
    return "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *_indented(body), ""])


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
