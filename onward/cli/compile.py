"""`onward compile`."""

from pathlib import Path
from typing import Annotated

from onward.cli import flags
from onward.cli.flags import flag


def compile_step(
    model: flags.Model,
    data: flags.Data,
    *,
    out: Annotated[
        Path | None, flag(None, "The folder to write (MODEL-DATA-step).", "--out", "-o", metavar="DIR")
    ] = None,
    batch_size: flags.BatchSize = None,
    seed: flags.Seed = 0,
    reading: flags.DataFlags,
    tuning: flags.TuningFlags,
    loss: flags.LossFlags,
    optimizer: flags.OptimizerFlags,
    precision: flags.Precision = "fp32",
    memory: flags.MemoryFlags,
) -> None:
    """Write one training step as standard ONNX, so that any runtime can train."""
    from onward.cli import jobs
    from onward.cli.catalog import open_model

    job = jobs.set_up(
        open_model(model, jobs.Tuning(**vars(tuning)), seed),
        data,
        jobs.Reading(**vars(reading)),
        loss=vars(loss),
        optimizer=vars(optimizer),
        engine={"precision": precision, "seed": seed, "device": "cpu", **vars(memory)},
        batch_size=batch_size,
    )
    jobs.compile_step(job, out)
