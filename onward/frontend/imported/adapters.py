"""LoRA's adapters apart from their model: as a run keeps them, and as ONNX Runtime and PEFT take them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir
import safetensors.numpy

from onward.errors import OnwardError
from onward.frontend.imported.analysis.results import Analysis
from onward.frontend.imported.analysis.structure import label_of
from onward.frontend.imported.files.saving import writing
from onward.frontend.imported.files.tensors import clone, replace_payloads
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.quantized.grid import PackedGrid
from onward.frontend.imported.surgery.branches import FACTORS, Factors, with_branches
from onward.frontend.imported.surgery.lora import LowRank
from onward.frontend.nn.module import Module
from onward.ir import Array
from onward.ir.ort import onnxruntime

ADAPTERS_FILE = "adapters.safetensors"
_KEY = "onward.adapters"


class Adapter(NamedTuple):
    """The layer computes `scale * x @ a.T @ b.T` more. `layer` is its node's name."""

    a: Array
    b: Array
    scale: float
    layer: str
    outputs_first: bool


def adapters_of(model: Module) -> dict[str, Adapter]:
    """By the name of the weight. Empty unless the model is one file."""
    files = [analysis_of(part) for _, part in model.named_modules() if isinstance(part, ImportedModel)]
    found = {}
    for weight in files[0].weights if len(files) == 1 else ():
        if (
            isinstance(low := weight.holder, LowRank)
            and (use := files[0].uses.of(weight.values[0]))
            and use.node
        ):
            found[weight.name] = Adapter(
                low.a.numpy(), low.b.numpy(), low.scale, label_of(use.node), low.outputs_first
            )
    return found


def save_adapters(adapters: Mapping[str, Adapter], path: Path) -> None:
    arrays = {
        name + end: x
        for name, adapter in adapters.items()
        for end, x in zip(FACTORS, adapter[:2], strict=True)
    }
    facts = {"version": 1, "layers": {name: adapter[2:] for name, adapter in adapters.items()}}
    with writing(path) as file:
        file.write(safetensors.numpy.save(arrays, {_KEY: json.dumps(facts)}))


def load_adapters(path: Path) -> dict[str, Adapter]:
    if not path.is_file():
        raise OnwardError(
            f"There is no {path}. Give the folder of a run with --lora, and `--resume` an older one."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            layers = json.loads(file.metadata()[_KEY])["layers"].items()
            return {
                name: Adapter(
                    file.get_tensor(name + FACTORS[0]),
                    file.get_tensor(name + FACTORS[1]),
                    float(scale),
                    str(layer),
                    bool(first),
                )
                for name, (scale, layer, first) in layers
            }
    except (AttributeError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise OnwardError(f"{path} is corrupt ({error}). `--resume` writes it again.") from None


def split_for_runtime(file: Analysis, adapters: Mapping[str, Adapter], out: Path) -> onnx_ir.Model:
    """Writes an .onnx_adapter, and returns the trained `file` with inputs in place of the adapters."""
    weights, merged, originals = {weight.name: weight for weight in file.weights}, dict[int, Factors](), {}
    for name, adapter in adapters.items():
        weight = weights.get(name)
        if weight and isinstance(weight.grid, PackedGrid):
            continue
        layers = (
            [node for node in weight.values[0].consumers() if node.op_type in ("Gemm", "MatMul")]
            if weight
            else []
        )
        if weight is None or weight.grid or weight.stored.ndim != 2 or not layers:
            raise OnwardError(
                f"{name!r} is no matmul of floats or packed integers, which alone take adapters later."
            )
        factors = Factors.of(name, adapter.a, adapter.b * adapter.scale, weight.dtype)
        change = factors.a.astype(np.float32) @ factors.b.astype(np.float32)
        originals[id(weight.payload)] = (
            weight.stored - (change.T if adapter.outputs_first else change)
        ).astype(weight.dtype)
        merged[id(weight.payload)] = factors
    model = with_branches(file.model, merged) if merged else clone(file.model)
    replace_payloads(
        model, lambda old: onnx_ir.Tensor(originals[id(old)], name=old.name) if id(old) in originals else old
    )
    parameters = {}
    for name in adapters:
        for end, axis in zip(FACTORS, (1, 0), strict=True):
            # A second training of the file has numbered its adapters.
            value = [v for key, v in model.graph.initializers.items() if key.startswith(name + end)][-1]
            assert value.const_value is not None
            parameters[value.name] = array = np.array(value.const_value.numpy())
            value.const_value = onnx_ir.Tensor(array.take([], axis), name=value.name)
            value.shape = onnx_ir.Shape(
                ["lora_rank" if n == axis else size for n, size in enumerate(array.shape)]
            )
            model.graph.inputs.append(value)
    written = onnxruntime.AdapterFormat()
    written.set_parameters(
        {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in parameters.items()}
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    written.export_adapter(str(out))
    return model


def write_for_peft(adapters: Mapping[str, Adapter], out: Path, projections: Sequence[int]) -> None:
    """Also writes adapter_config.json. `projections` has the widths of q, k and v, if the file joins them."""
    modules = dict(
        pair for name, adapter in adapters.items() for pair in _modules(name, adapter, projections)
    )
    arrays = {
        f"base_model.model.{module}{end}.weight": np.ascontiguousarray(x)
        for module, adapter in modules.items()
        for end, x in zip(FACTORS, adapter[:2], strict=True)
    }
    first = next(iter(modules.values()))
    config = {
        "peft_type": "LORA",
        "r": len(first.a),
        "lora_alpha": first.scale * len(first.a),
        "target_modules": sorted(modules),
    }
    with writing(out) as file, writing(out.with_name("adapter_config.json")) as beside:
        file.write(safetensors.numpy.save(arrays, {"format": "pt"}))
        beside.write(json.dumps(config, indent=2).encode())


def _modules(name: str, adapter: Adapter, projections: Sequence[int]) -> Iterator[tuple[str, Adapter]]:
    """The layer's name in PyTorch, which an exporter keeps in that of the weight or of the node."""
    if found := re.fullmatch(r"(.+)\.MatMul\.weight.*", name):  # onnxruntime-genai
        module = found[1].replace(".attn.", ".self_attn.")
    elif name.endswith(".weight"):
        module = name.removesuffix(".weight")
    else:
        module = adapter.layer.strip("/").rpartition("/")[0].replace("/", ".")
    if not module or adapter.layer.rpartition("/")[2].startswith("Conv"):
        raise OnwardError(
            f"{name!r} is no linear layer whose name in PyTorch the file tells. Write an .onnx_adapter."
        )
    if module.endswith("qkv_proj") and sum(projections) == len(adapter.b):
        for letter, part in zip("qkv", np.split(adapter.b, np.cumsum(projections)[:-1]), strict=True):
            yield module.replace("qkv_proj", f"{letter}_proj"), adapter._replace(b=part)
    else:
        yield module, adapter
