"""`onward inspect`."""

from onward.cli import flags


def inspect(model: flags.TrainedModel, *, as_json: flags.AsJson = False, tuning: flags.TuningFlags) -> None:
    """Show a file's inputs, outputs and weights, and whether it can be trained."""
    from onward.cli import jobs

    jobs.report(model, jobs.Tuning(**vars(tuning)), as_json=as_json)
