"""Splits a matmul into tasks and cache blocks. The plan depends on shapes alone, so it is deterministic."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import product

from onward.backends.cpu.lowerings.calls import round_up
from onward.backends.cpu.machine import Machine

BLOCK_HEIGHT = 48  # as in matmul.h
# A packed block of the right operand fills half of a small second-level cache.
_BLOCK_FLOATS = 1 << 16
# With few rows, a block is soon used up. It is then half as large, so that the next can be prefetched.
_FEW_ROWS = 256
_WIDEST_BLOCK = 256
_DEEPEST_BLOCK = 512
# Costs are in processor cycles.
_WAKING_THREADS = 4000
_STARTING_A_TILE = 30


class Order(Enum):
    """Which elements of a matrix are contiguous in memory. The value is the cost of packing a vector."""

    BY_ROWS = 2
    BY_COLUMNS = 4
    SCATTERED = 16


@dataclass(frozen=True)
class Problem:
    batches: int
    height: int
    width: int
    depth: int
    a: Order | None  # None if it is not packed
    b: Order
    c: Order


@dataclass(frozen=True)
class Plan:
    cost: float
    threads: int
    parts: tuple[int, int, int]  # of the rows, the columns and the sums
    block_width: int
    block_depth: int
    packed_row: int  # the row stride of the packed left operand; an odd number of cache lines
    staged: bool  # whether the sums go to scratch memory first

    def sharing(self, problem: Problem, machine: Machine) -> tuple[int, int, bool, int]:
        """The fields `row_parts`, `depth_parts`, `cuts_columns` and `cut_unit` of matmul.h.

        Threads split the work by their measured speed, which does not change any bit of the result.
        """
        rows, columns, sums = self.parts
        if columns > 1 or (rows == 1 and 2 * problem.width >= problem.height):
            panel = machine.panel_width
            return rows, sums, True, panel if problem.width >= 8 * panel * columns else machine.lanes
        return 1, sums, False, 6 if problem.height >= BLOCK_HEIGHT * rows else 2

    def scratch(self, problem: Problem, machine: Machine) -> int:
        packed_a = BLOCK_HEIGHT * self.packed_row
        packed_b = round_up(self.block_width * self.block_depth, 16)
        stage = problem.batches * self.parts[2] * problem.height * round_up(problem.width, machine.lanes)
        return 4 * (self.threads * (packed_a + packed_b) + self.staged * stage)


@lru_cache(4096)
def best_plan(problem: Problem, machine: Machine) -> Plan:
    counts = [count for count in range(1, machine.threads + 1) if machine.threads % count == 0]
    most = [
        math.ceil(problem.height / 2),
        *(size // machine.lanes for size in (problem.width, problem.depth)),
    ]
    plans = [_plan(problem, machine, 1, (1, 1, 1))]
    for rows, columns, sums in product(*([n for n in counts if n <= max(limit, 1)] for limit in most)):
        if rows * columns * sums <= machine.threads:
            plans.append(_plan(problem, machine, machine.threads, (rows, columns, sums)))
    return min(plans, key=lambda plan: plan.cost)


def _plan(problem: Problem, machine: Machine, threads: int, parts: tuple[int, int, int]) -> Plan:
    lanes, panel = machine.lanes, machine.panel_width
    height = round_up(math.ceil(problem.height / parts[0]), 2)
    width = round_up(math.ceil(problem.width / parts[1]), lanes)
    depth = math.ceil(problem.depth / parts[2])
    block_width = _even_blocks(width, _WIDEST_BLOCK, panel)
    floats = _BLOCK_FLOATS // 2 if height <= _FEW_ROWS else _BLOCK_FLOATS
    block_depth = _even_blocks(depth, min(floats // block_width, _DEEPEST_BLOCK), lanes)
    # A tile with few sums waits for the latency of each multiplication.
    tiles = [(height // 6, 6), (height % 6 > 0, height % 6)], [(width // panel, panel), (1, width % panel)]
    task = sum(
        down * across * (depth * max(rows * columns / lanes / 2, 4) + _STARTING_A_TILE)
        for (down, rows), (across, columns) in product(*tiles)
        if columns
    )
    task += depth * width / lanes * problem.b.value
    task += height * depth / lanes * math.ceil(width / block_width) * (problem.a.value if problem.a else 1)
    tasks = problem.batches * math.prod(parts)
    cost = task * math.ceil(tasks / threads) + (threads > 1) * _WAKING_THREADS
    staged = parts[2] > 1 or problem.c != Order.BY_ROWS
    if staged:
        delivery = (Order.BY_COLUMNS if problem.c == Order.BY_COLUMNS else Order.SCATTERED).value
        vectors = problem.batches * problem.height * problem.width / lanes
        cost += vectors * (delivery + 4 * parts[2]) / threads + (threads > 1) * _WAKING_THREADS / 2
    packed_row = round_up(block_depth, 16) | 16
    return Plan(cost, min(threads, tasks), parts, block_width, block_depth, packed_row, staged)


def _even_blocks(size: int, most: int, unit: int) -> int:
    return round_up(math.ceil(size / math.ceil(size / most)), unit)
