"""One kernel for all products (contraction.h). Tables say where the elements of each matrix lie.

They express transposes, slices, broadcasts and the patches of a convolution alike, so none is copied first.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onward.backends.cpu.lowerings.arguments import arguments, round_up, source_of
from onward.backends.cpu.lowerings.matmul.planning import BLOCK_HEIGHT, Order, Plan, Problem, best_plan
from onward.backends.cpu.machine import Machine
from onward.ir import Array, Shape, TensorType, Value
from onward.ir.ops.kernel import Kernel, call_kernel
from onward.ir.types import FLOAT32

# Nested loops over memory, the outermost first: the length and the stride of each.
Loops = Iterable[tuple[int, int]]
# The terms of a few rows stay in the first-level cache if they lie within this many floats.
_NEAR = 1 << 13


def offsets(loops: Loops, start: int = 0) -> Array:
    found = np.array([start], np.int64)
    for length, stride in loops:
        found = np.add.outer(found, np.arange(length) * stride).ravel()
    return found


class Layout(NamedTuple):
    """Element [n, i, j] of a batch of matrices lies at `batch[n] + rows[i] + columns[j]`."""

    batch: Array
    rows: Array
    columns: Array

    @classmethod
    def of(cls, batch: Loops, rows: Loops, columns: Loops, start: int = 0) -> Layout:
        return cls(offsets(batch, start), offsets(rows), offsets(columns))

    @property
    def mT(self) -> Layout:
        return Layout(self.batch, self.columns, self.rows)


class Matrices(NamedTuple):
    data: Value
    layout: Layout

    @property
    def mT(self) -> Matrices:
        return Matrices(self.data, self.layout.mT)


@dataclass(frozen=True)
class _Product:
    a: Matrices
    b: Matrices
    c: Layout
    addend: Matrices | None

    @property
    def mT(self) -> _Product:
        return _Product(self.b.mT, self.a.mT, self.c.mT, self.addend.mT if self.addend else None)

    def problem(self, lanes: int) -> Problem:
        a, c = self.a.layout, self.c
        written = [c, self.addend.layout] if self.addend else [c]
        if all(np.array_equal(layout.columns, np.arange(len(c.columns))) for layout in written):
            result = Order.BY_ROWS
        else:
            result = Order.BY_COLUMNS if _has_runs(c.rows, lanes) and not self.addend else Order.SCATTERED
        packs = not _has_runs(a.columns, lanes) and np.ptp(a.columns[:128]) > _NEAR
        sizes = len(c.batch), len(c.rows), len(c.columns), len(a.columns)
        return Problem(*sizes, _order(a, lanes) if packs else None, _order(self.b.layout, lanes), result)


def contract(
    machine: Machine,
    a: Matrices,
    b: Matrices,
    c: Layout,
    shape: Shape,
    *,
    alpha: float = 1,
    addend: Matrices | None = None,
    beta: float = 1,
) -> Value:
    """A tensor of `shape` that holds `alpha * a @ b + beta * addend`, at the places that `c` names."""
    given = _Product(a, b, c, addend if beta else None)
    # Vectors run along the columns of the result, or else along its rows.
    problems = [(product, product.problem(machine.lanes)) for product in (given, given.mT)]
    product, problem = min(problems, key=lambda pair: best_plan(pair[1], machine).cost)
    plan = best_plan(problem, machine)
    scales = float(alpha), float(beta if product.addend else 0)
    operands = [matrices.data for matrices in (product.a, product.b, product.addend) if matrices]
    in_place = product.addend and all(map(np.array_equal, product.addend.layout, product.c))
    kernel = Kernel(
        "product",
        source_of("contraction.h", machine),
        in_place=frozenset({(3, 0)} if in_place else ()),
        scratch=plan.scratch(problem, machine),
    )
    inputs = [_arguments(product, problem, plan, machine, scales), *operands]
    return call_kernel(kernel, inputs, [TensorType(FLOAT32, shape)])[0]


def _arguments(
    product: _Product, problem: Problem, plan: Plan, machine: Machine, scales: tuple[float, float]
) -> Value:
    """A `Product` of contraction.h."""
    unread = Layout.of((), (), ())
    return arguments(
        *(problem.batches, problem.height, problem.width, problem.depth),
        *(plan.threads, *plan.sharing(problem, machine), plan.block_width, plan.block_depth),
        *(
            problem.a is not None,
            plan.packed_row,
            plan.staged,
            product.a.data.size,
            product.b.data.size,
            *scales,
        ),
        *(*product.a.layout, *product.b.layout, *product.c),
        *(product.addend.layout if product.addend else unread),
        np.arange(problem.height * plan.staged) * round_up(problem.width, machine.lanes),
        np.arange(BLOCK_HEIGHT if problem.a else 0) * plan.packed_row,
        np.arange(plan.block_depth if problem.a else 0),
    )


def _has_runs(table: Array, lanes: int) -> bool:
    """Whether most groups of `lanes` entries are neighbours in memory, judged by the first ones."""
    return _starts_with_runs(table[: 16 * lanes].astype(np.int64).tobytes(), lanes)


@lru_cache(1024)
def _starts_with_runs(table: bytes, lanes: int) -> bool:
    steps = np.append(np.diff(np.frombuffer(table, np.int64)), 1)
    breaks = np.flatnonzero(steps != 1)
    return bool(2 * len(set(breaks[breaks % lanes != lanes - 1] // lanes)) * lanes < len(steps))


def _order(layout: Layout, lanes: int) -> Order:
    if _has_runs(layout.columns, lanes):
        return Order.BY_ROWS
    return Order.BY_COLUMNS if _has_runs(layout.rows, lanes) else Order.SCATTERED
