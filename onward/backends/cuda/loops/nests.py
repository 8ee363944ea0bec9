"""Writes one nest of the loop IR as the body of a Triton function.

The body finds its work from `program`, and its buffers in `p0`, `p1` and so on. Its indices are the scalar
`o`, the column vector `r` and the row vector `c`, so an operand that is broadcast keeps a small shape.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from onward.backends.cuda.loops.formulas import formula, literal
from onward.backends.cuda.loops.tiling import Index, tile
from onward.ir import Value
from onward.ir.types import BOOL, FLOAT32
from onward.passes.fusion.loops.access import Access, Run
from onward.passes.fusion.loops.expressions import Apply, Constant, Expression, Load, Step
from onward.passes.fusion.loops.kernels import Nest

_NEUTRAL = {"Add": 0.0, "Max": -math.inf, "Min": math.inf}
_SUM = "tl.sum({0}, {1}, keep_dims=True)"
# `tl.max` and `tl.min` skip NaN, which a sum brings back.
_WITH_NAN = "({0}, {1}, keep_dims=True) + tl.sum(tl.where({0} != {0}, {0}, 0), {1}, keep_dims=True)"
_REDUCE = {"Add": _SUM, "Max": f"tl.max{_WITH_NAN}", "Min": f"tl.min{_WITH_NAN}"}
# Leaves room for the indices that a mask switches off.
_MAX_INT32_ELEMENTS = 1 << 30


class NestWriter:
    """Writes the results in `stored`. Those in `overwriting` may share their memory with an operand.

    A row that fits one tile stays in registers. A longer one is read again in each phase, which recomputes
    the element-wise steps that it needs. So nothing is stored before the last pass over the row.
    """

    def __init__(self, nest: Nest, stored: Container[Value], overwriting: Container[Value]) -> None:
        self.tiling = tile(nest)
        self.buffers: list[Value] = []
        self.lines: list[str] = []
        self._nest, self._stored, self._overwriting = nest, stored, overwriting
        self._steps = list(nest.steps.values())
        self._indices = dict(zip("orc", self.tiling, strict=True))
        self._variables: dict[str | Expression, str] = {}  # those in scope, by their code or expression
        self._row_totals: dict[Value, str] = {}
        self._indent = ""
        largest = max(nest.size, *(buffer.size for buffer in (*nest.reads, *nest.steps)))
        self._widen = ".to(tl.int64)" if largest > _MAX_INT32_ELEMENTS else ""
        self._write()

    def _write(self) -> None:
        for name, index in self._indices.items():
            if index.trips == 1 and (index.axes or name != "o"):
                self._define_index(name)
        across = self._start_totals([step for step in self._steps if step.across_rows])
        with self._loop("r"):
            self._write_rows(across)
        for step, total in across.items():
            part = f" + {self._program('r')} * {step.access.footprint}" if step.parts > 1 else ""
            self._store(step, _REDUCE[step.reduction or ""].format(total, 0), part)

    def _write_rows(self, across: dict[Step, str]) -> None:
        phases = self._nest.phases
        plain = [step for step in self._steps if not step.reduction and step.result in self._stored]
        last = max(phases[step] for step in self._steps if step.reduction or not step.per_row)
        for phase in range(last + 1):
            along = [step for step in self._steps if step.reduction and step.per_row]
            totals = self._start_totals([step for step in along if phases[step] == phase])
            with self._loop("c"):
                self._evaluate(step for step in self._steps if phases[step] <= phase)
                for step, total in (totals | across if phase == last else totals).items():
                    self._accumulate(step, total)
                if phase == last:
                    self._store_all([step for step in plain if not step.per_row])
            for step, total in totals.items():
                self._row_totals[step.result] = self._variable(_REDUCE[step.reduction or ""].format(total, 1))
        self._evaluate(step for step in self._steps if step.per_row)
        self._store_all([step for step in self._steps if step.per_row and step.result in self._stored])

    def _evaluate(self, steps: Iterable[Step]) -> None:
        """Taking the steps in order keeps the recursion shallow. The compiler drops what nothing reads."""
        for step in steps:
            if not step.reduction:
                self._value(step.expression)

    @contextmanager
    def _loop(self, name: str) -> Iterator[None]:
        """Repeats what is written inside for each block of an index that falls to this program."""
        if (trips := self._indices[name].trips) == 1:
            yield
            return
        self._add(f"for {name}_trip in range({trips}):")
        outside = self._indent, dict(self._variables)
        self._indent += "    "
        self._define_index(name)
        yield
        self._indent, self._variables = outside

    def _program(self, name: str) -> str:
        """The program's position along an index."""
        own, *inner = list(self._indices.values())["orc".index(name) :]
        below = math.prod(index.programs for index in inner)
        return _digit(f"program{self._widen}", below, own.programs, self.tiling.programs)

    def _define_index(self, name: str) -> None:
        index = self._indices[name]
        if name == "o":
            self._add(f"o = {self._program(name)}")
            return
        terms = [f"tl.arange(0, {index.block}){self._widen}[{':, None' if name == 'r' else 'None, :'}]"]
        if index.programs > 1:
            terms.append(f"{self._program(name)} * {index.block}")
        if index.trips > 1:
            trip = f"tl.cast({name}_trip, tl.int64)" if self._widen else f"{name}_trip"
            terms.append(f"{trip} * {index.block * index.programs}")
        self._add(f"{name} = {' + '.join(terms)}")

    def _start_totals(self, steps: Sequence[Step]) -> dict[Step, str]:
        """Each element of the tile has a total of its own. They are combined once, at the end."""
        totals = {step: f"t{self._steps.index(step)}" for step in steps}
        shape = self.tiling.rows.block, self.tiling.columns.block
        for step, total in totals.items():
            self._add(f"{total} = tl.broadcast_to({self._neutral(step)}, {shape})")
        return totals

    def _neutral(self, step: Step) -> str:
        return self._variable(literal(np.float32(_NEUTRAL[step.reduction or ""])))

    def _accumulate(self, step: Step, total: str) -> None:
        term = self._value(step.expression)
        if mask := self._mask("c" if step.per_row else "r"):
            term = self._variable(f"tl.where({mask}, {term}, {self._neutral(step)})")
        combine = formula(step.reduction or "", FLOAT32, FLOAT32, {})
        assert combine is not None
        self._add(f"{total} = {combine.format(total, term)}")

    def _store_all(self, steps: Sequence[Step]) -> None:
        values = [self._value(Load(step.result, step.access)) for step in steps]
        if any(step.result in self._overwriting for step in steps):
            # Several threads may load one element, and all must have it before one of them overwrites it.
            self._add("tl.debug_barrier()")
        for step, value in zip(steps, values, strict=True):
            self._store(step, value)

    def _store(self, step: Step, value: str, more: str = "") -> None:
        offsets = self._offsets(step.access) or {"r": "r"}  # a tile needs a tile of pointers, even of one
        self._add(f"tl.store({self._address(step.result, offsets)}{more}, {value}{self._masked(offsets)})")

    def _value(self, expression: Expression) -> str:
        if isinstance(expression, Load) and (producer := self._nest.steps.get(expression.buffer)):
            return self._row_totals.get(producer.result) or self._value(producer.expression)
        if expression not in self._variables:
            self._variables[expression] = self._variable(self._code(expression))
        return self._variables[expression]

    def _code(self, expression: Expression) -> str:
        if isinstance(expression, Constant):
            return literal(expression.number)
        if isinstance(expression, Apply):
            operands = expression.operands
            template = formula(expression.op, operands[-1].dtype, expression.dtype, expression.attrs)
            assert template is not None
            return template.format(*map(self._value, operands))
        offsets = self._offsets(expression.access)
        start = f" + {expression.access.offset}" if expression.access.offset else ""
        code = f"tl.load({self._address(expression.buffer, offsets)}{start}{self._masked(offsets)})"
        return f"{code} != 0" if expression.dtype == BOOL else code

    def _offsets(self, access: Access) -> dict[str, str]:
        """What each index adds to the address, if anything."""
        shape, strides = self._nest.shape, access.strides(self._nest.shape)
        offsets = {
            name: _offset(name, index, Access.of(Run(shape[axis], strides[axis]) for axis in index.axes))
            for name, index in self._indices.items()
        }
        return {name: offset for name, offset in offsets.items() if offset}

    def _address(self, buffer: Value, offsets: dict[str, str]) -> str:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        pointer = f"p{self.buffers.index(buffer)}"
        return f"{pointer} + {self._variable(' + '.join(offsets.values()))}" if offsets else pointer

    def _mask(self, names: Container[str]) -> str:
        indices = {name: index for name, index in self._indices.items() if name in names}
        tests = [f"({name} < {index.size})" for name, index in indices.items() if index.overshoots]
        return self._variable(" & ".join(tests)) if tests else ""

    def _masked(self, names: Container[str]) -> str:
        return f", {mask}" if (mask := self._mask(names)) else ""

    def _variable(self, code: str) -> str:
        if code not in self._variables:
            self._variables[code] = f"v{len(self.lines)}"
            self._add(f"{self._variables[code]} = {code}")
        return self._variables[code]

    def _add(self, line: str) -> None:
        self.lines.append(self._indent + line)


def _offset(name: str, index: Index, access: Access) -> str:
    terms, below = [], index.size
    for size, stride in access.runs:
        below //= size
        if stride:
            terms.append(_digit(name, below, size, index.size) + (f" * {stride}" if stride != 1 else ""))
    return " + ".join(terms)


def _digit(number: str, below: int, size: int, limit: int) -> str:
    """`number // below % size`, for a number under `limit`."""
    return number + (f" // {below}" if below > 1 else "") + (f" % {size}" if below * size < limit else "")
