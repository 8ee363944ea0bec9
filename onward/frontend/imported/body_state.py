"""What BatchNorm and Dropout change when they train inside an If, a Loop or a Scan."""

from functools import partial

import onnx_ir

from onward.frontend.imported.analysis.analysis import Analysis
from onward.frontend.imported.analysis.structure import subgraphs
from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.state import Buffer
from onward.frontend.trace import Trace
from onward.ir.reading.effects import Cell, Effects


def effects_of(file: Analysis, trace: Trace, node: onnx_ir.Node) -> Effects:
    inner = {each.op_type for body in subgraphs(node) for each in body.all_nodes()} if trace.training else ()
    cells = []
    if "Dropout" in inner:
        cells.append(Cell(lambda: trace.draws_in_bodies, partial(setattr, trace, "draws_in_bodies")))
    for weight in file.weights if "BatchNormalization" in inner else ():
        if (
            isinstance(statistic := weight.holder, Buffer)
            and weight.trains
            and _may_enter_a_body(weight, file)
        ):
            cells.append(Cell(partial(trace.read, statistic), partial(trace.write, statistic)))
    return Effects(cells)


def _may_enter_a_body(statistic: Weight, file: Analysis) -> bool:
    readers = (node for value in statistic.values for node in value.consumers())
    return any(node.op_type != "BatchNormalization" or node.graph is not file.graph for node in readers)
