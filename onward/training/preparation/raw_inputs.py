"""What the readers and `Conversion` do to a batch, as nodes in front of a standalone model."""

import numpy as np

from onward.data import DataInfo
from onward.data.schema import Column, Schema
from onward.errors import warn
from onward.training.preparation.conversion import LUMA, InputSpec, image_layout
from onward.training.preparation.standalone import Splice, Variable


def splice_inputs(splice: Splice, info: DataInfo) -> None:
    name, port = next(iter(splice.inputs.items()))
    if info.kind == "text":
        warn("ONNX has no op for a tokenizer, so the file still takes token ids.")
    elif info.kind == "image":
        splice.feed(name, _image(splice, info, name, InputSpec.of(port)))
    elif info.table and info.table.columns[0].input:
        for column in info.table.columns:
            splice.feed(str(column.input), _column(splice, column, info.table))
    elif info.table:
        columns = (_column(splice, column, info.table) for column in info.table.columns)
        splice.feed(name, _normalised(splice, splice.op("Concat", *columns, axis=1), (-1,)))
    elif splice.card.mean or splice.card.std:
        splice.feed(name, _normalised(splice, splice.input(name, np.float32, info.shape), (-1,)))


def _image(splice: Splice, info: DataInfo, name: str, declared: InputSpec) -> Variable:
    (channels, height, width), size = info.shape, splice.card.image_size
    wanted, is_last = image_layout(declared, (channels, size or height, size or width), name)
    x = splice.op("Transpose", splice.cast(splice.image(), np.float32), perm=[0, 3, 1, 2])
    if channels == 1:
        x = splice.op("Round", splice.op("Conv", x, LUMA[None]))
    x = splice.op("Div", splice.resized(x, [np.float32(height), np.float32(width)], rounds=True), 255)
    if wanted[1:] != (height, width):
        x = splice.resized(x, list(map(np.float32, wanted[1:])))
    if wanted[0] == 4:  # a photo is opaque
        x = splice.op("Pad", x, [0] * 5 + [1, 0, 0], 1)
    elif wanted[0] != min(channels, 3):
        x = splice.op("Conv", x, LUMA[None]) if channels > 1 else splice.op("Concat", x, x, x, axis=1)
    x = _normalised(splice, x, (-1, 1, 1))
    if "int" in declared.dtype:
        x = splice.op("Round", x if splice.card.std else splice.op("Mul", x, 255))
    return splice.op("Transpose", x, perm=[0, 2, 3, 1]) if is_last else x


def _normalised(splice: Splice, x: Variable, shape: tuple[int, ...]) -> Variable:
    for op, numbers in (("Sub", splice.card.mean), ("Div", splice.card.std)):
        x = splice.op(op, x, np.array(numbers, np.float32).reshape(shape)) if numbers else x
    return x


def _column(splice: Splice, column: Column, table: Schema) -> Variable:
    """[N, width]. As in training, an unknown category is all zeros."""
    is_text = column.kind in ("category", "string")
    x = splice.input(column.name, object if is_text else np.float32)
    if column.kind == "category":
        spelled = (
            (f(name), n)
            for f in (str.lower, str.upper, str.title, str)
            for n, name in enumerate(column.categories)
        )
        keys, numbers = zip(*dict(spelled).items(), strict=True)
        x = splice.op("LabelEncoder", x, dtype=np.int64, keys_strings=list(keys), values_int64s=list(numbers))
        return splice.cast(
            splice.op("Equal", splice.op("Reshape", x, [-1, 1]), [*range(column.width)]), np.float32
        )
    x = splice.op("Reshape", x, [-1, 1])
    if is_text:
        return x
    if table.gaps == "fill":
        x = splice.op("Where", splice.op("IsNaN", x), column.fill, x)
    return splice.cast(
        splice.op("Div", splice.op("Sub", splice.cast(x, np.float64), column.mean), column.std), np.float32
    )
