"""The time loop of a recurrent layer, with as much work as possible moved out of it."""

from onward.backends.backend import Backend
from onward.ir import Value, ancestors, placeholder
from onward.ir.bodies import close, graph_of, hoist, trace
from onward.ir.control import ScanStep, Values, length_of, scan, slice_like, unrolled
from onward.passes.simplify import simplify


def sweep(
    backend: Backend, step: ScanStep, initial: Values, sequences: Values, *, reverse: bool = False
) -> tuple[Values, Values]:
    """What `scan` computes. Work that no carried value needs is done afterwards, for all steps at once.

    That work must broadcast over a leading axis: element-wise ops, and axes counted from the end.
    """
    count = len(initial)

    def flat_step(*formals: Value) -> Values:
        following, stacked = step(formals[:count], formals[count:])
        return [*following, *stacked]

    formals = [*(placeholder(value.type) for value in initial), *map(slice_like, sequences)]
    (body,), captured = close(hoist(trace(flat_step, formals)))
    body = simplify(body)
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    recurrence = set(ancestors(outputs[:count]))
    read_later = [operand for node in body.nodes if node not in recurrence for operand in node.operands]
    wanted = dict.fromkeys([*read_later, *outputs[count:]])
    kept = [value for value in wanted if value.node in recurrence or value in inputs[:count]]
    each_step = graph_of(inputs, [*outputs[:count], *kept])
    afterwards = graph_of([*kept, *inputs[count:]], outputs[count:])

    def lean_step(carried: Values, slices: Values) -> tuple[Values, Values]:
        results = each_step(*carried, *slices, *captured)
        return results[:count], results[count:]

    repeat = unrolled if 0 < length_of(sequences) <= backend.unrolled_steps else scan
    last, stacks = repeat(lean_step, initial, sequences, reverse=reverse)
    return last, afterwards(*stacks, *sequences, *captured)
