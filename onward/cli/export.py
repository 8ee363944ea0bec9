"""`onward export`."""

from pathlib import Path
from typing import Annotated

from onward.cli import flags
from onward.cli.flags import flag


def export(
    model: flags.Model,
    *,
    out: Annotated[
        Path | None,
        flag(None, "An .onnx file, or .safetensors for the weights alone.", "--out", "-o", metavar="FILE"),
    ] = None,
    seed: flags.Seed = 0,
    data: Annotated[
        str | None, flag("Data", "Sizes a model that is not a file yet.", "--data", metavar="DATA")
    ] = None,
    reading: flags.DataFlags,
    tuning: flags.TuningFlags,
) -> None:
    """Write a model or a run as an .onnx file, or its weights as safetensors."""
    from onward.cli import jobs
    from onward.cli.catalog import open_model

    jobs.export_model(
        open_model(model, jobs.Tuning(**vars(tuning)), seed), data, jobs.Reading(**vars(reading)), out
    )
