"""Exports a PyTorch module with the flags that keep everything. Only then is PyTorch imported."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir

from onward.errors import ModelError, warn
from onward.frontend.nn.module import Module
from onward.frontend.tensor import as_array


def is_torch_module(item: object) -> bool:
    return any(
        (cls.__module__, cls.__name__) == ("torch.nn.modules.module", "Module") for cls in type(item).__mro__
    )


class TorchSource:
    """A module and an example of its inputs: a tensor or an array, a tuple of them, or a dict by name."""

    def __init__(self, module: Any, example: Any) -> None:
        if example is None:
            raise ModelError("A PyTorch module needs a batch to trace it with: `load(module, example=x)`.")
        self._module, self._name = module, type(module).__name__
        named, listed = (example, ()) if isinstance(example, Mapping) else ({}, example)
        self._args = tuple(map(self._tensor, listed if isinstance(listed, tuple) else (listed,)))
        self._kwargs = {name: self._tensor(given) for name, given in named.items()}
        with self._in_mode(training=False):
            try:
                self._inferred = module(*self._args, **self._kwargs)
            except Exception as error:
                raise ModelError(f"{self._name} fails on `example`: {_first_line(error)}") from error

    def export(self) -> onnx.ModelProto:
        """In training mode, so that Dropout stays. The batch and the length of token ids may vary."""
        import torch

        def dynamic_axes(x: Any) -> dict[int, Any] | None:
            if not torch.is_tensor(x):
                return None
            return dict.fromkeys(range(min(x.ndim, 1 if x.is_floating_point() else 2)), torch.export.Dim.AUTO)

        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call, unused-ignore]
        for x in filter(torch.is_tensor, (*self._args, *self._kwargs.values())):
            shapes[x] = dynamic_axes(x)
        names = list(self._inferred) if isinstance(self._inferred, Mapping) else None
        with self._in_mode(training=True), _quietly():
            try:
                program: Any = torch.onnx.export(
                    self._module,
                    self._args,
                    kwargs=self._kwargs,
                    dynamic_shapes=shapes.dynamic_shapes(self._module, self._args, self._kwargs),
                    output_names=names
                    if names and all(map(torch.is_tensor, self._inferred.values()))
                    else None,
                    optimize=False,
                    verbose=False,
                )
            except ImportError as error:
                raise ModelError(f"PyTorch's exporter needs `pip install onnxscript` ({error}).") from None
            except torch.onnx.OnnxExporterError as error:
                cause = _first_line(error.__cause__ or error)
                raise ModelError(f"PyTorch cannot export {self._name} to ONNX: {cause}") from error
        _name_batch_axis(program.model.graph)
        proto: onnx.ModelProto = onnx_ir.to_proto(program.model)
        return proto

    def frozen_names(self) -> set[str]:
        """The weights without a gradient, and the statistics of layers that are not in training mode."""
        module = self._module
        frozen = {name for name, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad}
        for prefix, layer in module.named_modules() if module.training else ():
            if not layer.training:
                frozen |= {name for name, _ in layer.named_buffers(prefix, recurse=False)}
        return frozen

    def warn_if_unlike(self, model: Module) -> None:
        """The file keeps one branch of an `if self.training`, and cannot show that there was another."""
        import torch
        from torch.utils._pytree import tree_leaves

        def arrays(tree: Any) -> list[Any]:
            tensors = (x.detach().cpu() for x in tree_leaves(tree) if torch.is_tensor(x))
            return [(x.float() if x.is_floating_point() else x).numpy() for x in tensors]

        named = {name: found[0] for name, x in self._kwargs.items() if (found := arrays(x))}
        result = model(*arrays(self._args), **named)
        ours, theirs = list(result) if isinstance(result, tuple) else [result], arrays(self._inferred)
        if len(ours) != len(theirs) or not all(map(_are_close, ours, theirs)):
            warn(
                f"On `example`, the model's result differs from that of {self._name} after `eval()`. If its "
                "`forward` reads `self.training`, the model always takes the path of training, so use "
                "`copy_weights` and infer in PyTorch."
            )

    def _tensor(self, given: Any) -> Any:
        import torch

        if not hasattr(given, "__array__"):
            return given
        x = given.detach() if torch.is_tensor(given) else torch.tensor(as_array(given))
        weight = next(self._module.parameters(), x)
        x = x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)
        # The exporter fixes any axis of size 1, and takes one tensor that is passed twice for one input.
        return torch.cat([x, x]) if x.shape[:1] == (1,) else x.clone()

    @contextmanager
    def _in_mode(self, *, training: bool) -> Iterator[None]:
        """In a module that trains already, a layer that the user has switched to inference stays so."""
        modes = {layer: layer.training for layer in self._module.modules()}
        try:
            if self._module.training != training:
                self._module.train(training)
            yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode


def _name_batch_axis(graph: onnx_ir.Graph) -> None:
    shape = graph.inputs[0].shape if graph.inputs else None
    if shape is not None and len(shape) and shape.is_dynamic(0):
        batch = shape[0]
        for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
            if value.shape is not None:
                value.shape = onnx_ir.Shape(["batch" if dim == batch else dim for dim in value.shape])


def _are_close(ours: Any, theirs: Any) -> bool:
    """Loose enough for a module that computes in 16 bits."""
    if np.shape(ours) != theirs.shape:
        return False
    scale = np.abs(theirs[np.isfinite(theirs)].astype(np.float64)).max(initial=0)
    return np.allclose(np.asarray(ours, np.float64), theirs, rtol=0, atol=0.03 * scale, equal_nan=True)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode, and of optional packages that are missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
