"""A masked form of `x[mask]`, whose length depends on the data, so that the step can still be compiled.

The selected rows come first, and copies of the first fill the tensor up to the size of the mask. Row-wise ops
work on all of them, and reductions, losses and scatters leave the copies out. Any other reader raises
`DynamicShapeError`, and the model then runs op by op.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onward.ir import Shape, TensorType, Value, array_of, constant, full, op
from onward.ir.bodies import inside_body
from onward.ir.inference import DynamicShapeError
from onward.ir.reading.reader import Imported, SourceNode, declared_type, translate
from onward.ir.schema import ELEMENTWISE
from onward.ir.types import INT64

_ALONG_AN_AXIS = ("Gather", "LayerNormalization", "LogSoftmax", "Softmax")
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
_NO_CLASS = -100


class Selection(Value):
    """The first `count` elements of `padded` along `axis`. It exists only while a graph is read."""

    def __init__(self, padded: Value, count: Value, axis: int = 0) -> None:
        super().__init__(TensorType(np.dtype(object), padded.shape))
        self.padded, self.count, self.axis = padded, count, axis

    @property
    def valid(self) -> Value:
        """It broadcasts to `padded`."""
        return constant(np.arange(self.shape[0]).reshape(-1, *[1] * (self.ndim - 1))) < self.count


def read_masked(source: SourceNode) -> Imported:
    """None for a node that has nothing to do with a selection."""
    chosen = [x for x in source.inputs if isinstance(x, Selection)]
    if not chosen:
        return _select(source) if source.op in ("Compress", "NonZero") else None
    first = chosen[0]
    padded = replace(source, inputs=[x.padded if isinstance(x, Selection) else x for x in source.inputs])
    is_first = source.inputs[0] is first and len(chosen) == 1
    result: Imported = None
    if inside_body():
        pass
    elif source.op == "Transpose":
        order = list(source.attrs.get("perm") or range(first.ndim)[::-1])
        result = Selection(first.padded.transpose(order), first.count, order.index(first.axis))
    elif source.op == "Shape":
        sizes = [
            first.count.reshape([1]) if n == first.axis else constant([size])
            for n, size in enumerate(first.shape)
        ]
        result = op.Concat(*sizes[source.attrs.get("start", 0) : source.attrs.get("end")], axis=0)
    elif any(each.axis for each in chosen):
        pass
    elif source.op == "ScatterND":
        result = _scatter(source)
    elif source.op in _LOSSES:
        result = _loss(source, padded)
    elif source.op in ("ReduceMean", "ReduceSum") and is_first:
        result = _reduce(padded, first)
    elif source.op in ("Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Unsqueeze") and is_first:
        result = _reshape(padded, first)
    elif _is_row_wise(source, chosen):
        result = Selection(translate(padded)[0], first.count)
    if result is None:
        raise DynamicShapeError(f"the shape that {source.op} reads is not known before the model runs")
    return result


def _select(source: SourceNode) -> Selection | None:
    mask, axis = source.operand(source.op == "Compress"), source.attrs.get("axis")
    is_declared = source.reader.trust_shapes and declared_type(source.node.outputs[0])
    if mask.static or not (mask.ndim and mask.size) or is_declared or axis or inside_body():
        return None
    kept, size = mask.astype(bool).reshape([-1]), mask.size
    places, count = constant(np.arange(size)), kept.astype(INT64).sum()
    targets = op.Where(kept, op.CumSum(kept.astype(INT64), 0) - 1, size)
    order = op.ScatterElements(full(TensorType(INT64, (size + 1,)), 0), targets, places).slice(0, 0, size)
    # A row that was not selected might make NaN, which would reach the gradients.
    order = op.Where(places < count, order, order.slice(0, 0, 1))
    if source.op == "NonZero":
        return Selection(
            constant(np.indices(mask.shape, np.int64).reshape(mask.ndim, -1)).take(order, 1), count, 1
        )
    x = source.operand(0)
    return Selection((x.reshape([-1]) if axis is None else x).take(order), count)


def _is_row_wise(source: SourceNode, chosen: Sequence[Selection]) -> bool:
    first, attrs, reads_one = chosen[0], source.attrs, len(chosen) == 1
    if source.op in ELEMENTWISE:
        others = (x for x in source.inputs if x is not None and x not in chosen)
        is_alike = all((x.ndim, x.shape[0]) == (first.ndim, first.shape[0]) for x in chosen)
        return is_alike and all(
            x.ndim < first.ndim or (x.ndim, x.shape[0]) == (first.ndim, 1) for x in others
        )
    if source.op in ("Gather", "GatherND") and source.inputs[1] is first:
        return reads_one and not (attrs.get("axis") or attrs.get("batch_dims"))
    if not reads_one or source.inputs[0] is not first or source.outputs > 1 or first.ndim < 2:
        return False
    if source.op in ("Gemm", "MatMul"):
        bias = source.optional(2)
        is_per_row = bias is not None and bias.ndim == 2 and bias.shape[0] > 1
        return source.operand(1).ndim == 2 and not (attrs.get("transA") or is_per_row)
    return source.op == "Conv" or (source.op in _ALONG_AN_AXIS and attrs["axis"] % first.ndim > 0)


def _reshape(source: SourceNode, x: Selection) -> Selection | None:
    """Only changes that keep the rows first, and perhaps split them."""
    given, rows = source.optional(1), x.shape[0]
    if source.op == "Slice":
        starts, ends, along, steps = source.optionals(5)[1:]
        if _is(starts, 0) and _is(along, 0) and _is(steps, 1) and ends is not None and ends.size == 1:
            end = ends.astype(INT64).reshape(())
            return Selection(x.padded, op.Clip(op.Where(end < 0, end + x.count, end), 0, x.count))
        return None
    if source.op == "Expand":
        return x if given is not None and not given.static and _after_first(given) == x.shape[1:] else None
    if source.op == "Reshape":
        rest = None if given is None else _after_first(given)
        if (
            given is None
            or rest is None
            or min(rest, default=1) < 1
            or math.prod(x.shape[1:]) % math.prod(rest)
        ):
            return None
        y = x.padded.reshape([-1, *rest])
        is_open = not given.static or array_of(given)[0] == -1
        return Selection(y, x.count * (y.shape[0] // rows)) if is_open else None
    axes = source.attrs.get("axes") or ([] if given is None else array_of(given).ravel().tolist())
    y = translate(source)[0]
    keeps_rows = (
        source.attrs["axis"] == 1
        if source.op == "Flatten"
        else axes and all(a % max(x.ndim, y.ndim) for a in axes)
    )
    return Selection(y, x.count) if keeps_rows else None


def _is(value: Value | None, number: int) -> bool:
    return value is None or (value.static and array_of(value).tolist() == [number])


def _after_first(shape: Value) -> Shape | None:
    """The sizes after the first, if they are known."""
    if shape.static or shape.size == 1:
        return tuple(array_of(shape).tolist()[1:]) if shape.static else ()
    first, *rest = node.operands if (node := shape.made_by("Concat")) else [shape]
    if first.size > 1 or not all(part.static for part in rest):
        return None
    return tuple(size for part in rest for size in array_of(part).tolist())


def _reduce(source: SourceNode, x: Selection) -> Value | None:
    given = source.optional(1)
    listed = source.attrs.get("axes") or ([] if given is None else array_of(given).tolist())
    if not listed and source.attrs.get("noop_with_empty_axes"):
        return x
    axes = [axis % x.ndim for axis in listed or range(x.ndim)]
    if 0 not in axes:
        return Selection(translate(source)[0], x.count)
    total = op.Where(x.valid, x.padded, 0).sum(axes, keepdims=source.attrs["keepdims"])
    count = x.count * math.prod(x.shape[axis] for axis in axes if axis)
    return total if source.op == "ReduceSum" else total / count.astype(total.dtype)


def _loss(source: SourceNode, padded: SourceNode) -> Value | None:
    scores, labels = source.required(2)
    if not (isinstance(scores, Selection) and isinstance(labels, Selection)) or source.outputs > 1:
        return None
    ignored = source.attrs.setdefault("ignore_index", _NO_CLASS)
    padded.inputs[1] = op.Where(labels.valid, labels.padded, ignored)
    loss = translate(padded)[0]
    return Selection(loss, labels.count) if source.attrs["reduction"] == "none" else loss


def _scatter(source: SourceNode) -> Value | None:
    """The copies go to one more row, which is then dropped."""
    data, indices, updates = source.required(3)
    if isinstance(data, Selection) or not (isinstance(indices, Selection) and isinstance(updates, Selection)):
        return None
    if indices.ndim != 2 or indices.shape[0] != updates.shape[0]:
        return None
    sizes, rest = data.shape[: indices.shape[1]], data.shape[indices.shape[1] :]
    strides, rows = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], math.prod(sizes)
    places = (op.Mod(indices.padded, sizes) * strides).sum(1, keepdims=True)
    longer = op.Concat(data.reshape([rows, *rest]), full(TensorType(data.dtype, (1, *rest)), 0), axis=0)
    written = op.ScatterND(longer, op.Where(indices.valid, places, rows), updates.padded, **source.attrs)
    return written.slice(0, 0, rows).reshape(data.shape)
