"""Reading ONNX graphs of any opset into the IR."""

from onward.ir.reading.opsets import (
    attention,
    classical,
    control,
    fused,
    fused_attention,
    later,
    loops,
    normalization,
    recurrent,
    resampling,
    retired,
    scatters,
    sequences,
    versions,
)
from onward.ir.reading.reader import Reader, SourceNode, importer

__all__ = [
    "Reader",
    "SourceNode",
    "attention",
    "classical",
    "control",
    "fused",
    "fused_attention",
    "importer",
    "later",
    "loops",
    "normalization",
    "recurrent",
    "resampling",
    "retired",
    "scatters",
    "sequences",
    "versions",
]
