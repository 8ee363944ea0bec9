"""Runs a graph of the fused CUDA backend on the CPU.

Triton's interpreter runs the kernels, PyTorch stands in for cuDNN, and the CPU provider runs the rest.
"""

import importlib.util
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch

from onward import ir, passes
from onward.backends.cuda.calls import Launch
from onward.backends.cuda.fused import FusedCuda
from onward.ir.graph import NEXT
from onward.ir.ops.kernel import kernel_of
from onward.ir.types import BFLOAT16, FLOAT16
from onward.passes.precision import widen
from onward.runtime import Program, Segment, Variable
from tests.backends.fused import corrections

_FOLDER = tempfile.TemporaryDirectory()


class Interpreted(FusedCuda):
    """For whole steps of a trainer on the CPU: `stepper_of(trainer).jit.choice.backend = Interpreted()`."""

    def program(self, stages, state, threads):
        return _InterpretedProgram(stages, state, threads)

    def receipt(self, program):
        return None


class _InterpretedProgram(Program):
    def _call(self, graph, **_):
        for name, value in (graph.inputs | graph.outputs).items():
            self.variables.setdefault(name.removeprefix(NEXT), Variable(value.type))

        def call():
            arrays = {name: self.variables[name].read() for name in graph.inputs}
            for name, array in run(graph, arrays, backwards=True, in_place=True).items():
                self.variables[name.removeprefix(NEXT)].write(array)

        return call


def run(graph, arrays, *, backwards=False, in_place=False):
    """`backwards` reverses the programs of each launch. `in_place` lets buffers alias wherever they may."""
    known = {value: arrays[name] for name, value in graph.inputs.items()}

    def array(value):
        return known[value] if value in known else ir.array_of(value)

    for node in graph.nodes:
        operands = [np.array(array(x), order="C") for x in node.operands]
        if kernel := kernel_of(node):
            # Ones in every bit are NaN as floats, so that an element which no call writes shows.
            results = [np.full(y.nbytes, 255, np.uint8).view(y.dtype).reshape(y.shape) for y in node.outputs]
            for i, j in dict(sorted(kernel.in_place)).items() if in_place else ():
                results[j] = operands[i].reshape(results[j].shape)
            call_kernel(kernel, [*operands, *results], backwards=backwards)
        else:
            results = _run_standard(node, operands)
        known.update(zip(node.outputs, results, strict=True))
    return {name: array(value) for name, value in graph.outputs.items()}


def call_kernel(kernel, buffers, *, backwards=False):
    """`buffers` holds the node's inputs and then its outputs, which are written in place."""
    tensors = [_tensor(array) for array in buffers]
    for call in kernel.calls:
        arguments = [tensors[position] for position in call.buffers]
        if isinstance(call, Launch):
            _launch(getattr(_module(kernel.source), call.function)[call.grid], arguments, backwards)
        else:
            from tests.backends.fused.cudnn_twin import convolve

            convolve(call, *arguments)


def _launch(function, tensors, backwards):
    spans = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors)
    corrections.launch.starts, corrections.launch.ends = np.array(spans, np.uint64).T
    corrections.launch.backwards = backwards
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # about the NaN in what a mask switches off
        function(*tensors)


def _tensor(array):
    flat = array.reshape(-1)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(flat.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(flat)


@cache
def _module(source):
    """Triton reads a function's source from its file."""
    path = Path(_FOLDER.name, f"kernel{_module.cache_info().currsize}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.libdevice = corrections.Libdevice()
    return module


def _run_standard(node, operands):
    fed = {f"x{i}": (x, array) for i, (x, array) in enumerate(zip(node.operands, operands, strict=True))}
    inputs = {name: ir.placeholder(x.type) for name, (x, _) in fed.items() if not x.static}
    new = iter(inputs[name] if name in inputs else ir.constant(array) for name, (_, array) in fed.items())
    outputs = ir.replay(node, [None if x is None else next(new) for x in node.inputs])
    alone = passes.fall_back_to_float32(ir.Graph(inputs, {f"y{i}": y for i, y in enumerate(outputs)}))
    alone = widen(alone, [BFLOAT16, FLOAT16], lambda node: node.op.startswith("com.microsoft"))
    program = Program([Segment(alone)], {}, 1)
    program.run({name: fed[name][1] for name in inputs})
    return [program.result(name) for name in alone.outputs]
