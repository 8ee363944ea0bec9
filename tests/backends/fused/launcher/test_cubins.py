"""Triton functions become cubins without a GPU. NVIDIA's own tools read them back."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onward.backends.backend import BackendUnavailable
from onward.backends.cuda.launcher import cubins
from onward.backends.cuda.launcher.cubins import compile_functions, functions_in
from onward.ir import Graph, TensorType, placeholder
from onward.ir.types import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.fused.launcher.kernels import PRODUCT, kernel_node
from tests.launching import finish, start

triton = pytest.importorskip("triton")
COPY = "i = tl.arange(0, 1024)\ntl.store(y + i, tl.load(x + i))"
MULTIPLY_ADD = "v = tl.load(x)\ntl.store(y, v * v + v)"


def function(body, dtype=FLOAT32, **options):
    x = placeholder(TensorType(np.dtype(dtype), (1024,)))
    (found,) = functions_in(Graph({"x": x}, {"y": kernel_node(body, x, **options)}))
    return found


def dump(cubin, flag, tmp_path):
    (tmp_path / "cubin").write_bytes(cubin.image)
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", flag, tmp_path / "cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": tools}).stdout


def test_a_cubin_is_what_its_launch_expects(tmp_path):
    copies = [function(COPY, dtype, warps=2) for dtype in (FLOAT32, BFLOAT16, bool, np.uint8, np.int64)]
    loose = copies[0]._replace(aligned=False)
    fused, exact = function(MULTIPLY_ADD), function(MULTIPLY_ADD, exact=True)
    found = compile_functions([*copies, loose, fused, exact], 80)
    for cubin in map(found.get, copies):
        elf = dump(cubin, "-elf", tmp_path)
        listed = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: (\w+)\s+Size\s*: (\w+)", elf)
        assert sorted(listed) == [(hex(i), hex(8 * i), "0x8") for i in range(cubin.parameters)]
        assert (cubin.parameters, cubin.threads) == (4, 64) and f".text.{cubin.entry}" in elf
        assert re.search(r"EIATTR_REQNTID\s+Format:\s+\w+\s+Value:\s+0x40 0x1 0x1", elf)
    code = {each: dump(found[each], "-sass", tmp_path) for each in (copies[0], loose, fused, exact)}
    assert "sm_80" in code[loose] and "LDG.E.128" in code[copies[0]] and "LDG.E.128" not in code[loose]
    assert "FFMA" in code[fused] and "FFMA" not in code[exact]


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])
def test_a_large_tile_reports_its_shared_memory(capability):
    (cubin,) = compile_functions([function(PRODUCT, FLOAT16)], capability).values()
    assert cubin.shared_bytes > 48 << 10


def test_ranks_that_start_together_fill_one_cache_and_import_neither_triton_nor_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_KERNEL_CACHE", str(cache := tmp_path / "cache"))
    (tmp_path / "torch.py").write_text("import os; os._exit(7)")
    wanted = function(COPY)
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from numpy import dtype
from onward.backends.cuda.launcher.cubins import *
compile_functions([{wanted._replace(types=())!r}._replace(types=(TensorType(dtype('f4'), ()),) * 2)], 90)
assert 'triton' not in sys.modules"""
    assert [finish(process) for process in [start(None, "-c", script) for _ in range(2)]] == [(0, "")] * 2
    assert sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock") == [".cubin", ".py"]
    monkeypatch.setattr(sys, "executable", "false")
    assert compile_functions([wanted], 90)[wanted].image.startswith(b"\x7fELF")
    with pytest.raises(BackendUnavailable, match="its process ended with code 1"):
        compile_functions([wanted], 120)


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        ("tl.store(y + tl.arange(0, 3), 0)", {}, "power of 2"),
        (COPY, {"buffers": (0, 1, 1)}, "has 2 parameters, but gets 3 buffers"),
        pytest.param(
            "d = tl.make_tensor_descriptor(y, [8, 8], [8, 1], [8, 8])\nd.store([0, 0], d.load([0, 0]) + 1)",
            {},
            "needs scratch memory",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_function_that_cannot_be_launched_is_refused_in_one_line(body, options, reason):
    with pytest.raises(BackendUnavailable, match=rf"\ATriton cannot compile run in .*{reason}.*\Z"):
        compile_functions([function(body, **options)], 90)


def test_a_grid_beyond_cudas_limits_is_refused():
    with pytest.raises(BackendUnavailable, match=r"grid of \(1, 65536\)"):
        function(COPY, grid=(1, 65536))


@pytest.mark.parametrize(("text", "reason"), [("__version__ = '3.5.1'", "3.5.1 is too old"), ("", "missing")])
def test_a_triton_that_will_not_do_is_named(tmp_path, monkeypatch, text, reason):
    (tmp_path / "triton.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton")
    with pytest.raises(BackendUnavailable, match=reason):
        cubins.find_triton.__wrapped__()
