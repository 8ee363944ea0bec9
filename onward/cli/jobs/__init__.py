"""What the commands do, from names, paths and plain settings. Internal."""

from onward.cli.jobs.apply import evaluate, predict
from onward.cli.jobs.files import export_model, write_gradient
from onward.cli.jobs.inspecting import report
from onward.cli.jobs.job import set_up
from onward.cli.jobs.optimizing import Scheduling, allows_recipe
from onward.cli.jobs.sources import Reading
from onward.cli.jobs.training import compile_step, train
from onward.cli.jobs.tuning import Tuning

__all__ = [
    "Reading",
    "Scheduling",
    "Tuning",
    "allows_recipe",
    "compile_step",
    "evaluate",
    "export_model",
    "predict",
    "report",
    "set_up",
    "train",
    "write_gradient",
]
