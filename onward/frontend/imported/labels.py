"""The classes that a file names, and the mapping of targets onto them."""

import numpy as np
import onnx_ir

from onward.errors import DataError
from onward.frontend.imported.analysis.structure import live_nodes, made_by, operand, operands, origin
from onward.frontend.imported.text import as_text
from onward.frontend.losses import IGNORED
from onward.ir import Array
from onward.ir.schema import RESHAPES

Labels = tuple[str, ...] | tuple[int, ...]

_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


def find_labels(graph: onnx_ir.Graph) -> Labels | None:
    """From the last node that names classes: a ZipMap, a classifier, or a table that an ArgMax indexes."""
    for node in reversed(live_nodes(graph)):
        for name in _LISTS:
            if name in node.attributes and node.attributes[name].value and _names_outputs(node):
                return tuple(node.attributes[name].value)
        if (labels := _looked_up(node)) is not None:
            return labels
    return None


def own_labels(labels: Labels | None) -> Labels:
    """The labels, or an empty tuple if they are just the indices 0, 1, 2 and so on."""
    return () if not labels or labels == tuple(range(len(labels))) else labels


def _names_outputs(node: onnx_ir.Node) -> bool:
    """A classifier whose scores only feed another layer does not name the model's classes."""
    return node.op_type == "ZipMap" or bool(node.outputs[0].uses()) or node.outputs[0].is_graph_output()


def _looked_up(node: onnx_ir.Node) -> Labels | None:
    """The labels in a table that the node indexes with the result of an ArgMax."""
    if node.op_type not in ("ArrayFeatureExtractor", "Gather", "CategoryMapper", "LabelEncoder"):
        return None
    if not made_by(origin(operands(node)[-1], ("Cast", "Identity", *RESHAPES)), "ArgMax"):
        return None
    if operand(node, 1) is not None:
        table = onnx_ir.convenience.get_const_tensor(origin(operands(node)[0]))
        array = None if table is None else table.numpy()
        if array is None or array.ndim != 1 or array.dtype.kind not in "iuOUS":
            return None
        return tuple((array if array.dtype.kind in "iu" else as_text(array)).tolist())
    held = {name: attribute.value for name, attribute in node.attributes.items()}
    names = held.get("values_strings") or held.get("cats_strings") or held.get("values_int64s") or ()
    known = dict(zip(held.get("keys_int64s") or held.get("cats_int64s") or (), names, strict=False))
    indices = range(len(known))
    return tuple(known[i] for i in indices) if known and known.keys() == set(indices) else None


def indices_of(target: Array, labels: Labels) -> Array:
    """Maps labels to class indices. Floats are left as they are, as are integers if the labels are text."""
    if target.dtype.kind in "OUS":
        target, known = as_text(target), np.array(labels).astype(str)
    elif target.dtype.kind in "iu" and isinstance(labels[0], int) and own_labels(labels):
        known = np.array(labels)
    else:
        return target
    order = np.argsort(known)
    indices = order[np.searchsorted(known, target, sorter=order).clip(max=len(known) - 1)]
    unknown = known[indices] != target
    ignored = unknown & (target.astype(object) == IGNORED)
    if (unknown & ~ignored).any():
        shown = ", ".join(map(repr, labels[:12])) + (", ..." if len(labels) > 12 else "")
        raise DataError(
            f"The label {target[unknown & ~ignored][0].item()!r} is not among the model's classes ({shown}). "
            "Use those, or give the model a new head."
        )
    return np.where(ignored, IGNORED, indices).astype(np.int64)
