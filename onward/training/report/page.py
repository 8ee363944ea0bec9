"""Renders the report from its templates: one file, with no script and nothing to fetch."""

from functools import cache
from typing import TYPE_CHECKING

from onward.errors import printable
from onward.training.progress import Metrics
from onward.training.report.curves import SPLITS, curve
from onward.training.report.matrix import Matrix
from onward.training.report.subject import Subject

if TYPE_CHECKING:
    from jinja2 import Template

_MOST_EPOCHS_LISTED = 25
_TITLES = {
    f"{split}_{metric}": f"{SPLITS[split]} {metric}"
    for metric in ("accuracy", "loss")
    for split in ("val", "train")
}


def render(
    subject: Subject,
    history: list[Metrics],
    status: str,
    kept: int | None,
    matrix: Matrix | None,
    failure: str | None = None,
) -> bytes:
    """`kept` is the epoch whose weights are kept as the best."""
    listed = history[-_MOST_EPOCHS_LISTED:]
    if kept and kept < listed[0]["epoch"]:
        listed = [history[kept - 1], *listed]
    page = _template().render(
        subject=subject,
        history=history,
        status=status,
        kept=kept,
        matrix=matrix,
        failure=failure,
        curves=[curve(history, "loss"), curve(history, "accuracy")],
        columns=[key for key in reversed(_TITLES) if history[-1][key] is not None],
        listed=listed,
    )
    return page.encode(errors="replace")


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader  # imported late, since only a run with a folder needs it

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        # Spells out control characters in text. A macro's result is markup, and stays as it is.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals |= {"splits": SPLITS, "titles": _TITLES}
    environment.filters |= {
        "figure": _figure,
        "duration": _duration,
        "thousands": "{:,.0f}".format,
        "share_of": lambda part, whole: f"{part / whole:.1%}" if whole else "\N{EN DASH}",
    }
    return environment.get_template("page.html")


def _figure(value: float | None, metric: str) -> str:
    if value is None:
        return "\N{EN DASH}"
    if metric.endswith("accuracy"):
        return f"{value:.2%}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e3 else f"{value:.2e}" if value else "0"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes = round(seconds / 60)
    return f"{seconds / 60:.1f} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
