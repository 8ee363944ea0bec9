"""Warnings that a file cannot train, or will train differently from the network it was exported from."""

import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from onward.errors import OnwardWarning
from onward.frontend.imported.analysis import tables
from onward.frontend.imported.analysis.quantization import is_quantized
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import some
from onward.frontend.imported.analysis.torch_hints import KEEP_EVERYTHING, TorchHints
from onward.frontend.imported.analysis.weights import Weight, readers_of
from onward.frontend.imported.surgery.sharing import Tied, merged_with

QUANTIZED = (
    "The model is quantised in a form that ONNX Runtime's quantiser does not write, so its integers cannot "
    "train. Fine-tune the float model, and quantise it afterwards."
)
_RENAMED = re.compile(r"onnx::\w+|val_\d+|\d+")


def findings(file: Analysis) -> list[str]:
    floats = [weight for weight in file.parameters if not weight.grid]
    by_exporter = [*_merged(floats), *_copies(floats), *unlike_the_module(file)]
    advice = [KEEP_EVERYTHING] if by_exporter and TorchHints(file.model).exported else []
    return [*by_exporter, *advice, *_filter_banks(file), *filter(None, [file.randomness])]


def why_untrainable(file: Analysis) -> str | None:
    """None if some weight trains."""
    if any(weight.trains for weight in file.parameters):
        return None
    if file.parameters:
        return "No weight is trainable, since all are frozen. Unfreeze some."
    if is_quantized(file.nodes):
        return QUANTIZED
    if constants := [weight.name for weight in file.weights]:
        return (
            f"No weight is trainable: the model holds only constants ({some(constants)}). To train one, "
            "`unfreeze` it by its name (--unfreeze)."
        )
    return "No weight is trainable: the model has none, as a tree ensemble has none."


def unlike_the_module(file: Analysis) -> list[str]:
    """Why the weights cannot go back into the PyTorch module that the file was exported from."""
    torch = TorchHints(file.model)
    return [*_folded(file, torch), *_renamed(file.parameters)] if torch.exported else []


def warn_if_unlike_the_module(file: Analysis) -> None:
    if reasons := unlike_the_module(file):
        warnings.warn(" ".join([*reasons, KEEP_EVERYTHING]), OnwardWarning, stacklevel=3)


def _merged(parameters: list[Weight]) -> Iterator[str]:
    for weight in parameters:
        if others := merged_with(weight):
            yield (
                f"{weight.name!r} is shared with {some(others)}, perhaps only because their values were "
                "equal at export. They train as one; `untie()` separates them."
            )


def _copies(parameters: list[Weight]) -> Iterator[str]:
    alike: dict[Hashable, list[Weight]] = defaultdict(list)
    for weight in parameters:
        matrix = weight.stored
        if matrix.ndim != 2 or min(matrix.shape) < 2 or tables.is_uniform(matrix):
            continue
        # Keyed by what a matrix has in common with its transpose, so that few are compared in full.
        earlier = alike[frozenset(matrix.shape), matrix.diagonal()[:8].tobytes()]
        for other in earlier[:8]:
            flipped = np.array_equal(other.stored.T, matrix)
            tied = isinstance(weight.holder, Tied) or isinstance(other.holder, Tied)
            if not tied and (flipped or np.array_equal(other.stored, matrix)):
                yield (
                    f"{weight.name!r} is a {'transposed ' if flipped else ''}copy of {other.name!r}. They "
                    f"train apart; if they are one weight, call `tie({other.name!r}, {weight.name!r})`."
                )
                break
        earlier.append(weight)


def _folded(file: Analysis, torch: TorchHints) -> Iterator[str]:
    # The newer exporter lists every buffer; the older one renames the convolutions that it folds into.
    listed = sum(name.endswith("running_mean") for name in torch.kinds)
    left = sum(node.op_type == "BatchNormalization" for node in file.nodes)
    renamed = (w for w in file.parameters if _RENAMED.fullmatch(w.name) and w.stored.ndim > 2)
    fused = sum(any(node.op_type == "Conv" for node in weight.values[0].consumers()) for weight in renamed)
    # Without that list, a fold by the newer exporter shows in the bias that it adds to the layer.
    fused += sum(weight.name.endswith(".weight_bias") for weight in file.parameters)
    if (count := listed - left if torch.kinds else fused) > 0:
        yield (
            f"BatchNorm seems to be folded into {count} of the layers. They train as plain layers, without "
            "batch statistics, so a learning rate that you set must be low. Their weights cannot go back "
            "into the PyTorch module, which would apply BatchNorm a second time."
        )


def _renamed(parameters: list[Weight]) -> Iterator[str]:
    if names := [weight.name for weight in parameters if _RENAMED.fullmatch(weight.name)]:
        yield (
            f"The exporter renamed weights and may have rearranged them ({some(names)}). They train, but "
            "cannot go back into the PyTorch module."
        )


def _filter_banks(file: Analysis) -> Iterator[str]:
    for weight in file.parameters:
        is_bank = (
            weight.trains
            and not weight.grid
            and weight.stored.ndim > 2
            and tables.is_filter_bank(weight.stored)
        )
        if is_bank and any("Conv" in node.op_type for node in readers_of(weight, file.data)):
            yield (
                f"{weight.name!r} holds windowed sines and cosines, the fixed filters of a Fourier "
                f"transform (STFT). To keep them, call `freeze({weight.name!r})` (--freeze)."
            )
