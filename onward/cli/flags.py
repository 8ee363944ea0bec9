"""The arguments and flags that several commands share. None leaves the choice to the model or the data."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer


def flag(panel: str | None, text: str, *names: str, **options: Any) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, **{"show_default": False, "metavar": " ", **options}
    )


def number(text: str | float) -> float:
    """Also a fraction, such as 1/255."""
    top, slash, bottom = str(text).partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not abs(value) < 1e38:
        raise typer.BadParameter(f"{text!r} is not a finite number.")
    return value


def whole(least: int, most: int = 2**31 - 1) -> dict[str, Any]:
    """The options of a flag that takes an integer. typer's own ranges clutter the help."""

    def parse(text: str | int) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise typer.BadParameter(f"{text!r} is not a whole number from {least} to {most:,}.")

    return {"parser": parse, "metavar": "N"}


class Numbers(tuple[float, ...]):
    """A type of its own, or typer would expect several arguments."""

    @classmethod
    def parse(cls, text: str, *, positive: bool = False) -> "Numbers":
        values = cls(number(item) for item in text.replace(",", " ").split() or [text])
        if positive and min(values) <= 0:
            raise typer.BadParameter(f"{text!r} must be above 0.")
        return values


REAL: dict[str, Any] = {"parser": number, "metavar": "X"}
REALS: dict[str, Any] = {"parser": Numbers.parse, "metavar": "X,..."}
POSITIVE_REALS: dict[str, Any] = {"parser": partial(Numbers.parse, positive=True), "metavar": "X,..."}
COUNT = whole(1)

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="mlp, cnn, resnet, resnet34, resnet50, xception, lstm, transformer, an .onnx file, a run's "
        "folder, or file.py:factory.",
    ),
]
TrainedModel = Annotated[str, typer.Argument(metavar="MODEL", help="An .onnx file, or a run's folder.")]
Data = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="digits, mnist, fashion-mnist, cifar10, cifar100, imdb; a .csv, .tsv, .jsonl, .parquet, "
        ".npz or .npy file; or a folder of images by class.",
    ),
]
BatchSize = Annotated[
    int | None, flag(None, "Rows in a batch, on each rank.", "--batch-size", "--bs", **COUNT)
]
Seed = Annotated[
    int,
    flag(None, "Decides new weights, order, augmentation and dropout.", **whole(0, 2**63 - 1)),
]
Weights = Annotated[Path | None, flag("Model", "Load weights from a .safetensors file.", metavar="FILE")]
AsJson = Annotated[bool, flag(None, "Print JSON.", "--json")]
Precision = Annotated[str, flag("Execution", "fp32 (default), bf16 or fp16.", metavar="NAME")]
Graph = Annotated[
    bool, flag("Execution", "Compile the step (default), or run op by op.", "--graph/--no-graph")
]


@dataclass(frozen=True)
class DataFlags:
    data_dir: Annotated[Path | None, flag("Data", "Holds a built-in data set's files.", metavar="DIR")] = None
    limit: Annotated[int | None, flag("Data", "Use only the first N rows of each split.", **COUNT)] = None
    image_size: Annotated[int | None, flag("Data", "Resize images to N by N.", **whole(1, 8192))] = None
    mean: Annotated[
        Numbers | None, flag("Data", "Subtract this from pixels in 0..1, by channel.", **REALS)
    ] = None
    std: Annotated[
        Numbers | None, flag("Data", "Then divide by this; 1/255 gives 0..255.", **POSITIVE_REALS)
    ] = None
    label: Annotated[
        list[str] | None,
        flag("Tables and text", "The column to learn, or a .npy's labels.", metavar="COLUMN"),
    ] = None
    text: Annotated[
        list[str] | None, flag("Tables and text", "The column of text; two make a pair.", metavar="COLUMN")
    ] = None
    drop: Annotated[list[str] | None, flag("Tables and text", "Leave this column out.", metavar="COLUMN")] = (
        None
    )
    categorical: Annotated[
        list[str] | None, flag("Tables and text", "Read this column as categories.", metavar="COLUMN")
    ] = None
    fill_missing: Annotated[
        bool, flag("Tables and text", "Put the column's mean for a missing number.", "--fill-missing")
    ] = False
    standardize: Annotated[
        bool | None,
        flag(
            "Tables and text",
            "Scale numbers to mean 0, deviation 1 (new models).",
            "--standardize/--no-standardize",
        ),
    ] = None
    decimal: Annotated[
        str | None, flag("Tables and text", "The decimal mark: a point or a comma.", metavar="MARK")
    ] = None
    tokenizer: Annotated[
        Path | None, flag("Tables and text", "An imported model's tokenizer.json.", metavar="FILE")
    ] = None
    max_length: Annotated[int | None, flag("Tables and text", "Tokens in a row of text.", **COUNT)] = None


@dataclass(frozen=True)
class TuningFlags:
    cut: Annotated[list[str] | None, flag("Model", "End the model at this tensor.", metavar="TENSOR")] = None
    classes: Annotated[int | None, flag("Model", "A new head for N classes.", **whole(1, 10**6))] = None
    freeze: Annotated[list[str] | None, flag("Model", "Do not train what matches.", metavar="GLOB")] = None
    train_only: Annotated[list[str] | None, flag("Model", "Freeze all but what matches.", metavar="GLOB")] = (
        None
    )
    unfreeze: Annotated[
        list[str] | None,
        flag("Model", "Train what matches, even if it was taken for a constant.", metavar="GLOB"),
    ] = None
    lora: Annotated[int | None, flag("Model", "Train low-rank adapters of rank N.", **COUNT)] = None
    lora_alpha: Annotated[float | None, flag("Model", "Scale the adapters by X / rank.", **REAL)] = None
    tie: Annotated[list[str] | None, flag("Model", "Make COPY follow WEIGHT.", metavar="COPY=WEIGHT")] = None
    untie: Annotated[list[str] | None, flag("Model", "Give each layer its own copy.", metavar="GLOB")] = None
    untie_merged: Annotated[bool, flag("Model", "Untie what the exporter merged.", "--untie-merged")] = False
    weights: Weights = None


@dataclass(frozen=True)
class LossFlags:
    loss: Annotated[
        str | None,
        flag(
            "Loss", "cross_entropy, bce, mse, l1, huber, margin_ranking, or file.py:function.", metavar="NAME"
        ),
    ] = None
    class_weights: Annotated[Numbers | None, flag("Loss", "A weight for each class.", **REALS)] = None
    ignore_index: Annotated[
        int | None, flag("Loss", "The label that does not count (-100).", **whole(-(2**31)))
    ] = None
    label_smoothing: Annotated[float | None, flag("Loss", "For cross_entropy.", **REAL)] = None
    pos_weight: Annotated[Numbers | None, flag("Loss", "For bce: the weight of a yes.", **POSITIVE_REALS)] = (
        None
    )
    delta: Annotated[float | None, flag("Loss", "For huber (1).", **REAL)] = None
    margin: Annotated[float | None, flag("Loss", "For margin_ranking (0).", **REAL)] = None


@dataclass(frozen=True)
class OptimizerFlags:
    optimizer: Annotated[
        str | None, flag("Optimizer", "sgd, adam, adamw, rmsprop, adagrad or finetune.", metavar="NAME")
    ] = None
    lr: Annotated[
        float | None, flag("Optimizer", "The learning rate.", "--lr", "--learning-rate", **REAL)
    ] = None
    momentum: Annotated[float | None, flag("Optimizer", "For sgd and rmsprop.", **REAL)] = None
    weight_decay: Annotated[float | None, flag("Optimizer", "An L2 penalty; decoupled in adamw.", **REAL)] = (
        None
    )
    nesterov: Annotated[bool | None, flag("Optimizer", "For sgd.", "--nesterov")] = None
    betas: Annotated[Numbers | None, flag("Optimizer", "For adam and adamw (0.9,0.999).", **REALS)] = None
    alpha: Annotated[float | None, flag("Optimizer", "For rmsprop (0.99).", **REAL)] = None
    eps: Annotated[float | None, flag("Optimizer", "For all but sgd.", **REAL)] = None
    clip_norm: Annotated[float | None, flag("Optimizer", "Clip the norm of all gradients.", **REAL)] = None
    group: Annotated[
        list[str] | None,
        flag(
            "Optimizer", "Other settings for some weights: '*.bias:lr=0.1,weight_decay=0'.", metavar="GROUP"
        ),
    ] = None


@dataclass(frozen=True)
class DeviceFlags:
    device: Annotated[str, flag("Execution", "auto (default), cpu, cuda or cuda:N.", metavar="NAME")] = "auto"
    gpu: Annotated[int | None, flag("Execution", "Short for --device cuda:N.", "--id", **whole(0))] = None
    threads: Annotated[int | None, flag("Execution", "CPU threads.", **whole(1, 1024))] = None

    def settings(self) -> dict[str, Any]:
        if self.gpu is not None and self.device.lower() not in ("auto", "cuda", f"cuda:{self.gpu}"):
            raise typer.BadParameter(f"--id {self.gpu} contradicts --device {self.device}.")
        return {"device": self.device if self.gpu is None else f"cuda:{self.gpu}", "threads": self.threads}


Target = Annotated[str | None, flag("Execution", "auto (default), portable or native.", metavar="NAME")]


@dataclass(frozen=True)
class MemoryFlags:
    sequential: Annotated[bool, flag("Execution", "Run ops in the recorded order.", "--sequential")] = False
    recompute: Annotated[bool, flag("Execution", "Recompute blocks, to save memory.", "--recompute")] = False
