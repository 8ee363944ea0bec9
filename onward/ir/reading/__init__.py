"""Reading ONNX graphs of any opset into the IR."""

from onward.ir.reading.opsets import (  # noqa: F401 (importing a module registers its importers)
    attention,
    contrib,
    control,
    loops,
    ml,
    newer,
    normalization,
    older,
    recurrent,
    resampling,
    scatters,
    sequences,
)
from onward.ir.reading.reader import Reader, SourceNode, importer

__all__ = ["Reader", "SourceNode", "importer"]
