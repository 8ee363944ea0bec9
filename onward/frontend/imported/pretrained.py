"""Which weights of a model have been trained before, and which are new."""

import math

import numpy as np

from onward.frontend.imported.analysis.weights import Weight
from onward.frontend.imported.model import ImportedModel, analysis_of, new_head_of
from onward.frontend.imported.quantized.grid import Master
from onward.frontend.imported.surgery.lora import LowRank
from onward.frontend.nn.module import Module
from onward.frontend.state import Buffer, Parameter
from onward.ir import Array, Shape

_QUANTIZED_JUDGED, _MOST_UNPACKED = 12, 1 << 24
_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 8, 256, 1024


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def is_pretrained(model: Module) -> bool | None:
    """Whether a third of the old weight matrices are visibly not random. None if all are too small to say."""
    new = new_parameters(model).union(adapter_bases(model))
    old = (p for _, p in model.named_parameters() if p not in new and is_matrix(p.shape))
    matrices = (_corner(p.elements()) for p in _some_if_quantized(list(old)))
    verdicts = [_has_correlated_rows(matrix) for matrix in matrices if matrix is not None]
    return 3 * sum(verdicts) >= len(verdicts) if verdicts else None


def new_parameters(model: Module) -> frozenset[Parameter]:
    """The parameters of an untrained new head, and of the layers that wrap an imported model."""
    files = _imported_in(model)
    heads = (w for file in files for w in analysis_of(file).weights if w.name in new_head_of(file))
    untrained = {id(weight.holder) for weight in heads if np.array_equal(weight.current(), weight.stored)}
    old = {p for file in files for _, p in file.named_parameters() if id(p) not in untrained}
    return frozenset(p for _, p in model.named_parameters() if files and p not in old)


def adapter_bases(model: Module) -> dict[Parameter, Parameter]:
    """For each LoRA factor, the weight that it adapts."""
    adapters = (weight.holder for weight in _old_weights(model) if isinstance(weight.holder, LowRank))
    return {factor: adapter.base for adapter in adapters for factor in (adapter.a, adapter.b)}


def moving_statistics(model: Module) -> list[Buffer]:
    """The running means and variances that came with a file, and that a step would change."""
    return [w.holder for w in _old_weights(model) if isinstance(w.holder, Buffer) and not w.holder.frozen]


def _some_if_quantized(parameters: list[Parameter]) -> list[Parameter]:
    """Each must be unpacked whole to be looked at, which takes too much for a large model."""
    small = [p for p in parameters if not isinstance(p, Master) or math.prod(p.shape) <= _MOST_UNPACKED]
    return small[:: max(1, sum(isinstance(p, Master) for p in small) // _QUANTIZED_JUDGED)]


def _imported_in(model: Module) -> list[ImportedModel]:
    return [module for _, module in model.named_modules() if isinstance(module, ImportedModel)]


def _old_weights(model: Module) -> list[Weight]:
    return [w for m in _imported_in(model) for w in analysis_of(m).weights if w.name not in new_head_of(m)]


def _corner(weight: Array) -> Array | None:
    """Some rows of the weight as a matrix, or None if it has too few to judge."""
    leading_sizes = (math.prod(weight.shape[:axis]) for axis in range(weight.ndim))
    rows = next((size for size in leading_sizes if size >= _FEWEST_ROWS), 0)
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
