"""What the commands do, from names, paths and plain settings. Internal."""

from onward.training.jobs.apply import evaluate, predict
from onward.training.jobs.files import export_model, write_gradient
from onward.training.jobs.inspecting import report
from onward.training.jobs.job import set_up
from onward.training.jobs.optimizing import Scheduling, allows_recipe
from onward.training.jobs.sources import Reading
from onward.training.jobs.training import compile_step, train
from onward.training.jobs.tuning import Tuning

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
