"""Reading ONNX graphs of any opset into the IR."""

# Importing a module registers its importers.
from onward.ir.reading.opsets import (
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
