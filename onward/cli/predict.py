"""`onward predict`."""

from pathlib import Path
from typing import Annotated

import typer

from onward.cli import flags
from onward.cli.flags import flag

_DATA = (
    "A built-in name, a table, a .npz or .npy file, an image or a folder of images. For a text model also a "
    "text, a file of one a line, or - for stdin."
)


def predict(
    model: flags.TrainedModel,
    data: Annotated[str, typer.Argument(metavar="DATA", help=_DATA)],
    *,
    out: Annotated[
        Path | None,
        flag(None, "A .csv or .jsonl file, or .npy for the raw output.", "--out", "-o", metavar="FILE"),
    ] = None,
    raw: Annotated[bool, flag(None, "Give the model's output as it is, not labels.", "--raw")] = False,
    batch_size: flags.BatchSize = None,
    reading: flags.DataFlags,
    weights: flags.Weights = None,
    where: flags.DeviceFlags,
    target: flags.Target = None,
) -> None:
    """Print a model's answer for each row: a table on a terminal, and CSV elsewhere.

    Every row is answered, also of the data that the model was trained on with --val-split.
    """
    from onward.cli import jobs
    from onward.cli.catalog import open_model

    source = open_model(model, jobs.Tuning(weights=weights))
    jobs.predict(
        source,
        data,
        jobs.Reading(**vars(reading)),
        out=out,
        raw=raw,
        batch_size=batch_size,
        engine={"target": target, **where.settings()},
    )
