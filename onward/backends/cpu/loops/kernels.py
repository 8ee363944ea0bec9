"""Makes one kernel of a few nests."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from onward.backends.cpu.loops.codegen import Scratch, nest_function
from onward.backends.cpu.machine import Machine
from onward.ir import Value
from onward.ir.ops.kernel import Kernel
from onward.passes.fusion.loops.expressions import Step
from onward.passes.fusion.loops.nests import SMALL, Nest

_FILE = """\
#include <omp.h>
#define LANES {lanes}
#include "functions.h"

{functions}

const char *run(const Call *call) {{
    return {calls} ? "an index is out of range" : NULL;
}}
"""
_MOST_NAMED = 4


class Fused(NamedTuple):
    kernel: Kernel
    inputs: list[Value]
    outputs: list[Value]
    scope: str


def fused_kernel(
    nests: Sequence[Nest], wanted: Container[Value], replaces: Mapping[Value, Value], machine: Machine
) -> Fused:
    """`wanted` holds the buffers that are read elsewhere, and `replaces` the state that a result becomes."""
    steps = {result: step for nest in nests for result, step in nest.steps.items()}
    reads = dict.fromkeys(load.buffer for step in steps.values() for load in step.loads)
    inputs = [buffer for buffer in reads if buffer not in steps]
    handed_on = {buffer for nest in nests for buffer in nest.reads if buffer not in nest.steps}
    stored = [y for y, step in steps.items() if y in wanted or y in handed_on or step.across_rows]
    # ONNX Runtime lends the large ones, and takes them back at once.
    outputs = [y for y in stored if y in wanted or y.size > SMALL]
    scratch = Scratch()
    addresses = {y: scratch.take(y.nbytes) for y in stored if y not in outputs}
    addresses |= {x: f"call->in[{i}]" for i, x in enumerate(inputs)}
    addresses |= {y: f"call->out[{i}]" for i, y in enumerate(outputs)}
    functions = {
        f"nest{i}": nest_function(f"nest{i}", nest, addresses, scratch, machine)
        for i, nest in enumerate(nests)
    }
    calls = " || ".join(f"{name}(call)" for name in functions)
    source = _FILE.format(lanes=machine.lanes, functions="\n\n".join(functions.values()), calls=calls)
    in_place = frozenset(
        (inputs.index(replaces[y]), i)
        for i, y in enumerate(outputs)
        if replaces.get(y) in inputs and _may_overwrite(nests, steps[y], replaces[y])
    )
    largest = sorted(steps.values(), key=lambda step: -step.size)
    kernel = Kernel(_name(largest), source, in_place, scratch.size, exact=True)
    return Fused(kernel, inputs, outputs, largest[0].scope)


def _may_overwrite(nests: Sequence[Nest], writer: Step, old: Value) -> bool:
    """Whether each element of `old` has been read for the last time when `writer` stores its own."""
    home, *later = nests[next(i for i, nest in enumerate(nests) if writer in nest.phases) :]
    if old.type.dtype != writer.result.dtype or any(old in nest.reads for nest in later):
        return False
    return all(
        not writer.reduction and load.access == writer.access and phase <= home.phases[writer]
        for step, phase in home.phases.items()
        for load in step.loads
        if load.buffer is old
    )


def _name(steps: Sequence[Step]) -> str:
    """After the last op of each of its largest steps."""
    ops = list(dict.fromkeys(step.result.node.op for step in steps if step.result.node is not None))
    return f"Fused({', '.join(op.rpartition('.')[2] for op in ops[:_MOST_NAMED])})"
