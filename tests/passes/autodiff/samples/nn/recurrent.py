import numpy as np
import torch
import torch.nn.functional as F

from onward.ir import emit
from onward.ir.ops.recurrent import DEFAULT_ACTIVATIONS, FORWARD, GATES
from tests.passes.autodiff.sample import Sample, cross

STEPS, BATCH, FEATURES, WIDTH = 4, 3, 2, 5
ALPHA, BETA = 0.3, 0.6
FUNCTIONS = {
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
    "Affine": lambda x: ALPHA * x + BETA,
    "LeakyRelu": lambda x: F.leaky_relu(x, ALPHA),
    "ThresholdedRelu": lambda x: x * (x > ALPHA),
    "ScaledTanh": lambda x: ALPHA * torch.tanh(BETA * x),
    "HardSigmoid": lambda x: (ALPHA * x + BETA).clamp(0, 1),
    "Elu": lambda x: F.elu(x, ALPHA),
    "Softsign": F.softsign,
    "Softplus": F.softplus,
}


def time_step(op, attrs, functions, x, h, c, W, R, B, P):
    """The standard's equations, for one row."""
    limit = attrs.get("clip", np.inf)
    f, g, *_ = [lambda z, f=f: f(z.clamp(-limit, limit)) for f in functions * 2]
    xw, hr = (W @ x + B.chunk(2)[0]).split(WIDTH), (R @ h + B.chunk(2)[1]).split(WIDTH)
    if op == "RNN":
        return f(xw[0] + hr[0]), c
    if op == "GRU":
        z, r = f(xw[0] + hr[0]), f(xw[1] + hr[1])
        state = r * hr[2] if attrs.get("linear_before_reset") else R[-WIDTH:] @ (r * h) + B[-WIDTH:]
        return (1 - z) * g(xw[2] + state) + z * h, c
    pi, po, pf = P.split(WIDTH)
    i = f(xw[0] + hr[0] + pi * c)
    c = (1 - i if attrs.get("input_forget") else f(xw[2] + hr[2] + pf * c)) * c + i * g(xw[3] + hr[3])
    return f(xw[1] + hr[1] + po * c) * functions[2](c), c


def layer(op, *, given="", lengths=None, outputs=None, **attrs):
    """`given` names the optional operands: B, h, c and P."""
    directions, rows = 1 + (attrs.get("direction") == "bidirectional"), GATES[op] * WIDTH
    shapes = {"W": (rows, FEATURES), "R": (rows, WIDTH), "B": (2 * rows,), "h": (BATCH, WIDTH)}
    shapes |= {"c": (BATCH, WIDTH), "P": (3 * WIDTH,)}
    names = ["W", "R", *given]
    outputs = outputs or 2 + (op == "LSTM")
    activations = attrs.get("activations", DEFAULT_ACTIVATIONS[op] * directions)

    def one_row(x, row, direction, operands):
        W, R, B, h, c, P = (operands[name][direction] for name in shapes)
        each = len(activations) // directions
        functions = [FUNCTIONS[name] for name in activations[direction * each : (direction + 1) * each]]
        times = range(STEPS if lengths is None else lengths[row])
        ys, h, c = [torch.zeros(WIDTH)] * STEPS, h[row] * bool(times), c[row] * bool(times)
        for t in reversed(times) if direction or attrs.get("direction") == "reverse" else times:
            h, c = time_step(op, attrs, functions, x[t, row], h, c, W, R, B, P)
            ys[t] = h
        return torch.stack(ys), h, c

    def reference(x, *tensors):
        operands = {name: torch.zeros(directions, *shape, dtype=x.dtype) for name, shape in shapes.items()}
        operands |= dict(zip(names, tensors, strict=True))
        found = [one_row(x, row, d, operands) for d in range(directions) for row in range(BATCH)]
        y, h, c = (torch.stack(part).unflatten(0, (directions, BATCH)) for part in zip(*found, strict=True))
        return [y.permute(2, 0, 1, 3), h, c][:outputs]

    rng = np.random.default_rng(3)
    arrays = [
        rng.normal(0, 0.5, (directions, *s)).astype(np.float32) if n in names else None
        for n, s in shapes.items()
    ]
    inputs = [(STEPS, BATCH, FEATURES), *arrays[:3], lengths and np.array(lengths, np.int32), *arrays[3:]]
    return Sample(op, inputs, reference, {"hidden_size": WIDTH, **attrs}, outputs)


PARAMETERS = {"activation_alpha": [ALPHA] * 6, "activation_beta": [BETA] * 6}
EVERYTHING = {"RNN": "Bh", "GRU": "Bh", "LSTM": "BhcP"}
CASES = [
    {"direction": "forward"},
    {"direction": "reverse"},
    {"direction": "bidirectional", "lengths": [4, 1, 0]},
]
ORDINARY = layer("LSTM", given="Bhc", lengths=[2, 4, 3])
SAMPLES = [
    *(layer(op, given=given, **case) for op, given in EVERYTHING.items() for case in CASES),
    *(layer(op, outputs=1) for op in GATES),
    *(layer(op, given=given, clip=0.7) for op, given in EVERYTHING.items()),
    *(layer("GRU", given="Bh", linear_before_reset=1, **case) for case in CASES),
    *(layer("LSTM", input_forget=1, **case) for case in cross(given=["", "BhcP"])),
    *(
        layer("RNN", given="Bh", activations=[name], activation_alpha=[ALPHA], activation_beta=[BETA])
        for name in FUNCTIONS
    ),
    layer("GRU", given="B", activations=["HardSigmoid", "Softsign"], **PARAMETERS),
    layer(
        "LSTM",
        given="Bc",
        direction="bidirectional",
        activations=["HardSigmoid", "Elu", "ScaledTanh", "Softsign", "Sigmoid", "Affine"],
        **PARAMETERS,
    ),
    # One direction of a standard op is the own op and nothing else.
    Sample(
        FORWARD,
        ORDINARY.inputs,
        ORDINARY.reference,
        build=lambda *x: emit("LSTM", x, ORDINARY.attrs, outputs=3),
    ),
]
