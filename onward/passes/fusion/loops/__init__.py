"""The loop IR, which a backend renders as its own kernels."""
