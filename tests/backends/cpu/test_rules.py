"""The samples of the gradient rules, on the native target."""

import zlib

import pytest

from tests.backends.cpu.harness import MACHINES, finished, needs_native, run
from tests.passes.autodiff.test_rules import SAMPLES, assert_as_expected, differentiated

pytestmark = needs_native
QUICK_ONE_IN = 21


def case(family, sample):
    """By name, so that a new sample changes nothing for the others."""
    name = f"{family}:{sample}"
    number = zlib.crc32(name.encode())
    marks = [pytest.mark.long] if number % QUICK_ONE_IN else []
    return pytest.param(sample, MACHINES[number % len(MACHINES)], id=name, marks=marks)


@pytest.mark.parametrize(("sample", "machine"), [case(*row) for row in SAMPLES])
def test_rule_agrees_with_pytorch(sample, machine):
    graph, feeds, expected = differentiated(sample)
    assert_as_expected(run(finished(graph, machine), feeds, machine.threads), expected)
