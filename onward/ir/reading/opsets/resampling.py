"""Resizing, sampling and pooling, as each opset defines them."""

from collections.abc import Sequence

import numpy as np

from onward.ir.builder import op
from onward.ir.constants import array_of
from onward.ir.ops.window import Window
from onward.ir.reading.reader import SourceNode, importer
from onward.ir.value import Value, constant

_MODES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _mode(source: SourceNode) -> str:
    mode: str = source.attrs.get("mode", "linear")
    return _MODES.get(mode, mode)


@importer("Resize", "Upsample")
def _resize(source: SourceNode, x: Value) -> Sequence[Value]:
    if source.op == "Upsample" or source.opset < 11:
        return _first_resize(source)
    # Opsets 11 and 12 leave an operand out by passing an empty one.
    roi, scales, sizes = (v if v is not None and v.size else None for v in source.optionals(4)[1:])
    # ONNX Runtime misreads negative axes under a common scale.
    axes = [axis % x.ndim for axis in source.attrs.get("axes", ())] or None
    crops = source.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    return source.emit([x, roi if crops else None, scales, sizes], source.attrs | {"axes": axes})


def _first_resize(source: SourceNode) -> Sequence[Value]:
    """Before opset 11 coordinates are not centred, and `nearest` rounds up on an axis that shrinks."""
    x, scales = source.optionals(2)
    scales = constant(source.attrs["scales"], np.float32) if scales is None else scales
    attrs = {"mode": _mode(source), "coordinate_transformation_mode": "asymmetric"}
    if attrs["mode"] == "nearest" and source.op == "Resize" and (array_of(scales) < 1).any():
        x = op.Resize(x, None, op.Min(scales, 1), nearest_mode="ceil", **attrs)
        scales = op.Max(scales, 1)
    return source.emit([x, None, scales], attrs | {"nearest_mode": "floor"}, "Resize")


@importer("GridSample", "com.microsoft.GridSample")
def _grid_sample(source: SourceNode) -> Sequence[Value]:
    return source.emit(source.inputs, source.attrs | {"mode": _mode(source)}, "GridSample")


@importer("AveragePool", "LpPool", "MaxPool")
def _pool(source: SourceNode, x: Value) -> Sequence[Value] | None:
    """Spells out the padding of dilated windows, which ONNX Runtime works out as if they were not."""
    attrs, sizes = source.attrs, x.shape[2:]
    if "SAME" not in attrs["auto_pad"] or max(attrs.get("dilations", (1,))) == 1:
        return None
    output = source.emit(source.inputs, attrs)[0].shape[2:]
    window = Window.of(attrs, sizes, output, attrs["kernel_shape"])
    return source.emit(source.inputs, attrs | {"auto_pad": "NOTSET", "pads": window.before + window.after})


@importer("RoiAlign")
def _roi_align(source: SourceNode) -> Sequence[Value]:
    before_opset_16 = {"coordinate_transformation_mode": "output_half_pixel"}
    return source.emit(source.inputs, before_opset_16 | source.attrs)
