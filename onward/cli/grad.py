"""`onward grad`."""

from pathlib import Path
from typing import Annotated

from onward.cli import flags
from onward.cli.flags import flag


def grad(
    model: flags.TrainedModel,
    *,
    wrt: Annotated[
        list[str] | None, flag(None, "An input or a weight (all trainable weights).", metavar="NAME")
    ] = None,
    of: Annotated[
        list[str] | None, flag(None, "An output (all floating-point ones).", metavar="NAME")
    ] = None,
    shape: Annotated[
        list[str] | None,
        flag(None, "The sizes of an input with dynamic axes: x=8,3,32,32.", metavar="NAME=SIZES"),
    ] = None,
    out: Annotated[
        Path | None, flag(None, "The file to write (MODEL.grad.onnx).", "--out", "-o", metavar="FILE")
    ] = None,
) -> None:
    """Write a model's gradient, the vector-Jacobian product, as standard ONNX."""
    from onward.cli import jobs

    jobs.write_gradient(model, wrt, of, shape or [], out)
