"""What the custom-op libraries declare for themselves is what the real headers declare."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from onward.backends.compiling.c_compiler import SHARED_HEADERS
from onward.backends.cuda.launcher.library import SOURCES
from tests.backends.cuda.real_provider.headers import include_flags

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
REAL = ("cuda.h", "cudnn.h", "onnxruntime_c_api.h")
NVIDIA, ORT = (SOURCES / "nvidia.h").read_text(), (SHARED_HEADERS / "ort.h").read_text()
ORT_CONSTANTS = {
    "INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    "ANY_ELEMENT_TYPE": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED",
    "VARIADIC": "INPUT_OUTPUT_VARIADIC",
    "DEFAULT_MEMORY": "OrtMemTypeDefault",
}


def claims(nvidia, ort):
    """For each constant, function and member, its name and what must hold."""
    for name in re.findall(r"(\w+) = \d+", nvidia + ort):
        if name == "API_VERSION":
            yield name, "ours::API_VERSION <= ORT_API_VERSION"
        else:
            yield name, f"int(ours::{name}) == int(::{ORT_CONSTANTS.get(name, name)})"
    for name in re.findall(r"^ +F\([^,]+, (\w+),", nvidia, re.MULTILINE):
        # A macro would mean that the current function is exported under another name.
        yield (
            name,
            f'same<decltype(ours::{name}), decltype(::{name})> && sizeof SPELT({name}) == sizeof "{name}"',
        )
    for members, struct in re.findall(r"typedef struct \{(.*?)\} (\w+);", ort, re.DOTALL):
        functions = re.findall(r"\(\*(\w+)\)", members)
        for name in functions + re.findall(r"(\w+);", members):
            yield name, f"offsetof(ours::{struct}, {name}) == offsetof(Ort{struct}, {name})"
        for name in functions:
            yield name, f"same<decltype(ours::{struct}::{name}), decltype(Ort{struct}::{name})>"


def false_claims(nvidia, ort):
    lines = [f"#include <{name}>" for name in (*REAL, "cstddef", Path(__file__).with_name("same_abi.h"))]
    lines += ["#define TEXT(x) #x", "#define SPELT(x) TEXT(x)", "namespace ours {", nvidia, ort]
    lines += ["#define DECLARE(result, name, ...) result name(__VA_ARGS__);", "NVIDIA_FUNCTIONS(DECLARE) }"]
    lines += ["template <> struct Same<ours::Api, OrtApi> : std::true_type {};"]
    lines += [f'static_assert({claim}, "{name}");' for name, claim in claims(nvidia, ort)]
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", *include_flags(*REAL), "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    failed = re.findall(r"error: static assertion failed: (\w+)", done.stderr)
    assert done.stderr.count("error:") == len(failed) and bool(done.returncode) == bool(failed), done.stderr
    return set(failed)


def test_every_constant_signature_and_offset_is_the_real_one():
    assert false_claims(NVIDIA, ORT) == set()
    called = set(
        re.findall(r"\b(cu(?:dnn)?[A-Z]\w+)[(,]|api->(\w+)", "".join(map(Path.read_text, c_files())))
    )
    assert {"".join(names) for names in called} <= dict(claims(NVIDIA, ORT)).keys()


def c_files():
    return [*SOURCES.iterdir(), *SHARED_HEADERS.iterdir()]


def test_a_wrong_declaration_is_found():
    nvidia = NVIDIA.replace("DATA_HALF = 2", "DATA_HALF = 1").replace("int64_t room", "int room")
    nvidia = nvidia.replace("CUevent event, CUstream stream", "CUstream stream, CUevent event")
    ort = ORT.replace("unused7[", "unused7[1 + ").replace("void **data", "void *data")
    assert false_claims(nvidia, ort) == {
        *("CUDNN_DATA_HALF", "cudnnBackendGetAttribute", "cuEventRecord"),
        *("KernelContext_GetGPUComputeStream", "GetTensorMutableData"),
    }
