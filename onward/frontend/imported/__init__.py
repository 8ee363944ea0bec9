"""Models from ONNX files: reading, analysing, running, editing and exporting them."""
