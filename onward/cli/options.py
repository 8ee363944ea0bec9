"""The commands' options. Each field is a flag, and None leaves the choice to the model or the data."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.flags import COUNT, POSITIVE_REALS, REAL, REALS, Numbers, flag, out_flag, whole

# One for each panel of the help.
_general, _data, _table = partial(flag, None), partial(flag, "Data"), partial(flag, "Tables and text")
_model, _loss, _optimizer = partial(flag, "Model"), partial(flag, "Loss"), partial(flag, "Optimizer")
_schedule, _run = partial(flag, "Schedule"), partial(flag, "Run")
_execution, _ranks = partial(flag, "Execution"), partial(flag, "Ranks")

_MODEL = (
    "mlp, cnn, resnet, resnet34, resnet50, xception, lstm, transformer, an .onnx file, a run's folder, or "
    "file.py:factory."
)
_DATA = (
    "digits, mnist, fashion-mnist, cifar10, cifar100, imdb; a .csv, .tsv, .jsonl, .parquet, .npz or .npy "
    "file; or a folder of images, by class or beside masks."
)
_UNLABELLED_DATA = (
    "A built-in name, a table, a .npz or .npy file, an image or a folder of images. For a text model also a "
    "text, a file of one a line, or - for stdin."
)
_DIST_OPTIONS = "fp32 (default), fp16, bf16, partialUpdate, sparseTopK or sparseThreshold."
_GROUP = "Other settings for some weights: '*.bias:lr=0.1,weight_decay=0'."
_LOSSES = "cross_entropy, bce, mse, l1, huber, margin_ranking, or file.py:function."
_METRICS = "accuracy, top5, f1, auc, rmse, mae, r2, miou, dice, perplexity, or file.py:function."
_STANDARDIZE = "Scale numbers to mean 0, deviation 1 (new models)."

Names = list[str] | None
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)]
TrainedModel = Annotated[str, typer.Argument(metavar="MODEL", help="An .onnx file, or a run's folder.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help=_DATA)]
TaskName = Annotated[
    str | None,
    _general("classify, regress, multilabel, segment, tag, pairs or lm (guessed).", metavar="NAME"),
]
BatchSize = Annotated[int | None, _general("Rows in a batch, on each rank.", "--batch-size", "--bs", **COUNT)]
MetricNames = Annotated[Names, _general(_METRICS, "--metric", metavar="NAME")]
Seed = Annotated[
    int, _general("Decides new weights, order, augmentation and dropout.", **whole(0, 2**63 - 1))
]
Weights = Annotated[Path | None, _model("Load weights from a .safetensors file.", metavar="FILE")]
Shapes = Annotated[
    Names, _general("The sizes of an input with dynamic axes: x=8,3,32,32.", metavar="NAME=SIZES")
]
AsJson = Annotated[bool, _general("Print JSON.", "--json")]
Precision = Annotated[str, _execution("fp32 (default), bf16 or fp16.", metavar="NAME")]
Graph = Annotated[bool, _execution("Compile the step (default), or run op by op.", "--graph/--no-graph")]


@dataclass(frozen=True)
class DataOptions:
    data_dir: Annotated[Path | None, _data("Holds a built-in data set's files.", metavar="DIR")] = None
    limit: Annotated[int | None, _data("Use only the first N rows of each split.", **COUNT)] = None
    image_size: Annotated[int | None, _data("Resize images to N by N.", **whole(1, 8192))] = None
    mean: Annotated[Numbers | None, _data("Subtract this from pixels in 0..1, by channel.", **REALS)] = None
    std: Annotated[Numbers | None, _data("Then divide by this; 1/255 gives 0..255.", **POSITIVE_REALS)] = None
    label: Annotated[Names, _table("The column to learn, or a .npy's labels.", metavar="COLUMN")] = None
    text: Annotated[Names, _table("The column of text; two make a pair.", metavar="COLUMN")] = None
    drop: Annotated[Names, _table("Leave this column out.", metavar="COLUMN")] = None
    categorical: Annotated[Names, _table("Read this column as categories.", metavar="COLUMN")] = None
    fill_missing: Annotated[bool, _table("Put the column's mean for a missing number.", "--fill-missing")] = (
        False
    )
    standardize: Annotated[bool | None, _table(_STANDARDIZE, "--standardize/--no-standardize")] = None
    decimal: Annotated[str | None, _table("The decimal mark: a point or a comma.", metavar="MARK")] = None
    encoding: Annotated[str | None, _table("Of a text file, such as cp1251 (detected).", metavar="NAME")] = (
        None
    )
    tokenizer: Annotated[Path | None, _table("An imported model's tokenizer.json.", metavar="FILE")] = None
    max_length: Annotated[int | None, _table("Tokens in a row of text.", **COUNT)] = None


@dataclass(frozen=True)
class SplitOptions:
    augment: Annotated[
        bool | None, _data("Crop, flip and recolour photos (default).", "--augment/--no-augment")
    ] = None
    val: Annotated[str | None, _data("Held-out rows from another file.", metavar="FILE")] = None
    val_split: Annotated[float | None, _data("Hold out this share of the training rows.", **REAL)] = None


@dataclass(frozen=True)
class ModelOptions:
    cut: Annotated[Names, _model("End the model at this tensor.", metavar="TENSOR")] = None
    classes: Annotated[int | None, _model("A new head for N classes.", **whole(1, 10**6))] = None
    freeze: Annotated[Names, _model("Do not train what matches.", metavar="GLOB")] = None
    train_only: Annotated[Names, _model("Freeze all but what matches.", metavar="GLOB")] = None
    unfreeze: Annotated[
        Names, _model("Train what matches, even if it was taken for a constant.", metavar="GLOB")
    ] = None
    lora: Annotated[int | None, _model("Train low-rank adapters of rank N.", **COUNT)] = None
    lora_alpha: Annotated[float | None, _model("Scale the adapters by X / rank.", **REAL)] = None
    lora_on: Annotated[Names, _model("The weights that get adapters (all layers).", metavar="GLOB")] = None
    tie: Annotated[Names, _model("Make COPY follow WEIGHT.", metavar="COPY=WEIGHT")] = None
    untie: Annotated[Names, _model("Give each layer its own copy.", metavar="GLOB")] = None
    untie_merged: Annotated[bool, _model("Untie what the exporter merged.", "--untie-merged")] = False
    weights: Weights = None


@dataclass(frozen=True)
class LossOptions:
    loss: Annotated[str | None, _loss(_LOSSES, metavar="NAME")] = None
    class_weights: Annotated[Numbers | None, _loss("A weight for each class.", **REALS)] = None
    ignore_index: Annotated[int | None, _loss("The label that does not count (-100).", **whole(-(2**31)))] = (
        None
    )
    label_smoothing: Annotated[float | None, _loss("For cross_entropy.", **REAL)] = None
    pos_weight: Annotated[Numbers | None, _loss("For bce: the weight of a yes.", **POSITIVE_REALS)] = None
    delta: Annotated[float | None, _loss("For huber (1).", **REAL)] = None
    margin: Annotated[float | None, _loss("For margin_ranking (0).", **REAL)] = None


@dataclass(frozen=True)
class OptimizerOptions:
    optimizer: Annotated[
        str | None, _optimizer("sgd, adam, adamw, rmsprop, adagrad or finetune.", metavar="NAME")
    ] = None
    lr: Annotated[float | None, _optimizer("The learning rate.", "--lr", "--learning-rate", **REAL)] = None
    momentum: Annotated[float | None, _optimizer("For sgd and rmsprop.", **REAL)] = None
    weight_decay: Annotated[float | None, _optimizer("An L2 penalty; decoupled in adamw.", **REAL)] = None
    nesterov: Annotated[bool | None, _optimizer("For sgd.", "--nesterov")] = None
    betas: Annotated[Numbers | None, _optimizer("For adam and adamw (0.9,0.999).", **REALS)] = None
    alpha: Annotated[float | None, _optimizer("For rmsprop (0.99).", **REAL)] = None
    eps: Annotated[float | None, _optimizer("For all but sgd.", **REAL)] = None
    clip_norm: Annotated[float | None, _optimizer("Clip the norm of all gradients.", **REAL)] = None
    group: Annotated[Names, _optimizer(_GROUP, metavar="GROUP")] = None


@dataclass(frozen=True)
class ScheduleOptions:
    schedule: Annotated[str | None, _schedule("constant, step, exponential or cosine.", metavar="NAME")] = (
        None
    )
    warmup: Annotated[int | None, _schedule("Raise the rate over the first N updates.", **whole(0))] = None
    gamma: Annotated[float | None, _schedule("The factor of a step (0.1), or of an epoch (0.9).", **REAL)] = (
        None
    )
    step_size: Annotated[int | None, _schedule("Epochs between steps (a third of all).", **COUNT)] = None
    min_lr: Annotated[float | None, _schedule("Where cosine ends (0).", **REAL)] = None


@dataclass(frozen=True)
class RunOptions:
    out: Annotated[Path | None, out_flag("The run's folder (runs/MODEL-DATA).", "DIR", "Run")] = None
    resume: Annotated[bool, _run("Continue the run, or start it if there is none.", "--resume")] = False
    checkpoint_every: Annotated[float, _run("Seconds between checkpoints within an epoch (300).", **REAL)] = (
        300
    )
    patience: Annotated[int | None, _run("Stop after N epochs without improvement.", **COUNT)] = None
    keep_best: Annotated[bool, _run("Export the best epoch, not the last.", "--keep-best")] = False
    monitor: Annotated[
        str | None, _run("val_loss (default), val_METRIC, train_loss or train_accuracy.", metavar="NAME")
    ] = None
    tensorboard: Annotated[bool, _run("Also write TensorBoard logs.", "--tensorboard")] = False
    quiet: Annotated[bool, _run("Print only warnings and errors.", "--quiet", "-q")] = False
    profile: Annotated[bool, _run("At the end, time a step by op and by layer.", "--profile")] = False
    dump_passes: Annotated[
        Path | None, _run("Write the graph after each pass, for Netron.", metavar="DIR")
    ] = None


@dataclass(frozen=True)
class DeviceOptions:
    device: Annotated[str, _execution("auto (default), cpu, cuda or cuda:N.", metavar="NAME")] = "auto"
    gpu: Annotated[int | None, _execution("Short for --device cuda:N.", "--id", **whole(0))] = None
    threads: Annotated[int | None, _execution("CPU threads.", **whole(1, 1024))] = None
    target: Annotated[str | None, _execution("auto (default), portable or native.", metavar="NAME")] = None

    def __post_init__(self) -> None:
        if self.gpu is not None and self.device.lower() not in ("auto", "cuda", self.name):
            raise typer.BadParameter(f"--id {self.gpu} contradicts --device {self.device}.")

    @property
    def name(self) -> str:
        return self.device if self.gpu is None else f"cuda:{self.gpu}"


@dataclass(frozen=True)
class MemoryOptions:
    sequential: Annotated[bool, _execution("Run ops in the recorded order.", "--sequential")] = False
    recompute: Annotated[bool, _execution("Recompute blocks, to save memory.", "--recompute")] = False


@dataclass(frozen=True)
class RankOptions:
    workers: Annotated[int | None, _ranks("Start N ranks on this host.", **whole(1, 4096))] = None
    dist_option: Annotated[str, _ranks(_DIST_OPTIONS, "--dist-option", "--op", metavar="NAME")] = "fp32"
    spars: Annotated[float, _ranks("The share, or the least magnitude, to send (0.05).", **REAL)] = 0.05
    sync_batchnorm: Annotated[
        bool, _ranks("Take BatchNorm's statistics over all ranks.", "--sync-batchnorm")
    ] = False


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What `train` and `compile` share: everything that decides one training step."""

    model: Model
    data: Data
    task: TaskName = None
    batch_size: BatchSize = None
    seed: Seed = 0
    reading: DataOptions
    tuning: ModelOptions
    loss: LossOptions
    optimizer: OptimizerOptions
    precision: Precision = "fp32"
    memory: MemoryOptions


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    epochs: Annotated[
        int | None, _general("Passes over the data.", "--epochs", "--epoch", "--max-epoch", **COUNT)
    ] = None
    accumulate: Annotated[int, _general("Update once in N batches.", **COUNT)] = 1
    ema: Annotated[
        float | None, _optimizer("Deliver a moving average of the weights, with this decay.", **REAL)
    ] = None
    metrics: MetricNames = None
    run: RunOptions = RunOptions()
    step: StepOptions
    splits: SplitOptions = SplitOptions()
    schedule: ScheduleOptions = ScheduleOptions()
    device: DeviceOptions = DeviceOptions()
    graph: Graph = True
    ranks: RankOptions = RankOptions()


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """What `eval` and `predict` share."""

    model: TrainedModel
    data: Data
    task: TaskName = None
    batch_size: BatchSize = None
    reading: DataOptions
    weights: Weights = None
    device: DeviceOptions


@dataclass(frozen=True, kw_only=True)
class EvalOptions(InferenceOptions):
    metrics: MetricNames = None
    as_json: AsJson = False
    loss: LossOptions
    precision: Precision = "fp32"
    graph: Graph = True


@dataclass(frozen=True, kw_only=True)
class PredictOptions(InferenceOptions):
    data: Annotated[str, typer.Argument(metavar="DATA", help=_UNLABELLED_DATA)]
    out: Annotated[
        Path | None, out_flag("A .csv or .jsonl file, .npy for the raw output, or a folder for masks.")
    ] = None
    max_new_tokens: Annotated[int, _general("The longest answer of a language model (256).", **COUNT)] = 256
    raw: Annotated[bool, _general("Give the model's output as it is, not labels.", "--raw")] = False
