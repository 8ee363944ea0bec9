"""Reading ONNX graphs of any opset into the IR."""

from onward._modules import import_all
from onward.ir.reading.reader import Reader, SourceNode, importer

import_all(f"{__name__}.opsets")
