"""The real headers of CUDA, cuDNN and ONNX Runtime, which `make headers` fetches."""

import os
from pathlib import Path

import pytest

from tests.launching import ROOT


def include_flags(*names):
    """For gcc. Skips the test if a header is absent."""
    fetched = Path(os.environ.get("ONWARD_TEST_HEADERS", ROOT / "build/headers"))
    folders = [
        fetched / "include",
        fetched / "include/onnxruntime/core/session",
        *fetched.glob("targets/*/include"),
    ]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    for name in names:
        if not any((folder / name).exists() for folder in folders):
            pytest.skip(f"needs {name}; `make headers` fetches it")
    return [f"-I{folder}" for folder in folders]
