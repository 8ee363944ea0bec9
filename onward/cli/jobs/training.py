"""`onward train` and `onward compile`."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from onward.cli.jobs import summary
from onward.cli.jobs.job import Job, plain_name, pointing_to_image_size
from onward.cli.jobs.optimizing import Scheduling
from onward.cli.jobs.profile import report, time_steps
from onward.data import count_batches
from onward.data.samples import Batch
from onward.errors import OnwardError
from onward.passes import dumping_passes
from onward.training.checkpoint.run_folder import MODEL_FILE, REPORT_FILE, WEIGHTS_FILE
from onward.training.display import plain_console
from onward.training.evaluation import check_fit
from onward.training.fit import fit
from onward.training.plan import Plan
from onward.training.preparation.image_config import Convention
from onward.training.trainer import stepper_of


def train(
    job: Job,
    scheduling: Scheduling,
    *,
    quiet: bool,
    profile: bool = False,
    dump_passes: Path | None = None,
    **options: Any,
) -> None:
    """`options` are the rest of a `Plan`."""
    trainer, world, folder, card = job.trainer, stepper_of(job.trainer).world, job.folder, job.card
    if (profile or dump_passes) and stepper_of(trainer).eager:
        raise OnwardError("--profile and --dump-passes show a compiled step. Leave out --no-graph.")
    updates = count_batches(
        len(job.data.train), job.batch_size * stepper_of(trainer).accumulate, world.world_size
    )
    trainer.optimizer.schedule = scheduling.make(trainer.optimizer, job.epochs, updates)
    plan = Plan(job.epochs, job.batch_size, shuffle=True, **options)
    console = plain_console(quiet=quiet or world.global_rank > 0)
    summary.show(console, [*job.summary, *summary.of_recipe(trainer.optimizer), ("out", str(folder))])
    stored: dict[str, Any] = {"metadata": card.to_metadata(), "notes": job.notes}
    with (
        pointing_to_image_size(trainer.model, job.data),
        dumping_passes(None if world.global_rank else dump_passes),
    ):
        fit(stepper_of(trainer), job.data, None, plan, folder, verbose=not quiet, about=job.name, **stored)
    console.print(f"The curves are in {folder / REPORT_FILE}.")
    if (folder / WEIGHTS_FILE).exists() and not (folder / MODEL_FILE).exists():
        console.print(f"Wrote {folder / WEIGHTS_FILE}. Give it to other commands with --weights.")
    else:
        console.print(
            f"Wrote {folder / MODEL_FILE}. Use it with: onward predict {shlex.quote(str(folder))} DATA"
        )
    if job.data.info.kind == "image" and (card.mean or card.std):
        console.print(f"Other runtimes must feed it {Convention(card.mean, card.std)}.")
    if profile:  # last, as its steps change the weights
        timings, steps = time_steps(trainer, _first_batch(job))
        world.on_rank_zero(lambda: report(plain_console(), timings, steps, folder))


def compile_step(job: Job, out: Path | None) -> None:
    folder, rows = out or Path(f"{plain_name(job.name)}-step"), job.data.train
    check_fit(stepper_of(job.trainer), rows, job.batch_size)
    batch = _first_batch(job)
    job.trainer.export_step(folder, batch.inputs, batch.target)
    console = plain_console()
    summary.show(console, job.summary)
    console.print(f"Wrote {folder / 'step.onnx'} and {folder / 'state.safetensors'}.")


def _first_batch(job: Job) -> Batch:
    return job.data.train.take(np.arange(job.batch_size) % len(job.data.train))
