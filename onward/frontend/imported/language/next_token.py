"""A decoder's loss on the next token, for batches as `onward.data.language.packing` makes them."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir

from onward.errors import ModelError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.weights import stored_values
from onward.frontend.imported.language.chunked_head import chunked_loss
from onward.frontend.imported.language.ports import empty_cache, roles_of
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.replay import Replay
from onward.frontend.imported.surgery.head import main_output
from onward.frontend.imported.wrapper import Wrapper
from onward.frontend.tensor import Tensor
from onward.ir import Value, constant, op
from onward.ir.reading import SourceNode
from onward.ir.reading.reader import Imported, translate

_GROUPED = "GroupQueryAttention"
# They mix tokens in a way that no mask is known to reach.
_MIXING = ("Attention", "Conv", "GRU", "LSTM", "Loop", "RNN", "Scan")


def can_pack(file: Analysis) -> bool:
    """Whether rows can lie end to end: attention must take a mask, and each token its position."""
    ops = {node.op_type for node in file.nodes}
    if any(word in kind for kind in ops - {_GROUPED} for word in _MIXING):
        return False
    # Older exports store their causal mask, and several rows may be longer than it is.
    shapes = (np.shape(payload) for _, payload in stored_values(file.graph))
    if any(len(shape) == 4 and shape[2] == shape[3] > 1 for shape in shapes):
        return False
    rotates = all(node.attributes.get_int("do_rotary") for node in file.nodes if node.op_type == _GROUPED)
    return "positions" in roles_of(file.inputs).values() or (
        _GROUPED in ops and rotates and "Softmax" not in ops
    )


def can_share(file: Analysis) -> bool:
    """A sliding window counts places in the sequence, which a shared beginning is far from."""
    windows = [
        node.attributes.get_int("local_window_size", -1) for node in file.nodes if node.op_type == _GROUPED
    ]
    return can_pack(file) and bool(windows) and max(windows) <= 0


class NextToken(Wrapper):
    """Returns the summed loss and the number of labels. The cache stays empty."""

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        starts: Tensor,
        shared: Tensor,
        picked: Tensor,
        labels: Tensor,
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(self.model, ImportedModel)
        file, (rows, length) = analysis_of(self.model), input_ids.shape
        places = constant(np.arange(length))
        given = {
            "ids": input_ids.value,
            "mask": constant(np.ones((rows, length), np.int64)),
            "positions": positions.value,
            "has_cache": constant([False]),
        }
        inputs = {
            file.feeds[port.name]: (
                constant(np.zeros(empty_cache(port, rows, 1))) if role == "cache" else given[role]
            ).astype(file.dtypes[port.name])
            for port, role in roles_of(file.inputs).items()
        }
        visible = (places >= starts.value.unsqueeze(1, 3)) | (places < shared.value.unsqueeze(1, 3))
        replay = _Packed(file, inputs, positions.value, visible) if can_pack(file) else Replay(file, inputs)
        (logits,) = replay.read([main_output(file.graph)])
        if logits.shape[:-1] != (rows, length):
            raise ModelError(
                f"The model gives {list(logits.shape)} for {length} tokens, not scores for each."
            )
        total = chunked_loss(logits, picked.value, labels.value)
        return Tensor(total), Tensor((labels.value >= 0).astype(np.float32).sum())


class _Packed(Replay):
    """Hides the other rows from each attention. The file's own causal mask stays."""

    def __init__(
        self, file: Analysis, inputs: Mapping[onnx_ir.Value, Value], positions: Value, visible: Value
    ) -> None:
        super().__init__(file, inputs)
        self._positions, self._hidden = positions, op.Where(visible, constant(0, np.float32), -math.inf)

    def _override(self, source: SourceNode) -> Imported:
        if source.op.endswith(_GROUPED):
            inputs = source.optionals(max(len(source.inputs), 11))
            inputs[9:11] = self._positions, self._hidden if inputs[10] is None else inputs[10] + self._hidden
            return translate(replace(source, inputs=inputs))
        if source.op == "Softmax" and (scores := source.operand(0)).shape[-2:] == self._hidden.shape[-2:]:
            hidden = self._hidden if scores.ndim == 4 else self._hidden.squeeze(1)
            # Flash attention is recognised by one mask that is added last.
            add = scores.made_by("Add")
            own = min(add.operands, key=lambda x: x.size) if add else scores
            if add and own.size < scores.size:
                source.inputs[0] = max(add.operands, key=lambda x: x.size) + (own + hidden)
            else:
                source.inputs[0] = scores + hidden
        return super()._override(source)
