"""What the backends with generated kernels share: the kernel cache, the C compiler and the custom op."""
