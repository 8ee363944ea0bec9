"""What this host must have to run kernels, and what their results depend on."""

from collections.abc import Sequence
from pathlib import Path

from onward.backends.backend import BackendUnavailable
from onward.backends.compiling.cache import receipt_for
from onward.backends.cuda import probe
from onward.backends.cuda.calls import GpuKernel
from onward.backends.cuda.launcher.convolutions import allows_tf32
from onward.backends.cuda.launcher.cubins import find_triton
from onward.backends.cuda.launcher.library import load_library
from onward.ir.bodies import nested_nodes
from onward.ir.ops.kernel import kernel_of
from onward.ir.ort import onnxruntime
from onward.runtime import Device, Segment, Stage

_FIRST_CAPABILITY = 80  # for Triton, and for bfloat16


def require_tools(device: Device) -> None:
    """Raises BackendUnavailable on an old GPU, and without Triton, a C compiler or cuDNN."""
    if (capability := probe.kind_of(device.index).capability) < _FIRST_CAPABILITY:
        raise BackendUnavailable(
            f"it needs compute capability {_FIRST_CAPABILITY / 10}, but {device} has {capability / 10}"
        )
    load_library()
    find_triton()


def receipt_of(stages: Sequence[Stage], device: Device) -> Path | None:
    """None if `stages` have no kernels."""
    nodes = (node for stage in stages if isinstance(stage, Segment) for node in nested_nodes(stage.graph))
    kernels = [
        repr((kernel.source, kernel.calls, kernel.exact, [x.type for x in (*node.operands, *node.outputs)]))
        for node in nodes
        if isinstance(kernel := kernel_of(node), GpuKernel)
    ]
    if not kernels:
        return None
    library = load_library()
    versions = find_triton(), library.path.name, library.cudnn_version, onnxruntime.__version__
    return receipt_for([repr((probe.kind_of(device.index), versions, allows_tf32())), *kernels])
