"""The inputs and outputs that a file declares, and whether what a caller gives fits them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import onnx
import onnx_ir

from onward.errors import DataError, ModelError, ShapeError
from onward.frontend.imported.files.protos import hidden_type
from onward.ir import Array, DType, Shape
from onward.ir.types import FLOATS

_Given = TypeVar("_Given")
_CLASSES = re.compile(r"((n|num)_?)?(class(es)?|labels?|tags?|vocab)(_size)?", re.IGNORECASE)


@dataclass(frozen=True)
class Port:
    """An input or an output. A dimension is a size, a name or None; `shape` is None for an unknown rank."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        dims = ["..."] if self.shape is None else ["?" if dim is None else str(dim) for dim in self.shape]
        return f"{self.dtype}[{', '.join(dims)}]"


def port_of(value: onnx_ir.Value) -> Port:
    shape = None if value.shape is None else tuple(map(_dim, value.shape))
    return Port(str(value.name), _type_name(value), shape)


def _dim(dim: int | onnx_ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # Paddle writes -1
    return dim.value


def _type_name(value: onnx_ir.Value) -> str:
    if (hidden := hidden_type(value)) is not None:
        return "map" if hidden.HasField("map_type") else "sequence of maps"
    if not isinstance(value.type, onnx_ir.TensorType):
        return "unknown" if value.type is None else type(value.type).__name__.removesuffix("Type").lower()
    if value.dtype == onnx_ir.DataType.STRING:
        return "string"
    if value.dtype == onnx_ir.DataType.UNDEFINED:
        raise ModelError(f"The tensor {value.name!r} has no element type. Export the model again.")
    return str(onnx.helper.tensor_dtype_to_np_dtype(value.type.dtype))


def named_class_axis(output: Port, inputs: Sequence[Port]) -> int | None:
    """Axis 1 or the last: the one with a name like `classes`, or the only one not named as in an input."""
    if output.shape is None or len(output.shape) < 3:
        return None
    dims = {axis: output.shape[axis] for axis in (1, len(output.shape) - 1)}
    positions = {dim for port in inputs for dim in port.shape or () if isinstance(dim, str)}
    named = [axis for axis, dim in dims.items() if _CLASSES.fullmatch(str(dim))]
    found = named or [axis for axis, dim in dims.items() if dim not in positions]
    return found[0] if len(found) == 1 else None


class Outputs(tuple[Any, ...]):
    """Several results, in the file's order. They can also be looked up by name."""

    __slots__ = ()
    _names: ClassVar[tuple[str, ...]] = ()

    def keys(self) -> tuple[str, ...]:
        return self._names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"{key!r} is not among the outputs {', '.join(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


def outputs_type(names: Sequence[str]) -> type[Outputs]:
    # The names belong to the class, so that rebuilding the tuple from its items keeps them.
    return type("Outputs", (Outputs,), {"_names": tuple(names), "__slots__": ()})


def by_name(names: Sequence[str], given: Mapping[int | str, _Given]) -> dict[str, _Given]:
    """Inputs that were given by position or by name, in the order of `names`."""
    named = {names[k] if isinstance(k, int) and k < len(names) else k: item for k, item in given.items()}
    if len(named) == len(given) == len(names) and all(name in named for name in names):
        return {name: named[name] for name in names}
    faults = [f"{name!r} is missing" for name in names if name not in named]
    faults += [f"it has no input {key!r}" for key in named if key not in names]
    fault = " and ".join(faults) or "one was given twice"
    raise DataError(f"The model takes the inputs {', '.join(names) or '(none)'}, but {fault}.")


def check_castable(port: Port, given: DType, wanted: DType) -> None:
    numeric = given.kind in "biu" or given in FLOATS
    if not numeric or (given in FLOATS and wanted.kind in "iu"):
        raise DataError(f"The input {port.name!r} takes {port.dtype}, not {given}. Convert it first.")


def host_array(port: Port, given: Any, wanted: DType) -> Array:
    array = np.asarray(given.detach() if hasattr(given, "requires_grad") else given)
    if array.dtype == wanted:
        return array
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype in FLOATS and wanted.kind in "iu" and np.array_equal(array, np.round(array)):
        array = array.astype(np.int64)  # a table keeps whole numbers beside its floats
    check_castable(port, array.dtype, wanted)
    cast = array.astype(wanted)
    if wanted.kind in "iu" and not np.array_equal(cast, array):
        raise DataError(
            f"The input {port.name!r} takes {port.dtype}, which cannot hold {array[cast != array][0]}."
        )
    return cast


def as_switch(port: Port, array: Array) -> Array:
    """The one value that picks a branch. It may be given bare, or once for each row."""
    if not array.size or (array != array.flat[0]).any():
        raise DataError(
            f"The input {port.name!r} picks one branch for a whole batch, so it takes one value, not "
            f"{np.unique(array).tolist()}."
        )
    return array.flat[:1].reshape((1,) * len(port.shape or ()))


def changed_batch(ports: Sequence[Port], shapes: Sequence[Shape]) -> tuple[int, int] | None:
    """The file's fixed batch size and the given one, if they differ. Any other mismatch is an error."""
    declared = [(p, p.shape, shape) for p, shape in zip(ports, shapes, strict=True) if p.shape is not None]
    leading = ((dims[0], shape[0]) for _, dims, shape in declared if dims and shape)
    batch = next(((size, given) for size, given in leading if isinstance(size, int) and size != given), None)
    for port, dims, shape in declared:
        wrong = [(dim, n) for dim, n in zip(dims, shape, strict=False) if isinstance(dim, int) and dim != n]
        if len(dims) != len(shape) or wrong not in ([], [batch]):
            raise ShapeError(f"The input {port.name!r} takes {port}, not the shape {list(shape)}.")
    return batch
