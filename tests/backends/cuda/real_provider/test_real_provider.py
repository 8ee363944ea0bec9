"""The real CUDA provider places, checks and captures each step, on libraries that compute nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onward.backends.cuda import probe
from onward.ir.ort import onnxruntime
from tests.backends.cuda.real_provider.read_kernels import build_hollow_libraries

HERE = Path(__file__).parent


@pytest.mark.long
def test_the_real_provider_on_hollow_libraries(tmp_path):
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if (
        not (headers / "cuda_runtime_api.h").exists()
        or probe.PROVIDER not in onnxruntime.get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu and the headers of CUDA 13 under CUDA_HOME")
    build_hollow_libraries(tmp_path, f"-I{headers}", HERE / "hollow.c")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "on_hollow_cuda.py"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
