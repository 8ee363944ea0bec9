"""Static analysis of an imported graph: which tensors are weights, and what prevents training."""
