"""`onward train` and `onward compile`."""

import shlex
from pathlib import Path

import numpy as np

from onward.cli.jobs import summary
from onward.cli.jobs.job import Job, plain_name, set_up, suggesting_image_size
from onward.cli.jobs.optimizing import allows_recipe, make_schedule
from onward.cli.jobs.profile import report, time_steps
from onward.cli.options import DeviceOptions, SplitOptions, StepOptions, TrainOptions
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


def train(options: TrainOptions) -> None:
    job = set_up(options, automatic=allows_recipe(options.step.optimizer, options.schedule))
    run, stepper, optimizer = options.run, stepper_of(job.trainer), job.trainer.optimizer
    world, folder, card = stepper.world, job.folder, job.card
    if (run.profile or run.dump_passes) and stepper.eager:
        raise OnwardError("--profile and --dump-passes show a compiled step. Leave out --no-graph.")
    updates = count_batches(len(job.data.train), job.batch_size * options.accumulate, world.world_size)
    optimizer.schedule = make_schedule(options.schedule, optimizer, job.epochs, updates)
    plan = Plan(
        job.epochs,
        job.batch_size,
        shuffle=True,
        resume=run.resume,
        checkpoint_every=run.checkpoint_every,
        patience=run.patience,
        keep_best=run.keep_best,
        monitor=run.monitor,
        tensorboard=run.tensorboard,
        metrics=job.metrics,
        scores_a_sample=not job.task.is_slow_to_score,
    )
    console = plain_console(quiet=run.quiet or world.global_rank > 0)
    recipe = summary.of_recipe(optimizer, has_targets=job.data.train.target is not None)
    summary.show(console, [*job.summary, *recipe, ("out", str(folder))])
    with (
        suggesting_image_size(stepper.model, job.data),
        dumping_passes(None if world.global_rank else run.dump_passes),
    ):
        fit(
            stepper,
            job.data,
            None,
            plan,
            folder,
            verbose=not run.quiet,
            metadata=card.to_metadata(),
            about=job.name,
            notes=job.notes,
            pretrained=job.pretrained,
            companions=job.companions,
        )
    console.print(f"The curves are in {folder / REPORT_FILE}.")
    if (folder / WEIGHTS_FILE).exists() and not (folder / MODEL_FILE).exists():
        console.print(f"Wrote {folder / WEIGHTS_FILE}. Give it to other commands with --weights.")
    else:
        console.print(
            f"Wrote {folder / MODEL_FILE}. Use it with: onward predict {shlex.quote(str(folder))} DATA"
        )
    if job.data.info.kind == "image" and (card.mean or card.std):
        console.print(f"Other runtimes must feed it {Convention(card.mean, card.std)}.")
    if run.profile:  # it comes last, because its steps change the weights
        timings, steps = time_steps(job.trainer, _first_batch(job))
        world.on_rank_zero(lambda: report(plain_console(), timings, steps, folder))


def compile_step(step: StepOptions, out: Path | None) -> None:
    options = TrainOptions(step=step, splits=SplitOptions(augment=False), device=DeviceOptions("cpu"))
    job = set_up(options, automatic=False)
    folder, rows = out or Path(f"{plain_name(job.name)}-step"), job.data.train
    check_fit(stepper_of(job.trainer), rows, job.batch_size)
    batch = _first_batch(job)
    job.trainer.export_step(folder, batch.inputs, batch.target)
    console = plain_console()
    summary.show(console, job.summary)
    console.print(f"Wrote {folder / 'step.onnx'} and {folder / 'state.safetensors'}.")


def _first_batch(job: Job) -> Batch:
    return job.data.train.take(np.arange(job.batch_size) % len(job.data.train))
