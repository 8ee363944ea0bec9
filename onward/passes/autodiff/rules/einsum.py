"""Einsum, rewritten as transposes and matmuls."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onward.ir import Node, Value
from onward.passes.autodiff.registry import composite

# A letter, or for an axis under the ellipsis its distance from the ellipsis' end.
Label = str | int


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Sequence[Label]) -> Value:
        """One axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.value.transpose(order).reshape([math.prod(self.sizes(group)) for group in groups])

    def keeping(self, needed: Collection[Label]) -> "_Term":
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.value.sum(summed), [label for label in self.labels if label in needed])


@composite("Einsum")
def _einsum(node: Node, *operands: Value) -> Value:
    left, arrow, right = node.attrs["equation"].replace(" ", "").partition("->")
    subscripts = [_labels(text, x.ndim) for text, x in zip(left.split(","), operands, strict=True)]
    if not arrow:
        counts = Counter(left.replace(".", "").replace(",", ""))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    y = node.outputs[0]
    wanted = _labels(right, y.ndim)
    total, *rest = (_as_term(x, labels) for x, labels in zip(operands, subscripts, strict=True))
    while rest:
        term = rest.pop(0)
        total = _contract(total, term, {*wanted, *(label for later in rest for label in later.labels)})
    total = total.keeping(wanted)
    return total.grouped(*([label] for label in wanted if label in total.labels)).reshape(y.shape)


def _labels(text: str, ndim: int) -> list[Label]:
    before, _, after = text.partition("...")
    return [*before, *range(ndim - len(before) - len(after), 0, -1), *after]


def _as_term(x: Value, labels: list[Label]) -> _Term:
    """Drops the axes of size one, which broadcast, and takes the diagonal where a label repeats."""
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    x, labels = x.reshape([x.shape[axis] for axis in axes]), [labels[axis] for axis in axes]
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.ndim) if axis not in pair]
        size = x.shape[pair[0]]
        square = x.transpose(pair + others).reshape([size * size, *(x.shape[axis] for axis in others)])
        x, labels = square.slice(0, 0, size * size, size + 1), [labels[axis] for axis in (pair[0], *others)]
    return _Term(x, labels)


def _contract(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = a.keeping({*needed, *b.labels}), b.keeping({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [batch] if batch else []
    left, right = a.grouped(*stack, rows, inner), b.grouped(*stack, inner, columns)
    product = left @ right if inner else left * right
    return _Term(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)
