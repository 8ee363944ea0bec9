"""The tests of the kernels once more, in processes that compile them in other ways."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.backends.cpu.harness import ALONE, needs_native
from tests.launching import launch

pytestmark = [needs_native, pytest.mark.long]
TESTS = [Path(__file__).with_name(name) for name in ("test_loops.py", "lowerings")]


def rerun(*arguments, **environment):
    code, output = launch(
        None, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS, *arguments, **environment
    )
    assert code == 0, output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_for_a_processor_without_avx():
    rerun(ONWARD_CFLAGS="-march=x86-64")


def test_under_address_sanitizer():
    names = ("libasan.so", "libstdc++.so")  # the sanitizer must find C++ exceptions when it starts
    libraries = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip() for name in names
    ]
    if not all(Path(library).is_absolute() for library in libraries):
        pytest.skip("needs libasan")
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", ALONE: "1"}
    rerun("-s", "-k", "not is_an_error", ONWARD_CFLAGS="-fsanitize=address -O1", **environment)
