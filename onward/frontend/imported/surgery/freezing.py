"""Freezing by pattern, over the names of a file's weights, layers and nodes."""

import re
from collections.abc import Iterable

import onnx_ir

from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.roles import Verdict
from onward.frontend.imported.analysis.structure import label_of
from onward.frontend.imported.analysis.torch_hints import module_path
from onward.frontend.imported.analysis.weights import Weight, readers_of
from onward.frontend.nn.module import matches

_OVERRULED = Verdict("parameter", "unfrozen by name")


class Freezer:
    def __init__(self, file: Analysis, prefix: str = "") -> None:
        """`prefix` is the model's own name inside a larger module, and a dot."""
        self._file, self._prefix = file, prefix

    def weights(self, pattern: str) -> list[Weight]:
        """The parameters and statistics that match."""
        held = (weight for weight in self._file.weights if weight.verdict.role != "constant")
        return [w for w in held if pattern == "*" or self._finds(w, pattern)]

    def dropouts(self, pattern: str) -> set[str]:
        nodes = (node for node in self._file.nodes if node.op_type == "Dropout" or node in self._file.drops)
        return {label_of(node) for node in nodes if self._matches(_node_names(node), pattern)}

    def set_frozen(self, pattern: str, *, frozen: bool) -> bool:
        """Returns whether anything matched. Globs reach a constant only if they match no other weight."""
        chosen = self.weights(pattern)
        constants = {self._prefix + w.name: w for w in self._file.weights if w.verdict.role == "constant"}
        if not chosen and pattern != "*":
            chosen = [
                weight
                for name, weight in constants.items()
                if matches(name, pattern) or (weight.verdict.saved and self._finds(weight, pattern))
            ]
        elif pattern in constants:
            chosen.append(constants[pattern])
        for weight in chosen:
            if weight.verdict.role == "constant" and not frozen:
                weight.verdict = _OVERRULED
                weight.hold()
            if weight.holder is not None:
                weight.holder.frozen = frozen
        return bool(chosen)

    def _finds(self, weight: Weight, pattern: str) -> bool:
        """A glob finds a weight by its own name, and by those of the nodes and layers that read it."""
        readers = readers_of(weight, self._file.data)
        aliases = [str(node.outputs[0].name) for node in readers if node.op_type == "Identity"]
        return self._matches(_with_layers([weight.name, *aliases]).union(*map(_node_names, readers)), pattern)

    def _matches(self, names: set[str], pattern: str) -> bool:
        return any(matches(self._prefix + name, pattern) for name in names)


def _node_names(node: onnx_ir.Node) -> set[str]:
    return _with_layers([label_of(node), module_path(node)])


def _with_layers(names: Iterable[str]) -> set[str]:
    """`a.b` belongs to the layer `a`, and `a.*` finds the layer `a` itself."""
    found = set()
    for name in filter(None, names):
        found |= {name, f"{name}."} | {name[: end.start()] for end in re.finditer(r"(?<=.)[./]", name)}
    return found
