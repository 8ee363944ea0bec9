"""Onward's two recurrent ops, and the description of a cell that both carry.

Both run one direction of an RNN, a GRU or an LSTM from the first time step on, with ONNX's gate order.

`RecurrentForward(x, w, r, b, lengths, peepholes, *initial)` gives the hidden state of each time step, the
last states, and then, unless lowering dropped them, the *saved* values. These are the factors of the
recurrence's derivative at each time step, so that the backward op is linear and needs no activations.

`RecurrentBackward(x, w, r, lengths, gy, *g_last, *saved)` gives the gradients of the forward op's operands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.errors import ModelError, UnsupportedError
from onward.ir.builder import emit
from onward.ir.types import BFLOAT16, TensorType
from onward.ir.value import Value

FORWARD = "onward.RecurrentForward"
BACKWARD = "onward.RecurrentBackward"
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}

# The default alpha and beta of each activation, as far as it takes them.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.0, 1.0),
    "ThresholdedRelu": (1.0,),
}


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: tuple[float, ...] = ()  # alpha and beta, as far as it takes them


@dataclass(frozen=True)
class Cell:
    op: str
    activations: tuple[Activation, ...]
    clip: float | None = None
    input_forget: bool = False
    linear_before_reset: bool = False
    rounds: bool = False  # whether the operands of its matmuls are rounded to bfloat16

    def factor(self, x: Value) -> Value:
        """`x` as an operand of a matmul."""
        return x.astype(BFLOAT16).astype(x.dtype) if self.rounds else x

    @property
    def states(self) -> int:
        return 2 if self.op == "LSTM" else 1

    def attributes(self) -> dict[str, Any]:
        """The attributes that give this cell to the standard op."""
        alphas, betas = ([p for a in self.activations for p in a.parameters[i : i + 1]] for i in (0, 1))
        return {
            "activations": [activation.name for activation in self.activations],
            "activation_alpha": alphas or None,
            "activation_beta": betas or None,
            "clip": self.clip,
            "input_forget": self.input_forget or None,
            "linear_before_reset": self.linear_before_reset or None,
        }


def cells_of(op: str, attrs: Mapping[str, Any]) -> list[Cell]:
    """The cell of each direction of a standard op."""
    if attrs["direction"] not in ("forward", "reverse", "bidirectional"):
        raise ModelError(f"{op} has no direction {attrs['direction']!r}")
    directions, each = 1 + (attrs["direction"] == "bidirectional"), len(DEFAULT_ACTIVATIONS[op])
    activations = _activations(op, attrs.get("activations", DEFAULT_ACTIVATIONS[op] * directions), attrs)
    if len(activations) < directions * each:
        raise ModelError(f"this {op} needs {directions * each} activations and names {len(activations)}")
    options = attrs.get("clip"), bool(attrs.get("input_forget")), bool(attrs.get("linear_before_reset"))
    return [Cell(op, tuple(activations[i * each : (i + 1) * each]), *options) for i in range(directions)]


def recurrent_forward(
    cell: Cell,
    x: Value,
    weights: Sequence[Value],
    lengths: Value | None,
    peepholes: Value | None,
    initial: Sequence[Value],
) -> Sequence[Value]:
    """The hidden state of each time step, and then the last states."""
    every_step = TensorType(x.dtype, (x.shape[0], *initial[0].shape))
    # The lowering of each cell lists what it saves.
    saved = {"RNN": 2, "GRU": 6, "LSTM": 7 if peepholes is None else 9}[cell.op]
    types = [every_step, *(state.type for state in initial), *[every_step] * saved]
    outputs = emit(FORWARD, [x, *weights, lengths, peepholes, *initial], {"cell": cell}, types=types)
    return outputs[: 1 + cell.states]


def _activations(op: str, names: Sequence[str], attrs: Mapping[str, Any]) -> list[Activation]:
    """Each activation takes the next alpha and the next beta, if it has a use for them."""
    known = {name.lower(): name for name in _PARAMETERS}
    lists = [list(attrs.get(key, ())) for key in ("activation_alpha", "activation_beta")]
    # ONNX Runtime gives an RNN's activations their parameters by position.
    by_position = [op == "RNN" and len(given) == len(names) for given in lists]
    activations = []
    for position, name in enumerate(names):
        if (found := known.get(name.lower())) is None:
            raise UnsupportedError(
                f"{op} has no activation {name!r}; ONNX has {', '.join(sorted(_PARAMETERS))}"
            )
        parameters = [
            given[position] if positional else given.pop(0) if given else default
            for default, given, positional in zip(_PARAMETERS[found], lists, by_position, strict=False)
        ]
        activations.append(Activation(found, tuple(parameters)))
    return activations
