"""Tensors that outlive a step: parameters, which are trained, and buffers, which are not."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from onward.errors import OnwardError, ShapeError
from onward.frontend import revision
from onward.frontend.tensor import Tensor, as_array
from onward.frontend.trace import active_trace, current_trace
from onward.ir import Array, DType, Shape, TensorType, Value
from onward.ir.types import FLOATS
from onward.runtime import Variable, exclusive


class State(Tensor):
    """An imported one is a read-only view of its file's tensor, until something has to write to it."""

    # Whether the tensor that it views is in the user's own file, and can be read from there again.
    _has_source = False
    # Whether its elements may decide shapes, as those of a file's constants do. If small, it is compiled in.
    is_constant = False
    # Whether Python has looked at its elements during a trace, so that a program may hold a copy.
    _was_seen = False

    def __init__(self, array: ArrayLike) -> None:
        self._hold(Variable.holding(as_array(array)))

    @classmethod
    def viewing(cls, stored: Array, dtype: DType) -> Self:
        """State of `dtype` that shares the memory of `stored`, whose own dtype may be narrower."""
        state = cls.__new__(cls)
        state._hold(Variable.viewing(stored), dtype)  # noqa: SLF001
        return state

    def _hold(self, variable: Variable, dtype: DType | None = None) -> None:
        self.variable, self._dtype = variable, variable.type.dtype if dtype is None else dtype
        self._frozen = False
        # Changes when a program that has baked in the elements, or is bound to the view, goes out of date.
        self.revision = revision.tick()

    @property
    def value(self) -> Value:
        return current_trace().read(self)

    @property
    def shape(self) -> Shape:
        return self.variable.type.shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def frozen(self) -> bool:
        """A step reads frozen state, and never changes it."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen, now = frozen, revision.tick()
            if not self.is_view:  # steps may change it from here on
                self.revision = now

    @property
    def is_view(self) -> bool:
        return self.variable.is_view

    @property
    def from_source(self) -> bool:
        """Whether it still holds what the user's model file does."""
        return self._has_source and self.is_view

    def mark_source(self) -> None:
        self._has_source = True

    def make_writable(self) -> None:
        """Replaces a view by a copy."""
        if self.is_view:
            stored, self.variable = self.variable.host, Variable(TensorType(self.dtype, self.shape))
            self.variable.write(stored)
            self.revision = revision.tick()

    def elements(self) -> Array:
        """The current elements, read-only and without a copy. Those of a view have their stored dtype."""
        with exclusive():
            elements = self.variable.pull().view()
        elements.flags.writeable = False
        return elements

    def numpy(self) -> Array:
        """A copy of the current elements."""
        if (trace := active_trace()) and not trace.eager:
            trace.depend_on(self)
            self._was_seen = True
        with exclusive():
            return self.elements().astype(self.dtype)

    def identity(self) -> Array:
        """Numbers that tell these elements from any others."""
        return self.elements()

    def assign(self, new: Tensor | ArrayLike) -> None:
        """Takes an array at once, and a tensor, inside a `forward`, with every training step."""
        if isinstance(new, Tensor) and (trace := active_trace()):
            if trace.training:
                trace.write(self, new.value)
            return
        array = new.numpy() if isinstance(new, Tensor) else as_array(new)
        if array.shape != self.shape:
            raise ShapeError(f"An array of shape {list(array.shape)} does not fit {self!r}.")
        with exclusive():
            if (self.frozen or self.is_view) and np.array_equal(self.elements(), array):
                return
            self.make_writable()
            self.variable.write(array)
            if self.frozen or self._was_seen:
                self.revision = revision.tick()


class Parameter(State):
    """A weight that training changes."""

    def __init__(self, array: ArrayLike) -> None:
        super().__init__(array)
        if self.dtype not in FLOATS:
            raise OnwardError(f"A Parameter holds floats, not {self.dtype}. Use a Buffer for other values.")


class Buffer(State):
    """State that gets no gradient, such as running statistics."""
