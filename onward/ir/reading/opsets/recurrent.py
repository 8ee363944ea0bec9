"""RNN, GRU and LSTM. In the IR time comes first, which is the only layout that ONNX Runtime runs."""

from collections.abc import Sequence

from onward.errors import ShapeError
from onward.ir.builder import emit
from onward.ir.ops.recurrent import GATES, cells_of
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.value import Value

_BATCHED = (0, 5, 6)  # X and the initial states


@importer(*GATES)
def _time_first(source: SourceNode) -> Sequence[Value]:
    batch_first = source.attrs.get("layout")
    for position, operand in enumerate(source.inputs):
        if operand is not None and position in (1, 2, *_BATCHED) and operand.ndim != 3:
            raise ShapeError(f"input {position} of {source.op} must have three axes, not {operand.type}")
    inputs = [
        operand.moveaxis(0, 1) if batch_first and position in _BATCHED and operand is not None else operand
        for position, operand in enumerate(source.inputs)
    ]
    cells = cells_of(source.op, source.attrs)
    attrs = {name: value for name, value in source.attrs.items() if name not in ("layout", "output_sequence")}
    attrs.setdefault("hidden_size", source.operand(2).shape[-1])
    attrs["activations"] = [activation.name for cell in cells for activation in cell.activations]
    y, *last = emit(source.op, inputs, attrs, outputs=1 + cells[0].states)
    return [y.moveaxis(2, 0), *(state.moveaxis(1, 0) for state in last)] if batch_first else [y, *last]
