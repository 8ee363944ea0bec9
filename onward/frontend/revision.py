"""Clocks that tell a cache of compiled programs when it must look at its model again."""

import itertools

# Advances with every change, also one to state, such as freezing.
now = 0
# Advances with the changes that may alter what Python code traces, such as setting a module's attribute.
code = 0
_ticks = itertools.count(1)


def tick() -> int:
    global now
    now = mine = next(_ticks)  # no two threads get the same
    return mine


def tick_code() -> int:
    global code
    code = mine = next(_ticks)
    tick()
    return mine
