"""A clock that ticks whenever something changes that a compiled program may have baked in."""

import itertools

now = 0
_ticks = itertools.count(1)


def tick() -> int:
    global now
    now = mine = next(_ticks)  # no two threads get the same
    return mine
