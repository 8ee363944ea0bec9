"""Compiles the kernels of fused nodes, and has ONNX Runtime's CUDA provider launch them."""
