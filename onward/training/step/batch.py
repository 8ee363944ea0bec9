"""A batch as a step takes it: arrays in the order of the graph's feeds."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from onward.errors import DataError
from onward.frontend.inputs import Inputs, count_rows, inputs_of, types_of
from onward.frontend.nn.module import Module, host_target
from onward.ir import Array


class HostBatch(NamedTuple):
    inputs: Inputs
    target: Array | None

    @classmethod
    def of(cls, model: Module, x: Any, y: Any) -> "HostBatch":
        return cls(inputs_of(model, x), None if y is None else host_target(model, y))

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs.values()] if self.target is None else [*self.inputs.values(), self.target]

    @property
    def key(self) -> Hashable:
        """Equal for the batches that one program can run."""
        return *types_of(self.inputs).items(), *[(array.dtype, array.shape) for array in self.arrays]

    def head(self, rows: int) -> "HostBatch":
        """The first rows. An array of another length than the first is no batch, and stays whole."""
        length = (count_rows(self.inputs),)

        def cut(array: Array) -> Array:
            return array[:rows] if array.shape[:1] == length else array

        inputs = {key: cut(array) for key, array in self.inputs.items()}
        return HostBatch(inputs, None if self.target is None else cut(self.target))

    def require_rows(self) -> None:
        """One input may be empty beside others, as a decoder's cache is at first."""
        arrays, shaped = self.arrays, [array for array in self.inputs.values() if array.ndim]
        no_inputs = shaped and not any(array.size for array in shaped)
        if no_inputs or (self.target is not None and arrays[0].shape[:1] == self.target.shape[:1] == (0,)):
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise DataError(f"The batch is empty: its arrays are {shapes}. Give at least one row.")


NO_BATCH = HostBatch({}, None)
