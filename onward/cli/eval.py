"""`onward eval`."""

from onward.cli import flags


def evaluate(
    model: flags.TrainedModel,
    data: flags.Data,
    *,
    batch_size: flags.BatchSize = None,
    as_json: flags.AsJson = False,
    reading: flags.DataFlags,
    weights: flags.Weights = None,
    loss: flags.LossFlags,
    where: flags.DeviceFlags,
    precision: flags.Precision = "fp32",
    graph: flags.Graph = True,
    target: flags.Target = None,
) -> None:
    """Print a model's loss and accuracy on the held-out rows, or on all if there are none.

    Of the data that it was trained on with --val-split, those are the rows that were held out then.
    """
    from onward.cli import jobs
    from onward.cli.catalog import open_model

    jobs.evaluate(
        open_model(model, jobs.Tuning(weights=weights)),
        data,
        jobs.Reading(**vars(reading)),
        loss=vars(loss),
        engine={"precision": precision, "graph": graph, "target": target, **where.settings()},
        batch_size=batch_size,
        as_json=as_json,
    )
