"""Recurrent layers. They hold their weights as PyTorch does, and run as ONNX's RNN, GRU and LSTM."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from onward.errors import DataError, OnwardError, ShapeError, UnsupportedError
from onward.frontend.nn import init
from onward.frontend.nn.arguments import whole
from onward.frontend.nn.layers.dropout import dropout
from onward.frontend.nn.module import Module
from onward.frontend.tensor import Tensor, as_value
from onward.frontend.trace import current_trace
from onward.ir import Array, Value, array_of, emit, op
from onward.ir.types import INT32

_DIRECTIONS = ("", "_reverse")


class _Recurrent(Module):
    _op: ClassVar[str]
    _gate_order: ClassVar[tuple[int, ...]]  # where PyTorch keeps each of ONNX's gates

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if not 0 <= dropout <= 1:
            raise OnwardError(f"dropout must be between 0 and 1, not {dropout}.")
        self.input_size, self.hidden_size = whole("input_size", input_size), whole("hidden_size", hidden_size)
        self.num_layers = whole("num_layers", num_layers)
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional = bidirectional
        rows = len(self._gate_order) * hidden_size
        for layer in range(num_layers):
            features = len(self._directions) * hidden_size if layer else input_size
            shapes = {"weight_ih": (rows, features), "weight_hh": (rows, hidden_size)}
            biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for direction in self._directions:
                for name, shape in {**shapes, **biases}.items():
                    setattr(self, f"{name}_l{layer}{direction}", init.uniform(shape, hidden_size))

    def forward(self, input: Tensor, hx: Any = None, lengths: Any = None) -> tuple[Tensor, Any]:
        """The last layer's output at each time step, and the last state of each layer and direction.

        `lengths` gives the real time steps of each row. Beyond them the output is zero, the state stands
        still and the input has no effect, as with a packed sequence in PyTorch.
        """
        if input.ndim not in (2, 3) or input.shape[-1] != self.input_size or not input.value.is_float:
            raise ShapeError(
                f"The input is {input.value.type}, but must be floats with two or three axes, the last of "
                f"{self.input_size}."
            )
        batched = input.ndim == 3
        x = input.value.moveaxis(int(self.batch_first), 0) if batched else input.value.unsqueeze(1)
        if not x.shape[0]:
            raise ShapeError(f"The input is {input.value.type}, which has no time steps.")
        y, last = self._layers(x, self._initial_states(hx, x, batched), _checked_lengths(lengths, x))
        states = tuple(Tensor(state if batched else state.squeeze(1)) for state in last)
        output = Tensor(y.moveaxis(0, int(self.batch_first)) if batched else y.squeeze(1))
        return output, states if self._op == "LSTM" else states[0]

    @property
    def _directions(self) -> Sequence[str]:
        return _DIRECTIONS[: 1 + bool(self.bidirectional)]

    def _attributes(self) -> Mapping[str, Any]:
        return {}

    def _layers(self, x: Value, initial: Sequence[Value], lengths: Value | None) -> tuple[Value, list[Value]]:
        count, last = len(self._directions), []
        direction = "bidirectional" if self.bidirectional else "forward"
        attrs = {"hidden_size": self.hidden_size, "direction": direction, **self._attributes()}
        for layer in range(self.num_layers):
            if layer:
                x = dropout(Tensor(x), self.dropout, self.training, batch_axis=1).value
            own = [state.slice(0, layer * count, (layer + 1) * count) for state in initial]
            operands = [x, *self._weights(layer), lengths, *own]
            y, *states = emit(self._op, operands, attrs, outputs=2 + (self._op == "LSTM"))
            x = y.moveaxis(1, 2).reshape((*x.shape[:2], -1)) if self.bidirectional else y.squeeze(1)
            last.append(states)
        return x, [_joined(states) for states in zip(*last, strict=True)]

    def _weights(self, layer: int) -> tuple[Value, Value, Value | None]:
        """W, R and B, as ONNX wants them."""

        def reordered(name: str) -> Value:
            weight = _joined(
                [getattr(self, f"{name}_l{layer}{d}").value.unsqueeze(0) for d in self._directions]
            )
            by_gate = weight.reshape((weight.shape[0], len(self._gate_order), -1))
            return by_gate.take(self._gate_order, axis=1).reshape(weight.shape)

        biases = op.Concat(reordered("bias_ih"), reordered("bias_hh"), axis=1) if self.bias else None
        return reordered("weight_ih"), reordered("weight_hh"), biases

    def _initial_states(self, hx: Any, x: Value, batched: bool) -> list[Value]:
        if hx is None:
            return []
        is_pair = isinstance(hx, tuple | list) and len(hx) == 2
        if is_pair != (self._op == "LSTM"):
            raise ShapeError(
                "An LSTM takes its initial state as a pair (h, c); an RNN or a GRU takes h alone."
            )
        states = [as_value(state) for state in (hx if is_pair else [hx])]
        shape = (self.num_layers * len(self._directions), *x.shape[1 : 1 + batched], self.hidden_size)
        for state in states:
            if state.shape != shape:
                raise ShapeError(f"The initial state is {state.type}, but must have the shape {list(shape)}.")
        return [(state if batched else state.unsqueeze(1)).astype(x.dtype) for state in states]


class RNN(_Recurrent):
    _op, _gate_order = "RNN", (0,)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise OnwardError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = nonlinearity

    def _attributes(self) -> Mapping[str, Any]:
        return {"activations": [self.nonlinearity.capitalize()] * len(self._directions)}


class GRU(_Recurrent):
    _op, _gate_order = "GRU", (1, 0, 2)

    def _attributes(self) -> Mapping[str, Any]:
        return {"linear_before_reset": 1}


class LSTM(_Recurrent):
    _op, _gate_order = "LSTM", (0, 3, 1, 2)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        if proj_size:
            raise UnsupportedError(
                "ONNX's LSTM has no projection. Leave proj_size at 0 and add an nn.Linear."
            )
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)


def _joined(parts: Sequence[Value]) -> Value:
    return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def _checked_lengths(given: Any, x: Value) -> Value | None:
    if given is None:
        return None
    lengths, (steps, batch, _) = as_value(given), x.shape
    if lengths.size != batch or lengths.dtype.kind not in "iu":
        raise ShapeError(f"lengths is {lengths.type}, but must hold one integer for each of {batch} rows.")

    def check(array: Array) -> None:
        if (wrong := array[(array < 0) | (array > steps)]).size:
            raise DataError(
                f"lengths holds {wrong[0]}, but each must be between 0 and the {steps} time steps."
            )

    if lengths.static:
        check(array_of(lengths))
    current_trace().check(lengths, check)
    return lengths.reshape((batch,)).astype(INT32)
