"""Traces a file's graph node by node, with the current weights and in the trace's mode."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import partial

import onnx
import onnx_ir

from onward.errors import ModelError, UnsupportedError
from onward.frontend.imported.analysis.randomness import Drop
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import inner_nodes, label_of
from onward.frontend.imported.analysis.torch_hints import is_detach, padding_index
from onward.frontend.imported.analysis.weights import Weight, array_in
from onward.frontend.imported.files.validation import MAX_ELEMENTS
from onward.frontend.imported.quantized.grid import Grid, Master, PackedGrid
from onward.frontend.imported.selections import Selection, read_masked
from onward.frontend.imported.surgery.lora import LowRank, branched, factored
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.layers.embedding import look_up
from onward.frontend.nn.layers.normalization import batch_norm
from onward.frontend.state import Buffer, State
from onward.frontend.tensor import Tensor
from onward.frontend.trace import INFERENCE, Mode, Trace, current_trace
from onward.ir import TensorType, Value, constant, full, op, scalar_of
from onward.ir.bodies import inside_body
from onward.ir.inference import DynamicShapeError
from onward.ir.ops.codes import as_float, is_computed
from onward.ir.ops.gradients import stop_gradient
from onward.ir.reading import Reader, SourceNode
from onward.ir.reading.effects import Cell, Effects
from onward.ir.reading.reader import Imported, Importer
from onward.ir.types import BOOL

Types = Mapping[onnx_ir.Value, TensorType]


class Replay:
    def __init__(
        self,
        file: Analysis,
        inputs: Mapping[onnx_ir.Value, Value],
        frozen_dropouts: Container[str] = (),
        rebatch: Importer | None = None,
    ) -> None:
        """`frozen_dropouts` holds the labels of nodes."""
        self._file, self._frozen_dropouts, self._rebatch = file, frozen_dropouts, rebatch
        self.trace = current_trace()
        self._states: dict[Value, State] = {}
        self._adapted: dict[Value, LowRank] = {}
        self._branches: dict[onnx_ir.Value | None, LowRank] = {}
        self._attributes: dict[onnx_ir.Node, dict[str, Value]] = {}
        self.values = dict(inputs)
        for value, payload in file.texts:
            self.values[value] = constant(file.vocabulary.encode(array_in(payload)))
        for weight in file.weights:
            if weight.grid:
                self._add_quantized(weight, weight.grid)
            elif weight.holder is not None or file.large_constants.keys().isdisjoint(weight.values):
                self._add(weight)
        for value, buffer in file.large_constants.items():
            if value not in self.values:  # or it has been unfrozen by name, and is a parameter now
                self.values[value] = buffer.value
        self.reader = Reader(
            file.model.opset_imports,
            self.values,
            override=self._override,
            trust_shapes=rebatch is None,
            effects=self._effects,
        )

    def run(self) -> list[Value]:
        return self.read(self._file.graph.outputs)

    def run_each(self) -> list[Value | DynamicShapeError]:
        """An output whose shape depends on the data gives its error, which matters only if it is read."""
        with suppress(DynamicShapeError):
            return [*self.run()]
        results: list[Value | DynamicShapeError] = []
        for output in self._file.graph.outputs:
            try:
                results += self.read([output])
            except DynamicShapeError as error:
                results.append(error)
        return results

    def read(self, outputs: Sequence[onnx_ir.Value]) -> list[Value]:
        with self.trace.active():
            values = self.reader.read(self._file.graph, outputs)
        for output, value in zip(outputs, values, strict=True):
            if isinstance(value, Selection):
                raise DynamicShapeError(f"the shape of {output.name!r} is not known before the model runs")
        return values

    def _add(self, weight: Weight) -> None:
        holder, precision = weight.holder, self._file.precision
        value = constant(precision.array(weight.stored)) if holder is None else holder.value
        value = value.astype(precision.dtype(weight.dtype))
        if isinstance(holder, State):
            self._states[value] = holder
        elif isinstance(holder, LowRank) and not self.trace.exporting:
            self._adapted[value] = holder
        self.values.update(dict.fromkeys(weight.values, value))
        for node, name in weight.attributes:
            self._attributes.setdefault(node, {})[name] = value

    def _add_quantized(self, weight: Weight, grid: Grid) -> None:
        """As long as it has not changed and does not train, the stored integers are read."""
        holder = weight.holder
        assert holder is not None
        if isinstance(holder, LowRank) and isinstance(grid, PackedGrid):
            self._branches.update(dict.fromkeys(weight.values, holder))
            holder = holder.base
        if isinstance(holder, Master) and holder.is_view and (holder.frozen or not self.trace.training):
            self.trace.depend_on(holder)
        else:
            self.values.update(dict.fromkeys(weight.values, grid.traced(holder.value)))

    def _effects(self, node: onnx_ir.Node) -> Effects:
        """The state that BatchNorm and Dropout change when they train inside an If, a Loop or a Scan."""
        trace, cells = self.trace, []
        ops = {inner.op_type for inner in inner_nodes(node)} if trace.training else ()
        if "Dropout" in ops:
            cells.append(Cell(lambda: trace.draws_in_bodies, partial(setattr, trace, "draws_in_bodies")))
        for weight in self._file.weights if "BatchNormalization" in ops else ():
            readers = (reader for value in weight.values for reader in value.consumers())
            inside = any(
                n.op_type != "BatchNormalization" or n.graph is not self._file.graph for n in readers
            )
            if isinstance(statistic := weight.holder, Buffer) and weight.trains and inside:
                cells.append(Cell(partial(trace.read, statistic), partial(trace.write, statistic)))
        return Effects(cells)

    def _override(self, source: SourceNode) -> Imported:
        """The outputs of a node that needs special handling. None leaves it to the reader."""
        for value in source.inputs:
            if value is not None and value.size > MAX_ELEMENTS:
                raise ModelError(
                    f"it reads a {value.type} tensor, over the limit of {MAX_ELEMENTS:,} elements"
                )
        self._file.precision.retype(source)
        if not self.trace.eager and (masked := read_masked(source)) is not None:
            return masked
        if source.node.domain == "ai.onnx.ml" or source.op == "Constant":
            self._file.vocabulary.encode_attributes(source)
            source.attrs.update(self._attributes.get(source.node, {}))
        if source.node in self._file.drops:
            return self._drop(source, self._file.drops[source.node])
        if self._rebatch and (outputs := self._rebatch(source)) is not None:
            return outputs
        match source.op:
            case "Identity":
                return _detached(source.operand(0)) if is_detach(source.node) else source.operand(0)
            case "Gather" if (padding := padding_index(source.node)) is not None:
                return look_up(source.operand(0), source.operand(1), padding)
            case "Gather" if (swap := source.operand(0).made_by("Transpose")) and _is_row_lookup(source):
                return swap.operands[0].take(source.operand(1), 1).moveaxis(0, -1)
            case "DynamicQuantizeLinear":  # `as_float` looks through this
                source.inputs[0] = _detached(source.operand(0))
            case "Cast" if is_computed(x := source.operand(0)) and _to_float(source):
                return op.Cast(as_float(x), to=source.attrs["to"])
            case "Cast":
                return self._redundant_cast(source)
            case "com.microsoft.MatMulNBits" if adapter := self._branches.get(source.node.inputs[1]):
                return branched(source, adapter)
            case "BatchNormalization":
                return self._batch_norm(source)
            case "Dropout":
                return self._dropout(source)
        return factored(source, self._adapted) if self._adapted else None

    def _redundant_cast(self, source: SourceNode) -> Value | None:
        x, wanted = source.operand(0), source.attrs["to"]
        if wanted != onnx.TensorProto.STRING:
            return x if wanted == onnx.helper.np_dtype_to_tensor_dtype(x.dtype) else None
        if source.node.inputs[0] not in self._file.labels_as_text:
            raise UnsupportedError("a Cast from numbers to text is not supported; cut the model before it")
        return x

    def _batch_norm(self, source: SourceNode) -> list[Value] | None:
        if not source.attrs.get("spatial", 1):
            return None
        x, scale, bias, *stored = (source.operand(position) for position in range(5))
        mean, variance = map(self._tensor, stored)
        tracked = all(isinstance(each, Buffer) and not each.frozen for each in (mean, variance))
        if tracked and self.trace.training and self.trace.sync_batchnorm and inside_body():
            raise UnsupportedError(
                "a BatchNorm inside If, Loop or Scan cannot be synchronised across ranks; freeze it, or go "
                "without --sync-batchnorm"
            )
        inputs = Tensor(x if x.ndim > 1 else x.unsqueeze(1)), Tensor(scale), Tensor(bias), (mean, variance)
        momentum, eps = 1 - source.attrs["momentum"], source.attrs["epsilon"]
        y = batch_norm(*inputs, training=tracked, momentum=momentum, eps=eps)
        return [y.value.reshape(x.shape), mean.value, variance.value]

    def _tensor(self, value: Value) -> Tensor:
        return self._states[value] if value in self._states else Tensor(value)

    def _dropout(self, source: SourceNode) -> list[Value]:
        x, given = source.operand(0), source.optional(1)
        active = self.trace.training and label_of(source.node) not in self._frozen_dropouts
        ratio = 0 if not active else source.attrs.get("ratio", 0.5) if given is None else scalar_of(given)
        if ratio is None:
            raise UnsupportedError("the ratio of Dropout is not a constant; freeze the node")
        if not any(mask.uses() or mask.is_graph_output() for mask in source.node.outputs[1 : source.outputs]):
            return [dropout(Tensor(x), ratio).value]
        scales = dropout(Tensor(full(x.type, 1)), ratio).value
        kept = scales > 0 if ratio else full(TensorType(BOOL, x.shape), True)
        return [x * scales, kept if source.opset >= 10 else kept.astype(x.dtype)]

    def _drop(self, source: SourceNode, drop: Drop) -> Value:
        """Stochastic depth through `dropout`, so that it follows the seed and works at any batch size."""
        x, shape = self.values[drop.x], self.values[drop.mask].shape
        if not self.trace.training or label_of(source.node) in self._frozen_dropouts:
            return x
        if self._rebatch and len(shape) == x.ndim:
            shape = (x.shape[0], *shape[1:])
        return x * dropout(Tensor(full(TensorType(x.dtype, shape), 1)), 1 - drop.keep).value


def on_placeholders(
    file: Analysis, types: Types, rebatch: Importer | None = None, mode: Mode = INFERENCE
) -> Replay:
    """A replay that is ready to run in an inference trace of its own."""
    with Trace(mode).active() as trace:
        feeds = {value: trace.feed(str(value.name), type_) for value, type_ in types.items()}
        return Replay(file, feeds, rebatch=rebatch)


def _is_row_lookup(gather: SourceNode) -> bool:
    """Whether it takes a few rows of a transposed matrix, as an embedding that is tied to the head does."""
    table, ids = gather.required(2)
    is_swapped = table.node is not None and table.ndim == 2 and table.node.attrs.get("perm") != (0, 1)
    return is_swapped and not gather.attrs["axis"] and not ids.static and 8 * ids.size < table.shape[0]


def _to_float(cast: SourceNode) -> bool:
    return onnx_ir.DataType(cast.attrs["to"]).is_floating_point()


def _detached(x: Value) -> Value:
    return stop_gradient(x) if x.is_float and not x.static else x
