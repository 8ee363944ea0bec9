"""A module that computes around a file, and stands for it in checkpoints and exports."""

from collections.abc import Iterator

import onnx_ir

from onward.frontend.nn.module import Module, Saved, as_file, input_names, members_of, saved_state
from onward.frontend.state import State


class Wrapper(Module):
    """A subclass has a `forward` that calls `self.model`, and no weights. The file's keep their names."""

    def __init__(self, model: Module) -> None:
        self.model = model

    def _members(self) -> Iterator[tuple[str, Module | State]]:
        yield from members_of(self.model)  # a weight goes by its first name
        yield "model", self.model

    def _saved(self) -> Iterator[tuple[str, Saved]]:
        return saved_state(self.model)

    def _as_file(self) -> onnx_ir.Model | None:
        return as_file(self.model)

    def _input_names(self) -> list[str]:
        return input_names(self.model)
