"""Hands the built-in models to the jobs, which may not import them."""

from onward import models
from onward.cli.jobs.sources import Catalog, ModelSource
from onward.cli.jobs.tuning import Tuning
from onward.models.catalog import TABLE_DEFAULTS, takes_text


def open_model(name: str, tuning: Tuning, seed: int = 0) -> ModelSource:
    catalog = Catalog(
        models.MODELS, models.build, models.defaults, models.TrainingDefaults(), TABLE_DEFAULTS, takes_text
    )
    return ModelSource(name, catalog, tuning, seed)
