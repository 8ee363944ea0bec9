"""Seeded random graphs of the ops that loops fuse."""

import math

import numpy as np

from onward import ir
from onward.ir import op
from onward.ir.types import BFLOAT16, FLOAT32, INT32, INT64

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 20, 33, 40, 64, 100]
LONG_SIZES = [1031, 2048, 2500, 4100, 9000]
MOST_ELEMENTS = 200_000


class RandomGraph:
    """Branches are taken only on `exact` values, which both targets compute to the same bits."""

    def __init__(self, seed, length=14):
        self.rng = np.random.default_rng(seed)
        self.arrays, self.inputs, self.exact = {}, {}, set()
        self.values = [self.fresh(self.shape())]
        moves = [self.reshape, self.transpose, self.slice, self.split, self.expand]
        maths = [self.binary, self.binary, self.binary, self.unary, self.branch, self.rounded]
        sums = [self.reduce, self.reduce, self.softmax, self.centered, self.labelled]
        for _ in range(length):
            x = self.values[-1] if self.rng.random() < 0.6 else self.pick(self.values)
            y, exact = self.pick(self.pick([moves, maths, maths, sums]))(x)
            self.values.append(y)
            if exact and x in self.exact:
                self.exact.add(y)
        self.graph = ir.Graph(self.inputs, self.outputs())

    def outputs(self):
        read = {x for node in ir.ancestors(self.values) for x in node.operands}
        chosen = [y for y in self.values[1:] if y not in read or self.rng.random() < 0.15]
        outputs = {f"y{i}": y for i, y in enumerate(chosen)}
        for name, old in self.inputs.items():
            fitting = [y for y in self.values if (y.size, y.dtype) == (old.size, old.dtype)]
            if fitting and self.rng.random() < 0.4:
                outputs[f"next.{name}"] = self.pick(fitting).reshape(old.shape)
        return outputs

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self):
        shape = [self.pick(SIZES) for _ in range(self.rng.integers(1, 5))]
        if self.rng.random() < 0.3:
            shape[self.rng.integers(len(shape))] = self.pick(LONG_SIZES)
        if self.rng.random() < 0.02:
            shape[0] = 0
        return tuple(shape) if math.prod(shape) <= MOST_ELEMENTS else self.shape()

    def fresh(self, shape, array=None):
        if array is None:  # eighths, so that there are ties
            array = np.asarray(np.round(self.rng.standard_normal(shape) * 8) / 8, np.float32)
        name = f"x{len(self.inputs)}"
        self.arrays[name], self.inputs[name] = array, ir.placeholder(ir.type_of(array))
        self.exact.add(self.inputs[name])
        return self.inputs[name]

    def partner(self, x):
        """Something that broadcasts against `x`."""
        same = [y for y in self.values if y.size == x.size and y is not x]
        if same and self.rng.random() < 0.5:
            return self.pick(same).reshape(x.shape)
        shape = [size if self.rng.random() < 0.6 else 1 for size in x.shape]
        return self.fresh(shape[self.rng.integers(x.ndim + 1) :] if self.rng.random() < 0.4 else shape)

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.rng.random() < 0.4] or [x.ndim - 1]

    def reshape(self, x):
        shape, left = [], x.size
        for _ in range(self.rng.integers(4)):
            shape.append(self.pick([n for n in range(1, 65) if left % n == 0]))
            left //= shape[-1]
        return x.reshape([*shape, left]), True

    def transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim).tolist()), True

    def slice(self, x):
        axis = int(self.rng.integers(x.ndim))
        start, step = int(self.rng.integers(x.shape[axis] // 2 + 1)), self.pick([1, 1, 2, -1, -3])
        return x.slice(axis - x.ndim, *((start, 10**9) if step > 0 else (-1 - start, -(10**9))), step), True

    def split(self, x):
        axis = int(np.argmax(x.shape))
        half = x.shape[axis] // 2
        if not half:
            return -x, True
        a, b, _ = ir.emit("Split", [x, [half, half, x.shape[axis] % 2]], {"axis": axis}, outputs=3)
        return a * b, True

    def expand(self, x):
        axis, times = int(self.rng.integers(x.ndim + 1)), self.pick([2, 3, 8]) if x.size < 20_000 else 1
        return x.unsqueeze(axis).expand((*x.shape[:axis], times, *x.shape[axis:])), True

    def binary(self, x):
        other = self.partner(x)
        name = self.pick(["Add", "Sub", "Mul", "Max", "Min", "Div"])
        y = x / (other * other + 1) if name == "Div" else op[name](*self.pick([(x, other), (other, x)]))
        return y, name != "Div" and other in self.exact

    def unary(self, x):
        exact = [op.Relu, op.Neg, op.Abs, lambda x: x * 0.5 + 1, lambda x: op.Clip(x, -1, 0.75), op.Cos]
        rounding = [op.Tanh, op.Sigmoid, op.Erf, op.Gelu, op.LeakyRelu, op.HardSwish, op.HardSigmoid]
        rounding += [lambda x: op.Exp(-x * x), lambda x: op.Log(x * x + 1), lambda x: op.Sqrt(x * x + 1)]
        function = self.pick(exact + rounding)
        return function(x), function in exact[:-1]

    def branch(self, x):
        other = self.partner(x)
        if not {x, other} <= self.exact:
            return op.Where(self.fresh(x.shape, np.asarray(self.rng.random(x.shape) < 0.5)), x, other), False
        keep = self.pick([lambda: x > other, lambda: x.equal(other) | (x <= 0), lambda: ~(x < 0.5)])()
        return self.pick([lambda: x.masked(keep), lambda: op.Where(keep, other, x)])(), True

    def rounded(self, x):
        if x not in self.exact:
            return op.Sum(x, self.partner(x), x), False
        if self.rng.random() < 0.5:
            return (x * 1.01).astype(BFLOAT16).astype(FLOAT32), True
        whole = (op.Clip(x, -9, 9) * 8).astype(self.pick([INT32, INT64]))
        return op.Max(op.Mod(whole * 3 + 1, 7), whole / 9).astype(FLOAT32), True

    def reduce(self, x):
        kind = self.pick(["Sum", "Mean", "Max", "Min", "SumSquare"]) if x.size else "Sum"
        axes = self.axes(x)
        y = x.reduce(kind, axes, keepdims=len(axes) == x.ndim or self.rng.random() < 0.5)
        if kind in ("Sum", "SumSquare"):
            return y * (y.size / max(x.size, 1)), False
        return y, kind != "Mean"

    def softmax(self, x):
        return self.pick([op.Softmax, op.LogSoftmax])(x, axis=self.axes(x)[-1]), False

    def centered(self, x):
        if not x.size:
            return -x, True
        centered = x - x.mean(axes := self.axes(x), keepdims=True)
        return centered / op.Sqrt((centered * centered).mean(axes, keepdims=True) + 1), False

    def labelled(self, x):
        if not x.size:
            return -x, True
        axis = self.axes(x)[-1]
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        labels = self.fresh(shape, self.rng.integers(-x.shape[axis], x.shape[axis], shape))
        if self.rng.random() < 0.5:
            return op.GatherElements(x, labels, axis=axis), True
        reduction = self.pick(["none", "add"])
        return op.ScatterElements(x, labels, self.fresh(shape), axis=axis, reduction=reduction), True
