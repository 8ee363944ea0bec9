"""`onward export` and `onward grad`, which write a model or its gradient to a file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir

from onward.cli.flags import given
from onward.cli.jobs.objective import Preferences
from onward.cli.jobs.sources import ModelSource, model_file
from onward.errors import OnwardError, printable, warn
from onward.frontend.export import export
from onward.frontend.grad import grad
from onward.frontend.imported.adapters import ADAPTERS_FILE, load_adapters, split_for_runtime, write_for_peft
from onward.frontend.imported.files.reading import MODEL_FILE
from onward.frontend.imported.files.saving import write_model, writing
from onward.frontend.imported.model import ImportedModel, analysis_of
from onward.frontend.imported.quantized.grid import Master
from onward.frontend.weights import save_weights
from onward.tasks import find_task, infer_task
from onward.training.display import plain_console
from onward.training.preparation.card import Card
from onward.training.preparation.language import projection_widths
from onward.training.preparation.needs import output_width
from onward.training.preparation.raw_inputs import splice_inputs
from onward.training.preparation.standalone import Splice


def export_model(source: ModelSource, data_name: str | None, out: Path | None) -> None:
    out = out or Path(f"{source.name}.onnx")
    if out.suffix.lower() not in (".onnx", ".safetensors"):
        raise OnwardError(f"Cannot tell what to write into {out}. End its name in .onnx or .safetensors.")
    _refuse_overwrite(source.path, out)
    task, data = None, None
    if data_name is not None:
        task, data = Preferences().read(source.data(data_name, source.request()))
    model = source.build(data.info if data else None)
    weights_alone = out.suffix.lower() == ".safetensors"
    _warn_unused(source, has_data=data is not None, weights_alone=weights_alone)
    if weights_alone:
        save_weights(model, out)
    elif task and data:
        split = source.card.info and source.card.info.split  # it stays that of the training data
        card = source.card_for(replace(data.info, split=split or None))
        example = task.prepare(data.train, model, card, data.name).take([0]).inputs
        export(model, out, example=example, metadata=card.to_metadata())
    elif isinstance(model, ImportedModel):
        card = source.card_for(source.card.info)
        export(model, out, metadata=None if card == Card() else card.to_metadata())
    else:
        raise OnwardError(
            "A model in Python needs data, which gives its input's shape. Name some with --data."
        )
    plain_console().print(f"Wrote {out}.")


def export_standalone(source: ModelSource, data_name: str | None, out: Path | None) -> None:
    out, card = out or Path(f"{source.name}-standalone.onnx"), source.card_for(source.card.info)
    if out.suffix.lower() != ".onnx":
        raise OnwardError(f"A standalone model is an .onnx file, which {out} is not.")
    _refuse_overwrite(source.path, out)
    if card.info is None or data_name:
        raise OnwardError(
            "--standalone takes a trained run, which has stored how its data is read, and no --data. For "
            "another model, first store that with `onward export MODEL --data DATA`."
        )
    model = source.build(card.info)
    assert isinstance(model, ImportedModel), "only a file has a card"
    task = find_task(card.task) if card.task else infer_task(card, output_width(model), names_classes=False)
    splice_inputs(splice := Splice(model, card), card.info)
    task.decode(splice)
    proto = splice.finish()
    write_model(onnx_ir.from_proto(proto), out)
    _announce(out, proto)


def export_adapter(source: ModelSource, data_name: str | None, out: Path | None) -> None:
    out = out or Path(f"{source.name}.onnx_adapter")
    if source.path is None or data_name or out.suffix.lower() not in (".onnx_adapter", ".safetensors"):
        raise OnwardError(
            "--adapter takes a run's folder and no --data, and writes .onnx_adapter or .safetensors."
        )
    _refuse_overwrite(stored := source.path.with_name(ADAPTERS_FILE), out)
    adapters, model = load_adapters(stored), source.build(None)
    assert isinstance(model, ImportedModel)
    if out.suffix.lower() == ".safetensors":
        write_for_peft(adapters, out, projection_widths(source.folder))
        plain_console().print(f"Wrote {out}, and adapter_config.json beside it.")
        return
    base = out.with_name(f"{out.stem}-base")
    _refuse_overwrite(source.path, base / MODEL_FILE)
    write_model(split_for_runtime(analysis_of(model), adapters, out), base / MODEL_FILE)
    for name, content in source.folder.companions(None).items():
        with writing(base / name) as file:
            file.write(content)
    plain_console().print(f"Wrote {out}, and in {base} the model that takes it.")


def _announce(out: Path, proto: onnx.ModelProto) -> None:
    inputs, outputs = (", ".join(v.name for v in side) for side in (proto.graph.input, proto.graph.output))
    plain_console().print(printable(f"Wrote {out}. It takes {inputs}, and returns {outputs}."))


def _warn_unused(source: ModelSource, *, has_data: bool, weights_alone: bool) -> None:
    for name, value in given(source.reading).items():
        flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        is_stored = name in ("mean", "std") or (name == "image_size" and not source.builtin)
        if is_stored and weights_alone:
            warn(f"{flag} has no effect: a file of weights alone does not store it.")
        elif not (is_stored or has_data):
            warn(f"{flag} has no effect without --data.")


def write_gradient(
    source: str, wrt: Sequence[str] | None, of: Sequence[str] | None, shapes: Sequence[str], out: Path | None
) -> None:
    """Without `wrt`, it differentiates with respect to every trainable float weight."""
    path = model_file(source)
    out = out or Path(f"{path.stem}.grad.onnx")
    _refuse_overwrite(path, out)
    names = wrt or [name for name, p in ImportedModel(path).named_parameters() if not isinstance(p, Master)]
    if not names:
        raise OnwardError(f"{path} has no trainable weights. Name an input with --wrt.")
    gradient = grad(path, names, of or None, dict(map(parse_shape, shapes)))
    with writing(out) as file:
        file.write(gradient.SerializeToString())
    _announce(out, gradient)


def parse_shape(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    sizes = listed.strip("[]() ").replace("x", " ").replace(",", " ").split()
    if not name or not all(size.isdecimal() for size in sizes):
        raise OnwardError(f"--shape takes an input's name and its sizes, as in x=8,3,32,32, not {text!r}.")
    return name, list(map(int, sizes))


def _refuse_overwrite(source: Path | None, out: Path) -> None:
    if source and source.exists() and out.exists() and out.samefile(source):
        raise OnwardError(f"{out} is the model itself. Choose another name with --out.")
