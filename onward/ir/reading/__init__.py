"""Reading ONNX graphs of any opset into the IR."""

from onward.ir.reading.opsets import (  # noqa: F401 (importing a module registers its importers)
    attention,
    contrib,
    contrib_attention,
    control,
    loops,
    ml,
    newer,
    normalization,
    older,
    recurrent,
    resampling,
    retired,
    scatters,
    sequences,
)
from onward.ir.reading.reader import Reader, SourceNode, importer

__all__ = ["Reader", "SourceNode", "importer"]
