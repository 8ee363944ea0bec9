"""One time step of each recurrent cell, forward and backward.

A forward step takes the input's share of the gates. It gives the next states and the values that it saves:
the hidden state that it started from, and the factors by which the backward step scales its cotangents.
A backward step gives the cotangents of the earlier states, and those of the gates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onward.ir import Value, emit, op
from onward.ir.control import Values
from onward.ir.ops.recurrent import Activation, Cell

# name -> (the function of x, its slope from x and y), each also of the activation's alpha and beta
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], Callable[..., Value | float]]] = {
    "Affine": (lambda x, a, b: x * a + b, lambda x, y, a, b: a),
    "Elu": (lambda x, a: op.Elu(x, alpha=a), lambda x, y, a: 1 + (y + (a - 1)).masked(x <= 0)),
    "HardSigmoid": (
        lambda x, a, b: op.HardSigmoid(x, alpha=a, beta=b),
        lambda x, y, a, b: ((y > 0) & (y < 1)).astype(y.dtype) * a,
    ),
    "LeakyRelu": (
        lambda x, a: op.LeakyRelu(x, alpha=a),
        lambda x, y, a: (x > 0).astype(y.dtype) * (1 - a) + a,
    ),
    "Relu": (op.Relu, lambda x, y: (y > 0).astype(y.dtype)),
    "ScaledTanh": (
        lambda x, a, b: op.Tanh(x * b) * a,
        lambda x, y, a, b: (1 - op.Tanh(x * b) ** 2) * (a * b),
    ),
    "Softplus": (op.Softplus, lambda x, y: op.Sigmoid(x)),
    "Softsign": (op.Softsign, lambda x, y: (1 - abs(y)) ** 2),
    "ThresholdedRelu": (lambda x, a: op.ThresholdedRelu(x, alpha=a), lambda x, y, a: (x > a).astype(y.dtype)),
}


class _Gate:
    """An activation, applied to a clipped value."""

    def __init__(self, activation: Activation, x: Value, clip: float | None) -> None:
        self._activation = activation
        self._inside = None if clip is None else abs(x) <= clip
        self._x = x if clip is None else op.Clip(x, -clip, clip)
        function = (
            _ACTIVATIONS[activation.name][0] if activation.name in _ACTIVATIONS else op[activation.name]
        )
        self.y = function(self._x, *activation.parameters)

    def slope_times(self, factor: Value | None) -> Value:
        """`factor` times the derivative, written so that `simplify` merges its parts with the cell's own."""
        name, y = self._activation.name, self.y
        if name == "Sigmoid":
            product = y if factor is None else factor * y
            scaled = product - product * y
        elif name == "Tanh":
            scaled = 1 - y * y if factor is None else factor - y * factor * y
        else:
            slope = _ACTIVATIONS[name][1](self._x, y, *self._activation.parameters)
            scaled = (op.Add(y * 0, 1) if factor is None else factor) * slope
        return scaled if self._inside is None else scaled.masked(self._inside)


@dataclass(frozen=True)
class Recurrence:
    """What a time step reads beside its own slices. `r` is [gates * width, width], after `Cell.factor`."""

    cell: Cell
    r: Value
    bias: Value | None = None  # the part of the bias that cannot be added to the input's matmul
    peepholes: Value | None = None

    def gate(self, position: int, x: Value) -> _Gate:
        return _Gate(self.cell.activations[position], x, self.cell.clip)

    def times(self, x: Value, weights: Value, addend: Value | None = None) -> Value:
        x = self.cell.factor(x)
        return x @ weights if addend is None else op.Gemm(x, weights, addend)


def split(x: Value, parts: int, axis: int = -1) -> Sequence[Value]:
    return emit("Split", [x], {"axis": axis, "num_outputs": parts}, outputs=parts)


def _rnn(layer: Recurrence, xw: Value, h: Value) -> tuple[Values, Values]:
    gate = layer.gate(0, layer.times(h, layer.r.mT, xw))
    return [gate.y], [h, gate.slope_times(None)]


def _rnn_back(layer: Recurrence, factors: Values, dh: Value) -> tuple[Values, Values]:
    gates = dh * factors[0]
    return [layer.times(gates, layer.r)], [gates]


def _gru(layer: Recurrence, xw: Value, h: Value) -> tuple[Values, Values]:
    xz, xr, xn = split(xw, 3)
    if layer.cell.linear_before_reset:
        hz, hr, gated = split(layer.times(h, layer.r.mT, layer.bias), 3)
        update, reset = layer.gate(0, xz + hz), layer.gate(0, xr + hr)
        new = layer.gate(1, xn + gated * reset.y)
    else:
        rz, rr, rn = split(layer.r.mT, 3)
        update, reset, gated = layer.gate(0, layer.times(h, rz, xz)), layer.gate(0, layer.times(h, rr, xr)), h
        new = layer.gate(1, layer.times(gated * reset.y, rn, xn))
    gap = h - new.y
    slopes = update.slope_times(gap), reset.slope_times(gated), new.slope_times(1 - update.y)
    return [new.y + gap * update.y], [h, *slopes, update.y, reset.y]


def _gru_back(layer: Recurrence, factors: Values, dh: Value) -> tuple[Values, Values]:
    """With `linear_before_reset`, the gates' cotangent differs between the input's and the state's side."""
    to_update, to_reset, to_new, update, reset = factors
    dz, dn = dh * to_update, dh * to_new
    if layer.cell.linear_before_reset:
        dr = dn * to_reset
        state_side = op.Concat(dz, dr, dn * reset, axis=-1)
        return [layer.times(state_side, layer.r, dh * update)], [op.Concat(dz, dr, dn, axis=-1), state_side]
    rz, rr, rn = split(layer.r, 3, axis=0)
    through_reset = layer.times(dn, rn)
    dr = through_reset * to_reset
    earlier = layer.times(dz, rz, layer.times(dr, rr, dh * update + through_reset * reset))
    return [earlier], [op.Concat(dz, dr, dn, axis=-1)]


def _lstm(layer: Recurrence, xw: Value, h: Value, c: Value) -> tuple[Values, Values]:
    zi, zo, zf, zg = split(layer.times(h, layer.r.mT, xw), 4)
    pi, po, pf = (None, None, None) if layer.peepholes is None else split(layer.peepholes, 3)
    i, f, g = layer.gate(0, _plus(zi, c, pi)), layer.gate(0, _plus(zf, c, pf)), layer.gate(1, zg)
    if layer.cell.input_forget:
        keep, to_i, to_f = 1 - i.y, i.slope_times(g.y - c), c * 0
    else:
        keep, to_i, to_f = f.y, i.slope_times(g.y), f.slope_times(c)
    next_c = c * keep + g.y * i.y
    # As in ONNX Runtime, the cell state is not clipped.
    o, squashed = layer.gate(0, _plus(zo, next_c, po)), _Gate(layer.cell.activations[2], next_c, None)
    to_o = o.slope_times(squashed.y)
    to_cell = _plus(squashed.slope_times(o.y), to_o, po)
    to_earlier_cell = _plus(_plus(keep, to_i, pi), to_f, pf)
    saved = [h, to_i, to_o, to_f, g.slope_times(i.y), to_cell, to_earlier_cell]
    return [squashed.y * o.y, next_c], saved if layer.peepholes is None else [*saved, c, next_c]


def _lstm_back(layer: Recurrence, factors: Values, dh: Value, dc: Value) -> tuple[Values, Values]:
    to_i, to_o, to_f, to_g, to_cell, to_earlier_cell = factors[:6]
    dc = dc + dh * to_cell
    gates = op.Concat(dc * to_i, dh * to_o, dc * to_f, dc * to_g, axis=-1)
    return [layer.times(gates, layer.r), dc * to_earlier_cell], [gates]


def _plus(x: Value, factor: Value, peephole: Value | None) -> Value:
    return x if peephole is None else x + factor * peephole


FORWARD_STEPS: dict[str, Callable[..., tuple[Values, Values]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
BACKWARD_STEPS: dict[str, Callable[..., tuple[Values, Values]]] = {
    "RNN": _rnn_back,
    "GRU": _gru_back,
    "LSTM": _lstm_back,
}
