"""A batch as a step takes it: arrays in the order of the graph's feeds."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from onward.data.targets import Target, arrays_in, map_arrays
from onward.errors import DataError
from onward.frontend.inputs import Inputs, count_rows, inputs_of, types_of
from onward.frontend.nn.module import Module, host_target
from onward.frontend.tensor import as_array
from onward.frontend.tensor.pytorch import is_from_torch
from onward.ir import Array


def has_several(y: Any) -> bool:
    """Whether `y` is several targets. A DataLoader turns a tuple of them into a list."""
    is_sequence = isinstance(y, tuple) or (isinstance(y, list) and all(map(is_from_torch, y)))
    return isinstance(y, Mapping) or bool(is_sequence and y and all(getattr(a, "ndim", 0) for a in y))


def as_targets(y: Any) -> Target:
    if not has_several(y):
        return None if y is None else as_array(y)
    return {k: as_targets(v) for k, v in y.items()} if isinstance(y, Mapping) else tuple(map(as_array, y))


class HostBatch(NamedTuple):
    inputs: Inputs
    target: Target

    @classmethod
    def of(cls, model: Module, x: Any, y: Any) -> "HostBatch":
        return cls(
            inputs_of(model, x), as_targets(y) if y is None or has_several(y) else host_target(model, y)
        )

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs.values(), *arrays_in(self.target)]

    @property
    def key(self) -> Hashable:
        """Equal for the batches that one program can run."""
        form = repr(map_arrays(lambda _: None, self.target))
        return *types_of(self.inputs).items(), form, *[(array.dtype, array.shape) for array in self.arrays]

    def head(self, rows: int) -> "HostBatch":
        """The first rows. An array of another length than the first is no batch, and stays whole."""
        length = (count_rows(self.inputs),)

        def cut(array: Array) -> Array:
            return array[:rows] if array.shape[:1] == length else array

        inputs = {key: cut(array) for key, array in self.inputs.items()}
        return HostBatch(inputs, map_arrays(cut, self.target))

    def require_rows(self) -> None:
        """One input may be empty beside others, as a decoder's cache is at first."""
        arrays, shaped = self.arrays, [array for array in self.inputs.values() if array.ndim]
        no_inputs = shaped and not any(array.size for array in shaped)
        if no_inputs or (self.target is not None and arrays[0].shape[:1] == arrays[-1].shape[:1] == (0,)):
            shapes = " and ".join(str(list(array.shape)) for array in arrays)
            raise DataError(f"The batch is empty: its arrays are {shapes}. Give at least one row.")


NO_BATCH = HostBatch({}, None)
