"""Hosts that the wheel cannot serve, and what the extra `cuda` installs."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.requirements import Requirement

import onward
from onward.backends import find_device
from onward.backends.cuda import probe
from onward.runtime import Device
from tests.backends.cuda.stand_in import stand_in_gpu
from tests.backends.cuda.test_program import X, Y, make

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
WITH_CUDA = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["cuda"]]
UNSERVED = [
    ({"capability": (7, 0)}, r"compute capability 7\.0: no kernel image"),
    ({"capability": (10, 0)}, r"compute capability 10\.0: no kernel image"),
    ({"driver_version": 12080}, r"supports CUDA 12\.8, .* Update the driver to 580"),
]


@pytest.mark.parametrize(("host", "reason"), UNSERVED)
def test_auto_trains_on_the_cpu_with_one_warning_and_cuda_is_an_error(host, reason):
    with stand_in_gpu(**host) as gpu:
        with pytest.warns(onward.OnwardWarning, match=f"Training on the CPU.*{reason}") as warned:
            losses = [make("auto").step(X, Y)]
        with pytest.raises(onward.OnwardError, match=f"CUDA cannot be used.*{reason}.*--device cpu"):
            make("cuda")
    assert len(warned) == 1 and not gpu.sessions
    np.testing.assert_array_equal(losses, make("cpu").step(X, Y))


@pytest.mark.parametrize("host", [host for host, _ in UNSERVED])
@pytest.mark.filterwarnings("error::onward.OnwardWarning")
def test_without_the_probe_the_step_fails_there(host, monkeypatch):
    monkeypatch.setattr(probe, "what_is_missing", list)
    monkeypatch.setattr(probe, "why_kernels_fail", lambda index: [])
    with (
        stand_in_gpu(**host),
        pytest.raises(onward.OnwardError, match="step failed"),
    ):
        make("auto").step(X, Y)


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)])
def test_auto_takes_a_gpu_that_the_wheel_has_code_for(capability):
    with stand_in_gpu(capability=capability):
        assert find_device("auto") == Device("cuda", 0)


@pytest.mark.parametrize(("version", "obstacles"), [("1.6.1", 1), ("1.7.0", 0), ("1.10.2", 0)])
def test_an_old_pathfinder_is_neither_installed_nor_used(monkeypatch, version, obstacles):
    pathfinder = SimpleNamespace(__version__=version, load_nvidia_dynamic_lib=lambda name: None)
    monkeypatch.setitem(sys.modules, "cuda", SimpleNamespace(pathfinder=pathfinder))
    assert ["cuda-pathfinder>=1.7" in line for line in probe._missing_libraries()] == [True] * obstacles
    (required,) = (each for each in WITH_CUDA if each.name == "cuda-pathfinder")
    assert (version in required.specifier) == (not obstacles)


@pytest.mark.parametrize(
    ("system", "machine", "wheel"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "ppc64le", "onnxruntime"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_each_platform_gets_one_onnxruntime(system, machine, wheel):
    platform = {"sys_platform": system, "platform_machine": machine}
    names = {each.name for each in WITH_CUDA if not each.marker or each.marker.evaluate(platform)}
    assert {name for name in names if name.startswith("onnxruntime")} == {wheel}
