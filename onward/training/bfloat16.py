"""Whether the native target hands bfloat16 to the processor, or only rounds to it."""

import os
from collections.abc import Iterable

import numpy as np

from onward.errors import OnwardError
from onward.ir import Graph, Node, array_of, placeholder, replay
from onward.ir.bodies import nested_nodes
from onward.ir.native import Machine
from onward.ir.types import BFLOAT16
from onward.passes.native.onednn import in_float32, takes_bfloat16
from onward.runtime import Program, Segment, Stage

_sound: set[tuple[bytes, int]] = set()  # the arguments of a call, and its threads


def uses_bfloat16(machine: Machine) -> bool:
    return machine.bfloat16 and os.environ.get("ONWARD_BFLOAT16") != "emulate"


def find_fault(stages: Iterable[Stage], threads: int) -> str | None:
    """Tries a step's bfloat16 calls to oneDNN, which writes other code for each shape and processor."""
    nodes = (node for stage in stages if isinstance(stage, Segment) for node in nested_nodes(stage.graph))
    for node in filter(takes_bfloat16, nodes):
        key = array_of(node.operands[0]).tobytes(), threads
        if key not in _sound:
            if fault := _fault_of(node, threads):
                return f"{fault} in {node.scope!r}" if node.scope else fault
            _sound.add(key)
    return None


def _fault_of(node: Node, threads: int) -> str | None:
    """Sums of small whole numbers are exact in any order, so a single wrong term shows."""
    arguments, *operands = node.operands
    inputs = {name: placeholder(x.type) for name, x in zip("ab", operands, strict=True)}
    (narrow,) = replay(node, [arguments, *inputs.values()])
    graph = Graph(inputs, {"narrow": narrow, "wide": in_float32(node, *inputs.values())})
    rng, numbers = np.random.default_rng(0), np.array([-2, -1, 1, 2], BFLOAT16)
    try:
        program = Program([Segment(graph)], {}, threads)
        program.run({name: numbers[rng.integers(0, 4, x.shape, np.uint8)] for name, x in inputs.items()})
    except OnwardError as error:
        return str(error).rstrip(".")
    found, expected = (program.variables[name].host for name in graph.outputs)
    return None if np.array_equal(found, expected) else "its results differ from float32's"
