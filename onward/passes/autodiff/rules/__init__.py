"""Gradient rules, one module for each family of ops. Importing a module registers its rules.

In every rule, `g` is the cotangent of the output and `y` is the output.
"""

from onward.passes.autodiff.rules import (
    arithmetic,
    control,
    determinant,
    einsum,
    encoding,
    indexing,
    matmul,
    movement,
    nn,
    reduction,
    signal,
)
