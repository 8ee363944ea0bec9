"""Quantised weights that train: their grids, and the floats that stand for them."""
