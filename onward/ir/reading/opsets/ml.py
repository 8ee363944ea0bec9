"""The linear, scaling and encoding ops of ai.onnx.ml, in standard ops.

An attribute that holds weights may have been replaced by a value, so that it can be trained.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onward.errors import ShapeError, UnsupportedError
from onward.ir.builder import emit, op
from onward.ir.ops.normalization import nonzero
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.types import FLOAT32, INT64, TensorType
from onward.ir.value import Value, constant, full

_ML = "ai.onnx.ml."


def _numbers(source: SourceNode, name: str) -> Value:
    held = source.attrs[name]
    return held if isinstance(held, Value) else constant(held, FLOAT32)


def _table(source: SourceNode, *names: str) -> Value:
    """Whichever of the attributes the node has."""
    for name in names:
        if len(held := source.attrs.get(name, ())):
            array = np.asarray(held)
            return constant(
                array, FLOAT32 if array.dtype.kind == "f" else object if array.dtype.kind == "U" else None
            )
    raise ShapeError(f"{source.op} lacks its attribute {' or '.join(names)}")


def _rows(source: SourceNode) -> Value:
    x = source.operand(0).astype(FLOAT32)
    return x if x.ndim == 2 else x.reshape((1, x.size))


def _linear(source: SourceNode) -> Value:
    x, coefficients = _rows(source), _numbers(source, "coefficients")
    if not x.shape[1] or coefficients.size % x.shape[1]:
        raise ShapeError(f"{source.op} has {coefficients.size} coefficients, which do not fit {x.type}")
    scores = x @ coefficients.reshape((coefficients.size // x.shape[1], x.shape[1])).mT
    intercepts = _numbers(source, "intercepts") if "intercepts" in source.attrs else None
    if intercepts is None or not intercepts.size:
        return scores
    if intercepts.size != scores.shape[1]:
        raise ShapeError(
            f"{source.op} takes {coefficients.size // intercepts.size} features, not {x.shape[1]}"
        )
    return scores + intercepts


def _transformed(scores: Value, source: SourceNode) -> Value:
    match source.attrs["post_transform"]:
        case "NONE":
            return scores
        case "SOFTMAX":
            return op.Softmax(scores, axis=1)
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case other:
            raise UnsupportedError(f"the post_transform {other} of {source.op} is not supported")


@importer(_ML + "LinearRegressor")
def _linear_regressor(source: SourceNode) -> Value:
    scores = _linear(source)
    # ONNX Runtime leaves a single score as it is.
    return scores if scores.shape[1] == 1 else _transformed(scores, source)


@importer(_ML + "LinearClassifier")
def _linear_classifier(source: SourceNode) -> Sequence[Value]:
    scores, labels = _linear(source), _table(source, "classlabels_strings", "classlabels_ints")
    if scores.shape[1] > 1:
        return labels.take(op.ArgMax(scores, axis=1, keepdims=0)), _transformed(scores, source)
    # One score decides between two classes. Of the transforms, ONNX Runtime then applies only this one.
    chosen = (scores > 0).squeeze(1).astype(INT64)
    if labels.size != 2:
        return chosen, scores
    if source.attrs["post_transform"] == "LOGISTIC":
        return labels.take(chosen), op.Softmax(op.Concat(full(scores.type, 0), scores, axis=1), axis=1)
    return labels.take(chosen), op.Concat(1 - scores, scores, axis=1)


@importer(_ML + "Scaler")
def _scaler(source: SourceNode, x: Value) -> Value:
    return (x.astype(FLOAT32) - _numbers(source, "offset")) * _numbers(source, "scale")


@importer(_ML + "Normalizer")
def _normalizer(source: SourceNode, x: Value) -> Value:
    x, norm = x.astype(FLOAT32), source.attrs["norm"]
    # Probabilities that are made to add up to one stay a Softmax, so that a loss can find their logits.
    if norm == "L1" and (softmax := x.made_by("Softmax")) and softmax.attrs["axis"] in (-1, x.ndim - 1):
        return x
    if norm == "L1" and (sigmoid := x.made_by("Sigmoid")):
        return op.Softmax(-op.Softplus(-sigmoid.operands[0]), axis=-1)
    if norm == "L2":
        return x / op.Sqrt(nonzero((x * x).sum(-1, keepdims=True)))
    return x / nonzero(x.max(-1, keepdims=True) if norm == "MAX" else abs(x).sum(-1, keepdims=True))


@importer(_ML + "Imputer")
def _imputer(source: SourceNode, x: Value) -> Value:
    marker = source.attrs["replaced_value_float" if x.is_float else "replaced_value_int64"]
    fill = _table(source, "imputed_value_floats", "imputed_value_int64s").astype(x.dtype)
    return op.Where(op.IsNaN(x) if np.isnan(marker) else x.equal(marker), fill, x)


@importer(_ML + "Binarizer")
def _binarizer(source: SourceNode, x: Value) -> Value:
    return (x.astype(FLOAT32) > float(source.attrs["threshold"])).astype(x.dtype)


@importer(_ML + "OneHotEncoder")
def _one_hot(source: SourceNode, x: Value) -> Value:
    categories = _table(source, "cats_strings", "cats_int64s")
    return x.astype(categories.dtype).unsqueeze(-1).equal(categories).astype(FLOAT32)


@importer(_ML + "ArrayFeatureExtractor")
def _extract(source: SourceNode, x: Value, indices: Value) -> Value:
    return (x.unsqueeze(0) if x.ndim == 1 else x).take(indices.reshape((indices.size,)), axis=-1)


@importer(_ML + "FeatureVectorizer")
def _vectorize(source: SourceNode) -> Value:
    parts = []
    for position, width in enumerate(source.attrs["inputdimensions"]):
        x = source.operand(position).astype(FLOAT32)
        x = (op.Flatten(x, axis=1) if x.ndim > 1 else x.unsqueeze(0)).slice(1, 0, width)
        parts += [x, full(TensorType(FLOAT32, (x.shape[0], width - x.shape[1])), 0)]
    return op.Concat(*(part for part in parts if part.shape[1]), axis=1)


@importer(_ML + "LabelEncoder")
def _label_encoder(source: SourceNode) -> Value:
    if "classes_strings" in source.attrs:  # the first version, from numbers to text
        values = _table(source, "classes_strings")
        return _look_up(source, constant(range(values.size), INT64), values, source.attrs["default_string"])
    kinds = ("tensor", "strings", "int64s", "floats")
    keys, values = (_table(source, *(f"{side}_{kind}" for kind in kinds)) for side in ("keys", "values"))
    kind = "string" if "values_strings" in source.attrs else "float" if values.is_float else "int64"
    return _look_up(
        source, keys, values, source.attrs.get("default_tensor", source.attrs.get(f"default_{kind}", -1))
    )


@importer(_ML + "CategoryMapper")
def _category_mapper(source: SourceNode, x: Value) -> Value:
    numbers, texts = _table(source, "cats_int64s"), _table(source, "cats_strings")
    if x.dtype == INT64:
        return _look_up(source, numbers, texts, source.attrs["default_string"])
    return _look_up(source, texts, numbers, source.attrs["default_int64"])


def _look_up(source: SourceNode, keys: Value, values: Value, default: Any) -> Value:
    x = source.operand(0).unsqueeze(-1)
    hits = x.equal(keys) | (op.IsNaN(x) & op.IsNaN(keys)) if x.is_float else x.equal(keys)
    # One more column, which every element hits, leads to the default.
    columns = op.Concat(hits.astype(FLOAT32), full(TensorType(FLOAT32, x.shape), 1), axis=-1)
    choices = op.Concat(values, constant(np.reshape(default, 1), values.dtype), axis=0)
    return choices.take(op.ArgMax(columns, axis=-1, keepdims=0))


@importer(_ML + "ZipMap")
def _zip_map(source: SourceNode, scores: Value) -> Value:
    """The scores stay a tensor, in the order of the labels."""
    return scores


@importer(_ML + "TreeEnsembleClassifier")
def _tree_classifier(source: SourceNode) -> Sequence[Value]:
    """Runs as it is, on numbered classes, and has no gradient."""
    x, labels = _rows(source), _table(source, "classlabels_strings", "classlabels_int64s")
    attrs = {name: held for name, held in source.attrs.items() if not name.startswith("classlabels")}
    types = [TensorType(INT64, x.shape[:1]), TensorType(FLOAT32, (x.shape[0], labels.size))]
    chosen, scores = emit(source.op, [x], attrs | {"classlabels_int64s": range(labels.size)}, types=types)
    return labels.take(chosen), scores


@importer(_ML + "TreeEnsembleRegressor", _ML + "SVMRegressor")
def _opaque_regressor(source: SourceNode) -> Sequence[Value]:
    """Runs as it is, and has no gradient."""
    x = _rows(source)
    shape = (x.shape[0], source.attrs.get("n_targets", 1))
    return emit(source.op, [x], source.attrs, types=[TensorType(FLOAT32, shape)])
