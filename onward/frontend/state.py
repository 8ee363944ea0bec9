"""Tensors that outlive a step: parameters, which are trained, and buffers, which are not."""

from numpy.typing import ArrayLike

from onward.errors import OnwardError, ShapeError
from onward.frontend import revision
from onward.frontend.tensor import Tensor, as_array
from onward.frontend.trace import active_trace, current_trace
from onward.ir import Array, DType, Shape, Value
from onward.ir.types import FLOATS
from onward.runtime import Variable, exclusive


class State(Tensor):
    def __init__(self, array: ArrayLike) -> None:
        self.variable = Variable.holding(as_array(array))
        self.revision = revision.tick()
        self._frozen = False

    @property
    def value(self) -> Value:
        return current_trace().read(self)

    @property
    def shape(self) -> Shape:
        return self.variable.type.shape

    @property
    def dtype(self) -> DType:
        return self.variable.type.dtype

    @property
    def frozen(self) -> bool:
        """Frozen state does not change in a step, and is compiled into it as a constant."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen, self.revision = frozen, revision.tick()

    def numpy(self) -> Array:
        """A copy of the current elements."""
        with exclusive():
            return self.variable.read()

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
            self.variable.write(array)
            if self.frozen:
                self.revision = revision.tick()


class Parameter(State):
    """A weight that training changes."""

    def __init__(self, array: ArrayLike) -> None:
        super().__init__(array)
        if self.dtype not in FLOATS:
            raise OnwardError(f"A Parameter holds floats, not {self.dtype}. Use a Buffer for other values.")


class Buffer(State):
    """State that gets no gradient, such as running statistics."""
