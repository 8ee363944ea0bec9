"""The real CUDA provider places, checks and captures each step, on libraries that compute nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onward.backends.cuda import probe
from onward.ir.ort import onnxruntime
from tests.backends.cuda.real_provider.headers import include_flags
from tests.backends.cuda.real_provider.read_kernels import build_hollow_libraries

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("cases", "marks"),
    [
        ("kernels_on_hollow_cuda.py", "not long"),
        pytest.param("kernels_on_hollow_cuda.py", "long", marks=pytest.mark.long),
        pytest.param("on_hollow_cuda.py", "", marks=pytest.mark.long),
    ],
)
def test_the_real_provider_on_hollow_libraries(tmp_path, cases, marks):
    if probe.PROVIDER not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    build_hollow_libraries(tmp_path, *include_flags("cuda_runtime_api.h"), HERE / "hollow.c")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, HERE / cases],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
