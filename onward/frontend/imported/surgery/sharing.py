"""Tying weights together, and separating those that an exporter merged because they were equal."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir
from numpy.typing import ArrayLike

from onward.errors import OnwardError, ShapeError
from onward.frontend.imported.analysis.structure import inlined, made_by, operands, origin
from onward.frontend.imported.analysis.tables import is_uniform
from onward.frontend.imported.analysis.torch_hints import called_layer
from onward.frontend.imported.analysis.weights import Holder, Weight, array_in, stored_values
from onward.frontend.imported.files.tensors import Payload
from onward.frontend.imported.surgery.editing import Editor
from onward.frontend.state import Parameter
from onward.ir import Array, Shape, Value

Slot = tuple[onnx_ir.Node, int]


class Tied:
    """Stands in for a weight that is tied to another, perhaps transposed."""

    def __init__(self, source: Holder, copy: Array) -> None:
        """`copy` is the weight before tying. It decides whether a square matrix is transposed."""
        self.source = source
        original = source.numpy()
        fitting = [flip for flip in (False, True) if (original.T if flip else original).shape == copy.shape]
        if not fitting:
            raise ShapeError(
                f"Weights of the shapes {list(original.shape)} and {list(copy.shape)} cannot be tied: one "
                "must have the shape of the other, or of its transpose."
            )
        self._flipped = min(fitting, key=lambda flip: np.abs((original.T if flip else original) - copy).sum())

    @property
    def value(self) -> Value:
        value = self.source.value
        return value.transpose(range(value.ndim)[::-1]) if self._flipped else value

    @property
    def shape(self) -> Shape:
        return self.source.shape[::-1] if self._flipped else self.source.shape

    @property
    def frozen(self) -> bool:
        return self.source.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.source.frozen = frozen

    def numpy(self) -> Array:
        return self.source.numpy().T.copy() if self._flipped else self.source.numpy()

    def assign(self, new: ArrayLike) -> None:
        self.source.assign(np.transpose(new) if self._flipped else new)


def tie(weights: Sequence[Weight], leader: Weight, follower: Weight) -> None:
    assert leader.holder is not None
    assert follower.holder is not None
    root, old = (each.source if isinstance(each, Tied) else each for each in (leader.holder, follower.holder))
    if root is old:
        raise OnwardError(f"{leader.name!r} and {follower.name!r} are one weight already.")
    moved = [w for w in weights if w.holder is old or (isinstance(w.holder, Tied) and w.holder.source is old)]
    for weight, tied in [(w, Tied(root, w.holder.numpy())) for w in moved if w.holder is not None]:
        weight.holder = tied


def equal_weights(files: Sequence[Sequence[Weight]]) -> Iterator[tuple[Weight, int, Weight]]:
    """Yields a weight, the position of a later file, and a weight of it that is equal, or its transpose."""
    earlier: dict[Hashable, Weight] = {}
    for position, weights in enumerate(files):
        own: dict[Hashable, Weight] = {}
        for weight in (weight for weight in weights if not isinstance(weight.holder, Tied)):
            array = weight.current()
            name = weight.name if is_uniform(array) else None  # equal by chance, as biases of zeros are
            keys = [(name, a.shape, a.dtype, hashlib.sha256(a.tobytes()).digest()) for a in (array, array.T)]
            if leader := earlier.get(keys[0]) or earlier.get(keys[1]):
                yield leader, position, weight
            else:
                own.setdefault(keys[0], weight)
        earlier |= own


def undo_ties(weights: Sequence[Weight], chosen: Sequence[Weight]) -> None:
    """Undoes the ties that lead to or from the `chosen`."""
    holders = {id(weight.holder) for weight in chosen}
    for weight in weights:
        if isinstance(tied := weight.holder, Tied) and not holders.isdisjoint((id(tied), id(tied.source))):
            weight.holder = Parameter(tied.numpy())
            weight.holder.frozen = tied.frozen


def merged_with(weight: Weight) -> list[str]:
    """The aliases or layers that share a parameter, if an exporter seems to have deduplicated them."""
    if weight.verdict.role != "parameter" or len(weight.values) != 1:
        return []
    slots = list(_slots(weight.values[0]))
    aliases = {str(node.inputs[i].name) for node, i in slots} - {weight.name}  # type: ignore[union-attr]
    layers = {called_layer(node) or node.name or str(node.outputs[0].name) for node, _ in slots}
    if aliases and len({node.inputs[i] for node, i in slots}) > 1:
        return sorted(aliases)
    return sorted(layers) if len(layers) > 1 and is_uniform(weight.stored) else []


def with_copies(model: onnx_ir.Model, weights: Sequence[Weight]) -> tuple[onnx_ir.Model, dict[int, Weight]]:
    """Gives each alias or layer that reads one of `weights` its own copy. Also returns their sources."""
    editor, sources = Editor(model), {}
    chosen = {id(weight.payload): weight for weight in weights}
    for value, payload in list(stored_values(editor.graph)):
        if weight := chosen.get(id(payload)):
            groups: dict[Hashable, list[Slot]] = defaultdict(list)
            slots = list(_slots(value))
            aliased = any(node.inputs[i] is not value for node, i in slots)
            for node, i in slots:
                groups[node.inputs[i] if aliased else called_layer(node) or node].append((node, i))
            owners = (value, weight.name.rpartition(".")[0], *groups)
            kept = next((key for key in owners if key in groups), None)
            for copy in _separate(editor, weight.current(), groups, kept):
                sources[id(copy)] = weight
    return editor.finish(), sources


def with_own_statistics(original: onnx_ir.Model) -> onnx_ir.Model:
    """A running mean of zeros may be merged with a bias of zeros, but the two cannot train as one."""
    model = inlined(original)
    if not any(_statistic_groups(model.graph)):
        return original
    editor = Editor(model)
    for payload, groups in list(_statistic_groups(editor.graph)):
        _separate(editor, array_in(payload), groups, None if None in groups else next(iter(groups)))
    return editor.finish()


def _statistic_groups(graph: onnx_ir.Graph) -> Iterator[tuple[Payload, Mapping[Hashable, list[Slot]]]]:
    """Each shared statistic, with its readers by layer. Any other readers are under None."""
    norms = (node for node in graph.all_nodes() if node.op_type == "BatchNormalization")
    statistics = {origin(value, ["Identity"]) for node in norms for value in operands(node)[3:]}
    for value, payload in stored_values(graph) if statistics else ():
        groups: dict[Hashable, list[Slot]] = defaultdict(list)
        for node, i in _slots(value) if value in statistics else ():
            tracks = node.op_type == "BatchNormalization" and i >= 3
            groups[(i, called_layer(node) or node.inputs[1:]) if tracks else None].append((node, i))
        if len(groups) > 1:
            yield payload, groups


def _slots(value: onnx_ir.Value) -> Iterator[Slot]:
    """The nodes and input positions that read the elements of a value, looking through Identity."""
    pending = [value]
    while pending:
        for node, position in pending.pop().uses():
            if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
                pending.append(node.outputs[0])
            elif node.op_type not in ("Shape", "Size") and (node.op_type, position) != ("CastLike", 1):
                yield node, position


def _separate(
    editor: Editor, array: Array, groups: Mapping[Hashable, list[Slot]], kept: Hashable
) -> list[Payload]:
    copies = []
    for slots in (slots for key, slots in groups.items() if key != kept):
        node, position = slots[0]
        read = node.inputs[position]
        assert read is not None
        name = str(read.name) if made_by(read, "Identity") else _name_for(read, node, position)
        copy = editor.weight(name, array)
        for node, position in slots:
            node.replace_input_with(position, copy)
        while (alias := made_by(read, "Identity")) and not read.uses() and alias.graph is not None:
            read = operands(alias)[0]
            alias.graph.remove(alias, safe=True)
        copies.append(copy.const_value)
    return copies


def _name_for(shared: onnx_ir.Value, node: onnx_ir.Node, position: int) -> str:
    """PyTorch's own name for the copy, if the metadata gives it."""
    layer = called_layer(node)
    if layer and node.op_type.endswith("Normalization") and position:
        return f"{layer}.{('weight', 'bias', 'running_mean', 'running_var')[position - 1]}"
    own = f"{layer}.{str(shared.name).rpartition('.')[2]}"
    return own if layer and own.endswith((".weight", ".bias")) else str(shared.name)
