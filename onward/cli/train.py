"""`onward train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from onward.cli import flags
from onward.cli.flags import COUNT, REAL, flag
from onward.cli.ranks import become_workers


@dataclass(frozen=True)
class ScheduleFlags:
    schedule: Annotated[
        str | None, flag("Schedule", "constant, step, exponential or cosine.", metavar="NAME")
    ] = None
    warmup: Annotated[
        int | None, flag("Schedule", "Raise the rate over the first N updates.", **flags.whole(0))
    ] = None
    gamma: Annotated[
        float | None, flag("Schedule", "The factor of a step (0.1), or of an epoch (0.9).", **REAL)
    ] = None
    step_size: Annotated[int | None, flag("Schedule", "Epochs between steps (a third of all).", **COUNT)] = (
        None
    )
    min_lr: Annotated[float | None, flag("Schedule", "Where cosine ends (0).", **REAL)] = None


@dataclass(frozen=True)
class RunFlags:
    out: Annotated[
        Path | None, flag("Run", "The run's folder (runs/MODEL-DATA).", "--out", "-o", metavar="DIR")
    ] = None
    resume: Annotated[bool, flag("Run", "Continue the run, or start it if there is none.", "--resume")] = (
        False
    )
    checkpoint_every: Annotated[
        float, flag("Run", "Seconds between checkpoints within an epoch (300).", **REAL)
    ] = 300
    patience: Annotated[int | None, flag("Run", "Stop after N epochs without improvement.", **COUNT)] = None
    keep_best: Annotated[bool, flag("Run", "Export the best epoch, not the last.", "--keep-best")] = False
    monitor: Annotated[
        str | None,
        flag("Run", "val_loss (default), val_accuracy, train_loss or train_accuracy.", metavar="NAME"),
    ] = None
    tensorboard: Annotated[bool, flag("Run", "Also write TensorBoard logs.", "--tensorboard")] = False
    quiet: Annotated[bool, flag("Run", "Print only warnings and errors.", "--quiet", "-q")] = False
    profile: Annotated[bool, flag("Run", "At the end, time a step by op and by layer.", "--profile")] = False
    dump_passes: Annotated[
        Path | None, flag("Run", "Write the graph after each pass, for Netron.", metavar="DIR")
    ] = None


@dataclass(frozen=True)
class SplitFlags:
    augment: Annotated[
        bool | None, flag("Data", "Crop and flip CIFAR's images (default).", "--augment/--no-augment")
    ] = None
    val: Annotated[str | None, flag("Data", "Held-out rows from another file.", metavar="FILE")] = None
    val_split: Annotated[float | None, flag("Data", "Hold out this share of the training rows.", **REAL)] = (
        None
    )


@dataclass(frozen=True)
class RankFlags:
    dist_option: Annotated[
        str,
        flag(
            "Ranks",
            "fp32 (default), fp16, bf16, partialUpdate, sparseTopK or sparseThreshold.",
            "--dist-option",
            "--op",
            metavar="NAME",
        ),
    ] = "fp32"
    spars: Annotated[float, flag("Ranks", "The share, or the least magnitude, to send (0.05).", **REAL)] = (
        0.05
    )
    sync_batchnorm: Annotated[
        bool, flag("Ranks", "Take BatchNorm's statistics over all ranks.", "--sync-batchnorm")
    ] = False


def train(
    model: flags.Model,
    data: flags.Data,
    *,
    epochs: Annotated[
        int | None, flag(None, "Passes over the data.", "--epochs", "--epoch", "--max-epoch", **COUNT)
    ] = None,
    batch_size: flags.BatchSize = None,
    accumulate: Annotated[int, flag(None, "Update once in N batches.", **COUNT)] = 1,
    seed: flags.Seed = 0,
    run: RunFlags,
    reading: flags.DataFlags,
    splits: SplitFlags,
    tuning: flags.TuningFlags,
    loss: flags.LossFlags,
    optimizer: flags.OptimizerFlags,
    scheduling: ScheduleFlags,
    where: flags.DeviceFlags,
    precision: flags.Precision = "fp32",
    graph: flags.Graph = True,
    target: flags.Target = None,
    memory: flags.MemoryFlags,
    workers: Annotated[
        int | None, flag("Ranks", "Start N ranks on this host.", **flags.whole(1, 4096))
    ] = None,
    ranks: RankFlags,
) -> None:
    """Train a model, and write it with its checkpoints and metrics into a folder.

    The defaults are SGD at lr 0.005 with momentum 0.9, batch 64 and 10 epochs. Text and tables use Adam.
    A pretrained file gets a recipe for fine-tuning, unless you name an optimizer, a rate or a momentum.
    """
    if workers is not None:
        become_workers(workers)

    from onward.cli import jobs
    from onward.cli.catalog import open_model

    engine = {
        "accumulate": accumulate,
        "precision": precision,
        "graph": graph,
        "target": target,
        "seed": seed,
    }
    job = jobs.set_up(
        open_model(model, jobs.Tuning(**vars(tuning)), seed),
        data,
        jobs.Reading(**vars(reading)),
        loss=vars(loss),
        optimizer=vars(optimizer),
        engine=engine | vars(memory) | vars(ranks) | where.settings(),
        batch_size=batch_size,
        epochs=epochs,
        automatic=jobs.allows_recipe(vars(optimizer) | vars(scheduling)),
        out=run.out,
        resume=run.resume,
        **vars(splits),
    )
    options = {name: value for name, value in vars(run).items() if name != "out"}
    jobs.train(job, jobs.Scheduling(**vars(scheduling)), **options)
