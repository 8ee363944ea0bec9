"""A small pattern matcher for the expression that computes a value.

    SCALED = Op("Mul", "x", Scalar("factor"))
    if found := SCALED.match(y):
        x, factor = found["x"], found.scalar("factor")

A string in place of an operand matches any value and captures it. A name that is used twice must be the same
value both times, except for "_". Build a pattern once, at module level.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from onward.ir import Graph, Node, Value, scalar_of

# With two operands, these ops are also tried with the operands swapped.
_COMMUTATIVE = frozenset({"Add", "Mul", "Max", "Min", "And", "Or", "Xor", "Equal"})


class Match(dict[str, Value]):
    """The captured values by name. It is true even if nothing was captured."""

    def __bool__(self) -> bool:
        return True

    def node(self, name: str) -> Node:
        """The node that computes a value that an `Op` captured."""
        node = self[name].node
        assert node is not None
        return node

    def scalar(self, name: str) -> float:
        """The number in a value that a `Scalar` captured."""
        number = scalar_of(self[name])
        assert number is not None
        return number


class Capture:
    """Any value for which `where` holds. It is also the base class of the other patterns."""

    def __init__(self, name: str = "_", where: Callable[[Value], object] | None = None) -> None:
        self._name, self._where = name, where

    def match(self, value: Value, graph: Graph | None = None) -> Match | None:
        """The first match, if there is one. `graph` is needed only for `single_use`."""
        return next(self.matches(value, graph), None)

    def matches(self, value: Value, graph: Graph | None = None) -> Iterator[Match]:
        """Every match, for a caller that has further conditions to check."""
        return self.extend(Match(), value, graph)

    def extend(self, found: Match, value: Value, graph: Graph | None) -> Iterator[Match]:
        """Every way to match `value` that agrees with what has been captured so far."""
        if found.get(self._name, value) is value and (self._where is None or self._where(value)):
            yield found if self._name == "_" else Match({**found, self._name: value})


class Scalar(Capture):
    """A constant of one element, whose number passes `where`."""

    def __init__(self, name: str = "_", where: Callable[[float], object] = lambda _: True) -> None:
        super().__init__(name, lambda x: (number := scalar_of(x)) is not None and where(number))


class Op(Capture):
    """An output of one of `ops`. If `operands` are given, the node must have exactly those.

    With `single_use`, the value must be read only once in the graph, where being an output counts as a read.
    """

    def __init__(
        self,
        ops: str | Collection[str],
        *operands: Capture | str,
        name: str = "_",
        where: Callable[[Value], object] | None = None,
        single_use: bool = False,
    ) -> None:
        super().__init__(name, where)
        self._ops = frozenset([ops] if isinstance(ops, str) else ops)
        self._operands = [Capture(each) if isinstance(each, str) else each for each in operands]
        self._single_use = single_use

    def extend(self, found: Match, value: Value, graph: Graph | None) -> Iterator[Match]:
        node = value.node
        if node is None or node.op not in self._ops or len(self._operands) not in (0, len(node.operands)):
            return
        if self._single_use:
            assert graph is not None, "a pattern with single_use needs the graph"
            if graph.uses(value) != 1:
                return
        for captured in super().extend(found, value, graph):
            yield from _extend_all(self._operands, captured, node.operands, graph)
            if len(self._operands) == 2 and node.op in _COMMUTATIVE:
                yield from _extend_all(self._operands, captured, node.operands[::-1], graph)


class AnyOf(Capture):
    """The matches of each of `options`, in order."""

    def __init__(self, *options: Capture) -> None:
        self._options = options

    def extend(self, found: Match, value: Value, graph: Graph | None) -> Iterator[Match]:
        for option in self._options:
            yield from option.extend(found, value, graph)


def _extend_all(
    patterns: Sequence[Capture], found: Match, values: Sequence[Value], graph: Graph | None
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for extended in patterns[0].extend(found, values[0], graph):
        yield from _extend_all(patterns[1:], extended, values[1:], graph)
