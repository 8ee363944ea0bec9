"""Methods that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onward.errors import ShapeError
from onward.frontend.tensor.base import Dims, TensorBase, integers, wrap
from onward.ir import emit, op
from onward.ir.ops.indexing import flipped

if TYPE_CHECKING:
    from onward.frontend.tensor import Tensor


class Shaping(TensorBase):
    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = integers(shape)
        stated = math.prod(size for size in sizes if size != -1)
        fits = stated > 0 and self.numel() % stated == 0 if -1 in sizes else stated == self.numel()
        if not fits or sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise ShapeError(
                f"{self!r} has {self.numel()} elements, which do not fit the shape {list(sizes)}."
            )
        # Never skipped: an export compares traces, and at some batch size the two shapes may coincide.
        return wrap(op.Reshape(self.value, sizes, allowzero=0 in sizes))

    view = reshape

    def reshape_as(self, other: TensorBase) -> Tensor:
        return self.reshape(other.shape)

    view_as = reshape_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        if not self.ndim:
            return self.reshape(1)
        start, stop = self._axis(start_dim), self._axis(end_dim) + 1
        if start >= stop:
            raise ShapeError(f"flatten cannot start at dim {start_dim} of {self!r} and end at {end_dim}.")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        axis = self._axis(dim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def squeeze(self, dim: Dims = None) -> Tensor:
        return wrap(self.value.squeeze(*(axis for axis in self._axes(dim) if self.shape[axis] == 1)))

    def unsqueeze(self, dim: int) -> Tensor:
        return wrap(self.value.unsqueeze(self._axis(dim, added=1)))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        order = integers(dims)
        if len(order) != self.ndim:
            raise ShapeError(f"{list(order)} is not an order of all the axes of {self!r}.")
        return wrap(self.value.transpose(self._axes(order)))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        swapped = {self._axis(dim0): dim1, self._axis(dim1): dim0}
        return self.permute([swapped.get(axis, axis) for axis in range(self.ndim)])

    def movedim(self, source: int, destination: int) -> Tensor:
        return wrap(self.value.moveaxis(self._axis(source), self._axis(destination)))

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ShapeError(f"{self!r} is not a matrix. Use `.mT`, `transpose` or `permute`.")
        return self.T

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self, *sizes: int | Sequence[int]) -> Tensor:
        wanted = integers(sizes)
        added = len(wanted) - self.ndim
        pairs = list(zip(self.shape, wanted[max(added, 0) :], strict=False))
        shape = (*wanted[:added], *(old if new == -1 else new for old, new in pairs))
        if (
            added < 0
            or min(shape, default=0) < 0
            or any(old != 1 and new not in (old, -1) for old, new in pairs)
        ):
            raise ShapeError(f"{self!r} cannot be expanded to {list(wanted)}.")
        return wrap(self.value.expand(shape))

    def expand_as(self, other: TensorBase) -> Tensor:
        return self.expand(other.shape)

    def repeat(self, *repeats: int | Sequence[int]) -> Tensor:
        counts = integers(repeats)
        if len(counts) < self.ndim or min(counts, default=0) < 0:
            raise ShapeError(f"{list(counts)} is not a count of repeats for each axis of {self!r}.")
        return wrap(op.Tile(self.value.unsqueeze(*range(len(counts) - self.ndim)), counts))

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Tensor:
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        axis = self._axis(dim) + 1
        return (
            self.unsqueeze(axis)
            .expand(*self.shape[:axis], repeats, *self.shape[axis:])
            .flatten(axis - 1, axis)
        )

    def flip(self, *dims: int | Sequence[int]) -> Tensor:
        x = self.value
        for dim in integers(dims):
            x = flipped(x, self._axis(dim))
        return wrap(x)

    def roll(self, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        x, distances, axes = self.value, integers([shifts]), self._axes(dims)
        if len(distances) != len(axes):
            raise ShapeError(f"roll takes one shift for each dim, not {shifts} for {dims}.")
        for shift, axis in zip(distances, axes, strict=True):
            cut = -shift % max(x.shape[axis], 1)
            x = op.Concat(x.slice(axis, cut, x.shape[axis]), x.slice(axis, 0, cut), axis=axis) if cut else x
        return wrap(x)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        length, sizes = self.size(dim), integers([split_size])
        if not isinstance(split_size, Sequence) and sizes[0] > 0:
            sizes = tuple(min(sizes[0], length - start) for start in range(0, max(length, 1), sizes[0]))
        if sum(sizes) != length or min(sizes, default=-1) < 0:
            raise ShapeError(f"Dim {dim} of {self!r} cannot be split into parts of {split_size}.")
        parts = emit("Split", [self.value, sizes], {"axis": self._axis(dim)}, outputs=len(sizes))
        return tuple(map(wrap, parts))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if chunks < 1:
            raise ShapeError(f"{self!r} cannot be cut into {chunks} chunks.")
        return self.split(-(-self.size(dim) // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return tuple(part.squeeze(dim) for part in self.split(1, dim)) if self.size(dim) else ()

    def tril(self, diagonal: int = 0) -> Tensor:
        return wrap(op.Trilu(self.value, diagonal, upper=False))

    def triu(self, diagonal: int = 0) -> Tensor:
        return wrap(op.Trilu(self.value, diagonal, upper=True))
