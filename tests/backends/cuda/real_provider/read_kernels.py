"""Run as a module, this rewrites kernels.txt from the installed onnxruntime-gpu.

ORT generates its docs/OperatorKernels.md from the same registry. Reading it loads the GPU providers, so this
builds hollow libraries for them to link against, which takes Linux, binutils and gcc, but no GPU.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from onward.backends.cuda.launcher.library import SOURCES
from onward.ir.ort import onnxruntime
from onward.ir.schema import OPSET

TABLE = Path(__file__).with_name("kernels.txt")
DTYPES = {"bool": "bool", "uint8": "uint8", "int32": "int32", "int64": "int64", "bfloat16": "bfloat16"}
DTYPES |= {"float16": "float16", "float": "float32", "double": "float64"}


def build_hollow_libraries(folder, *sources):
    """Each function does nothing and succeeds, unless `sources`, which are arguments of gcc, define it."""
    providers = sorted(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime_providers_[ct]*.so"))
    listing = "".join(_output("readelf", "-W", "--dynamic", "--dyn-syms", path) for path in providers)
    symbols = set(re.findall(r" UND (_*cu\w+|(?:create|get)(?:Infer|Nv|Plugin)\w+)", listing))
    # cuDNN is looked up at run time.
    symbols.update(
        _output("grep", "-aoE", r"\bcudnn[A-Z]\w+", providers[0], env=os.environ | {"LC_ALL": "C"}).split()
    )
    symbols.update(re.findall(r"\bcu(?:dnn)?[A-Z]\w+(?=,)", (SOURCES / "nvidia.h").read_text()))
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) long {n}() {{ return 0; }}\n" for n in symbols)
    )
    _output("gcc", "-w", "-r", "-fPIC", *sources, folder / "rest.c", "-o", folder / "all.o")
    aliases = {"libcuda.so.1", "libcudnn.so.9"}  # so that they know when the runtime is capturing
    for name in aliases:
        (folder / name).symlink_to("libcudart.so.13")
    for name in set(re.findall(r"\[(lib(?:cu|nv)[^]]+)\]", listing)) - aliases:
        (folder / "versions").write_text(f"{name} {{ global: *; }};")
        options = "-shared", f"-Wl,-soname,{name},--version-script={folder / 'versions'}"
        _output("gcc", *options, folder / "all.o", "-o", folder / name)


def table_lines():
    """One line for each op and group of kernels, with the dtypes of each type variable."""
    firsts = defaultdict(set)
    for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        low, high = kernel.version_range
        standard = not kernel.domain and low <= OPSET <= high
        if kernel.provider == "CUDAExecutionProvider" and (standard or kernel.op_name == "FusedMatMul"):
            constraints = sorted((v, _known(t)) for v, t in kernel.type_constraints.items())
            (variable, dtypes), *rest = constraints or [("T", DTYPES.values())]
            name = f"{kernel.domain}.{kernel.op_name}".lstrip(".")
            firsts[name, variable, " ".join(f"{v}={','.join(t)}" for v, t in rest)].update(dtypes)
    return [
        f"{op} {v}={','.join(sorted(t))} {rest}".strip() for (op, v, rest), t in sorted(firsts.items()) if t
    ]


def _known(types):
    return sorted(DTYPES[name] for name in DTYPES if f"tensor({name})" in types)


def _output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


if __name__ == "__main__" and sys.argv[1:] == ["print"]:
    print(f"# The CUDA kernels of onnxruntime-gpu {onnxruntime.__version__} at opset {OPSET}.")
    print(*table_lines(), sep="\n")
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build_hollow_libraries(Path(folder))
        environment = os.environ | {"LD_LIBRARY_PATH": folder}
        TABLE.write_text(_output(sys.executable, "-m", __spec__.name, "print", env=environment))
