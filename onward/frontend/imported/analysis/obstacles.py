"""Finds everything that prevents a file from training, so that it can all be reported at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir

from onward import passes
from onward.errors import OnwardError, ShapeError
from onward.frontend.imported.analysis.findings import why_untrainable
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import (
    downstream,
    inner_nodes,
    label_of,
    live_nodes,
    operands,
    some,
)
from onward.frontend.imported.probing import probes
from onward.frontend.imported.replay import Replay
from onward.frontend.imported.selections import Selection
from onward.frontend.state import Parameter
from onward.ir import Graph, Value, placeholder
from onward.ir.inference import DynamicShapeError
from onward.ir.reading.reader import IMPORTERS, op_of
from onward.ir.schema import schema_of
from onward.passes.autodiff.engine import active_nodes
from onward.passes.autodiff.registry import is_differentiable

_CUT = "cut the model before it with `outputs=` (--cut)"


def unknown_ops(file: Analysis) -> list[str]:
    """What keeps the file from running at all, whatever its inputs."""
    newest, opset = onnx.defs.onnx_opset_version(), file.model.opset_imports.get("", 1)
    if opset > newest:
        return [f"The model has opset {opset}, and the installed onnx knows {newest} at most. Upgrade onnx."]
    unknown = _grouped((op_of(node), label_of(node)) for node in file.nodes if not _is_known(node, file))
    if not unknown:
        return []
    ops = ", ".join(f"{op} ({some(labels)})" for op, labels in unknown.items())
    return [f"The model has unknown ops: {ops}. Replace each, or {_CUT}."]


class Trial:
    """Traces as much of a file as can be traced, and differentiates it."""

    def __init__(self, file: Analysis, shapes: Mapping[str, Sequence[int]]) -> None:
        self._file, self._shapes = file, shapes
        guessed = (port for port in file.inputs if port.name not in shapes)
        self._guesses = any(not isinstance(dim, int) for port in guessed for dim in (port.shape or ())[1:])
        self.obstacles = unknown_ops(file)
        self.warnings: list[str] = []
        if cause := why_untrainable(file):
            self.obstacles.append(cause)
        probe, errors = self._best_probe()
        self._report(errors, probed=probe is not None)
        traced = probe.values if probe else {}
        untraced = [n for n in _without_rule(file) if n.graph is file.graph and n.outputs[0] not in traced]
        self._without_gradient = [(op_of(node), label_of(node)) for node in untraced]
        if probe is not None:
            with probe.trace.active():
                self._differentiate(probe, whole=all(value in traced for value in file.graph.outputs))
        self.obstacles.extend(
            f"There is no gradient for {op} ({some(labels)}). Freeze the weights ahead of it, or {_CUT}."
            for op, labels in _grouped(self._without_gradient).items()
        )

    def _best_probe(self) -> tuple[Replay | None, list[OnwardError]]:
        tried = []
        for probe in probes(self._file, shapes=self._shapes):
            with probe.trace.active():
                errors = self._read_all(probe)
            if not any(isinstance(error, ShapeError) for error in errors):
                return probe, errors
            tried.append((probe, errors))
        return max(tried, key=lambda each: len(each[0].values), default=(None, []))

    def _read_all(self, probe: Replay) -> list[OnwardError]:
        """Continues after a node fails, with the nodes that do not depend on it."""
        reader, graph = probe.reader, self._file.graph
        errors, missing = [], set[onnx_ir.Value]()
        for node in reader.needed(graph, graph.outputs):
            inner = [node, *inner_nodes(node)]
            if all(_is_known(each, self._file) and missing.isdisjoint(operands(each)) for each in inner):
                try:
                    reader.read_node(node)
                    continue
                except OnwardError as error:
                    errors.append(type(error)(f"Node {label_of(node)!r}: {str(error).rstrip('.')}."))
            missing.update(node.outputs)
        return errors

    def _report(self, errors: list[OnwardError], *, probed: bool) -> None:
        if not probed:
            self.warnings.append("No example input could be made up, so shapes were not checked.")
        misfits = [error for error in errors if self._guesses and isinstance(error, ShapeError)]
        dynamic = [error for error in errors if isinstance(error, DynamicShapeError)]
        if misfits:
            self.warnings.append(
                "The model fits none of the sizes tried for its dynamic axes; name some with --shape. "
                f"{misfits[0]}"
            )
        if dynamic:
            self.warnings.append(f"A loss that reads past this node trains op by op. {dynamic[0]}")
        self.obstacles += [str(error) for error in errors if error not in (*misfits, *dynamic)]

    def _differentiate(self, probe: Replay, *, whole: bool) -> None:
        trace = probe.trace
        weights = {s: v for s, v in trace.reads.items() if isinstance(s, Parameter) and not s.frozen}
        reads = [*trace.feeds.values(), *(value for value in trace.reads.values() if not value.static)]
        try:
            ends = Graph(_numbered(reads), _numbered(self._ends(probe)))
            outputs = list(passes.prepare(ends).outputs.values())
            nodes, _ = active_nodes(outputs, list(weights.values()))
            self._without_gradient += [(n.op, n.scope or "?") for n in nodes if not is_differentiable(n.op)]
            if whole and not self._without_gradient:
                found = passes.gradients([(y, placeholder(y.type)) for y in outputs], list(weights.values()))
                unreached = {id(state) for state, g in zip(weights, found, strict=True) if g is None}
                self._report_unreached(unreached, len(weights))
        except OnwardError as error:
            self.obstacles.append(f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.")

    def _ends(self, probe: Replay) -> list[Value]:
        """The outputs, and the tensors at which the trace stopped."""
        graph, values = self._file.graph, probe.values
        unread = (node for node in self._file.nodes if node.graph is graph and node.outputs[0] not in values)
        wanted = [*graph.outputs, *(value for node in unread for value in operands(node))]
        ends = (x.padded if isinstance(x := values.get(value), Selection) else x for value in wanted)
        return [x for x in ends if x is not None and x.is_float]

    def _report_unreached(self, unreached: set[int], trainable: int) -> None:
        if trainable and len(unreached) == trainable and not any(w.grid for w in self._file.weights):
            self.obstacles.append(
                "No floating-point output has a gradient for any trainable weight. Choose the scores "
                "as the output with `outputs=` (--cut)."
            )
        elif names := [weight.name for weight in self._file.weights if id(weight.holder) in unreached]:
            self.warnings.append(f"No gradient reaches {some(names)}, so training leaves them as they are.")


def _is_known(node: onnx_ir.Node, file: Analysis) -> bool:
    op, opset = op_of(node), file.model.opset_imports.get(node.domain, 1)
    return op in IMPORTERS or schema_of(op, opset) is not None or node in file.text_head.nodes


def _without_rule(file: Analysis) -> list[onnx_ir.Node]:
    """The nodes that need a gradient rule and have none, judged from the file without tracing it."""
    trained = [value for w in file.weights if w.trains and not w.grid for value in w.values]
    floats = [y for y, port in zip(file.graph.outputs, file.outputs, strict=True) if "float" in port.dtype]
    carriers = [node for node in live_nodes(file.graph, floats) if _may_carry_gradients(node, file)]
    varying = downstream(carriers, trained)
    return [
        node
        for node in carriers
        if node.outputs[0] in varying and _is_known(node, file)
        if op_of(node) not in IMPORTERS and not is_differentiable(op_of(node))
    ]


def _may_carry_gradients(node: onnx_ir.Node, file: Analysis) -> bool:
    schema = schema_of(op_of(node), file.model.opset_imports.get(node.domain, 1))
    return schema is None or any("float" in type_ for output in schema.outputs for type_ in output.types)


def _grouped(nodes: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = defaultdict(list)
    for op, label in nodes:
        labels[op].append(label)
    return labels


def _numbered(values: Iterable[Value]) -> dict[str, Value]:
    return {str(i): value for i, value in enumerate(values)}
