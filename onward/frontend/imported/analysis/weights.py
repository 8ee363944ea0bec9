"""The float and quantised tensors of a file, each with its role and the state that holds its value."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import onnx_ir

from onward.frontend.imported.analysis.roles import Judge, Verdict
from onward.frontend.imported.analysis.structure import label_of
from onward.frontend.imported.analysis.uses import Uses
from onward.frontend.imported.files.tensors import Payload
from onward.frontend.imported.precision import converted
from onward.frontend.imported.quantized.finding import grid_of
from onward.frontend.imported.quantized.grid import Grid, Master
from onward.frontend.nn.module import Saved
from onward.frontend.state import Buffer, Parameter, State
from onward.frontend.trace import unused_name
from onward.ir import Array, DType, Value
from onward.ir.reading.reader import op_of
from onward.ir.types import FLOAT32, FLOAT64, FLOATS

_LEARNED = Verdict("parameter", "attribute of a linear model")
_QUANTIZED = Verdict("parameter", "quantised, and trained as floats")
_FITTED = Verdict("constant", "scales the input")
_WEIGHT_ATTRIBUTES = {
    "ai.onnx.ml.LinearClassifier": {"coefficients": _LEARNED, "intercepts": _LEARNED},
    "ai.onnx.ml.LinearRegressor": {"coefficients": _LEARNED, "intercepts": _LEARNED},
    "ai.onnx.ml.Scaler": {"offset": _FITTED, "scale": _FITTED},
}


class Holder(Saved, Protocol):
    """A `State`, or something that is computed from states and stands in for one."""

    @property
    def value(self) -> Value: ...
    @property
    def frozen(self) -> bool: ...
    @frozen.setter
    def frozen(self, frozen: bool) -> None: ...


@dataclass(eq=False)
class Weight:
    name: str
    payload: Payload
    verdict: Verdict
    # Where the graph reads it. A function that is called twice reads its constants in two places.
    values: list[onnx_ir.Value] = field(default_factory=list)
    attributes: list[tuple[onnx_ir.Node, str]] = field(default_factory=list)
    holder: Holder | None = None  # None for a constant that is not saved
    grid: Grid | None = None  # if the file stores it as integers

    @property
    def stored(self) -> Array:
        """The elements that the file holds."""
        return array_in(self.payload)

    @property
    def dtype(self) -> DType:
        return self.payload.dtype.numpy() if hasattr(self.payload, "dtype") else FLOAT32

    @property
    def trains(self) -> bool:
        """Whether a training step changes it."""
        return self.holder is not None and not self.holder.frozen

    def current(self) -> Array:
        """The elements after training, in the file's dtype."""
        stored = self.stored
        if self.holder is None or (isinstance(self.holder, State) and self.holder.from_source):
            return stored
        trained = self.holder.numpy()
        if self.grid:
            return self.grid.encode(trained)
        # A float64 weight that training has not changed keeps its full precision.
        untouched = stored.itemsize > trained.itemsize and np.array_equal(trained, converted(stored, FLOAT32))
        return stored if untouched else converted(trained, stored.dtype, self.name)

    def hold(self) -> None:
        """Gives it state of the kind that its role calls for, which views its current elements."""
        if self.grid:
            self.holder = Master(self.grid)
            return
        kind: type[State] = Parameter if self.verdict.role == "parameter" else Buffer
        elements = self.current()
        state = kind.viewing(converted(elements, FLOAT32) if elements.dtype == FLOAT64 else elements, FLOAT32)
        state.frozen = state.is_constant = self.verdict.role == "constant"
        self.holder = state


def readers_of(weight: Weight, data: Container[onnx_ir.Value]) -> list[onnx_ir.Node]:
    """The nodes that read a weight, up to and including the first that also see `data`."""
    found = dict.fromkeys(node for node, _ in weight.attributes)
    pending = list(weight.values)
    while pending:
        for node in pending.pop().consumers():
            if node not in found and node.op_type not in ("Shape", "Size"):
                found[node] = None
                pending.extend(output for output in node.outputs if output not in data)
    return list(found)


def array_in(payload: Payload) -> Array:
    return np.asarray(payload.numpy()) if hasattr(payload, "numpy") else np.array(payload, FLOAT32)


def find_weights(model: onnx_ir.Model, uses: Uses, earlier: Mapping[int, Weight]) -> list[Weight]:
    """`model` has no functions. A payload that is in `earlier`, by its id, keeps its name and its holder."""
    weights = _collect(Judge(model, uses), model.graph)
    names = {earlier[key].name for key in weights.keys() & earlier.keys()}
    for key, weight in weights.items():
        if old := earlier.get(key):
            weight.name, weight.holder = old.name, old.holder
            weight.verdict = weight.verdict if old.holder is None else old.verdict
        else:
            weight.name = unused_name(weight.name, names)
            names.add(weight.name)
        if weight.holder is None and (weight.verdict.role != "constant" or weight.verdict.saved):
            weight.hold()
    return list(weights.values())


def _collect(judge: Judge, graph: onnx_ir.Graph) -> dict[int, Weight]:
    found: dict[int, Weight] = {}
    for value, payload in stored_values(graph):
        if not hasattr(payload, "dtype") or payload.dtype.numpy() in FLOATS:
            new = Weight(str(value.name), payload, judge(value, array_in(payload)))
            found.setdefault(id(payload), new).values.append(value)
        elif grid := grid_of(value, judge.uses):
            found.setdefault(
                id(payload), Weight(str(value.name), payload, _QUANTIZED, grid=grid)
            ).values.append(value)
    for node in judge.uses.nodes:
        for name, verdict in _WEIGHT_ATTRIBUTES.get(op_of(node), {}).items():
            if name in node.attributes and (payload := node.attributes[name].value):
                new = Weight(f"{label_of(node)}.{name}", payload, verdict)
                found.setdefault(id(payload), new).attributes.append((node, name))
    return found


def stored_values(graph: onnx_ir.Graph) -> Iterator[tuple[onnx_ir.Value, Payload]]:
    """The initializers and the tensors of Constant nodes, in subgraphs too."""
    for each in (graph, *graph.subgraphs()):
        yield from ((value, value.const_value) for value in each.initializers.values())
        for node in each:
            if op_of(node) == "Constant":
                for name in node.attributes.keys() & {"value", "value_floats"}:
                    if name == "value" or node.attributes[name].value:
                        yield node.outputs[0], node.attributes[name].value
