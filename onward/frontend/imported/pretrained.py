"""Which weights of a model have been trained before, and which are new."""

import math
from collections.abc import Iterator

import numpy as np

from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.imported.model import ImportedModel, analysis_of, new_head_of
from onward.frontend.imported.surgery.lora import LowRank
from onward.frontend.nn.module import Module
from onward.frontend.state import Buffer, Parameter
from onward.ir import Array, Shape

_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 8, 256, 1024


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def is_pretrained(model: Module) -> bool | None:
    """Whether a third of the old weight matrices are visibly not random. None if all are too small to say."""
    new = new_parameters(model).union(adapter_bases(model))
    matrices = (
        _corner(p.numpy()) for _, p in model.named_parameters() if p not in new and is_matrix(p.shape)
    )
    verdicts = [_has_correlated_rows(matrix) for matrix in matrices if matrix is not None]
    return 3 * sum(verdicts) >= len(verdicts) if verdicts else None


def new_parameters(model: Module) -> frozenset[Parameter]:
    """Those of a new head that is still random, and of the layers that a module puts around a file."""
    files = [module for _, module in model.named_modules() if isinstance(module, ImportedModel)]
    heads = (
        weight for file in files for weight in analysis_of(file).weights if weight.name in new_head_of(file)
    )
    drawn = {id(weight.holder) for weight in heads if np.array_equal(weight.current(), weight.stored)}
    old = {p for file in files for _, p in file.named_parameters() if id(p) not in drawn}
    return frozenset(p for _, p in model.named_parameters() if files and p not in old)


def adapter_bases(model: Module) -> dict[Parameter, Parameter]:
    """For each LoRA factor, the weight that it adapts."""
    adapters = (weight.holder for weight in _old_weights(model) if isinstance(weight.holder, LowRank))
    return {factor: adapter.base for adapter in adapters for factor in (adapter.a, adapter.b)}


def moving_statistics(model: Module) -> list[Buffer]:
    """The running means and variances that came with a file, and that a step would change."""
    return [w.holder for w in _old_weights(model) if isinstance(w.holder, Buffer) and not w.holder.frozen]


def _old_weights(model: Module) -> Iterator[Weight]:
    for _, module in model.named_modules():
        if isinstance(module, ImportedModel):
            yield from (
                weight for weight in analysis_of(module).weights if weight.name not in new_head_of(module)
            )


def _corner(weight: Array) -> Array | None:
    """Some rows of the weight as a matrix, or None if it has too few to judge."""
    rows = next(
        (n for axis in range(weight.ndim) if (n := math.prod(weight.shape[:axis])) >= _FEWEST_ROWS), 0
    )
    if not 0 < 2 * rows <= weight.size:
        return None
    corner = weight.reshape(rows, -1)[:_MOST_ROWS, :_MOST_COLUMNS].astype(np.float64)
    corner = corner - corner.mean()
    return corner if corner.any() else None


def _has_correlated_rows(matrix: Array) -> bool:
    """Between random rows of d numbers the squared cosine averages 1 / d, whatever their distribution."""
    (n, d), lengths = matrix.shape, np.linalg.norm(matrix, axis=1, keepdims=True)
    unit = matrix / np.maximum(lengths, 1e-30)
    cosines = (unit @ unit.T)[np.triu_indices(n, 1)]
    standard_error = math.sqrt(2 / len(cosines))
    return bool(np.mean(cosines**2) * d > 1.1 + 3 * standard_error)
