"""The axes and points of a chart that shows a metric over the epochs."""

import math
from collections.abc import Callable

from onward.training.progress import Metrics

SPLITS = {"train": "training", "val": "held-out"}
_TITLES = {"top5": "Top-5 accuracy", "miou": "Mean IoU", "auc": "AUC", "rmse": "RMSE", "mae": "MAE"}

# Values that span more than this factor get a logarithmic axis.
_LINEAR_SPAN = 50

_Points = list[tuple[int, float]]


class Curve:
    """`x` and `y` turn an epoch and a value into SVG coordinates."""

    width, height, left, right, top, bottom = 480, 260, 54, 466, 12, 222

    def __init__(self, metric: str, series: dict[str, _Points], epochs: int, *, percent: bool) -> None:
        values = [value for points in series.values() for _, value in points]
        low, high = min(values), max(values)
        logarithmic = not percent and 0 < low < high / _LINEAR_SPAN
        ticks = _decades(low, high) if logarithmic else _value_ticks(low, high, percent=percent)
        self.metric, self.series = metric, series
        self.title = _TITLES.get(metric, metric.capitalize()) + (", on a log scale" if logarithmic else "")
        self.x = _scale(1, epochs, self.left + 10, self.right - 10)
        self.y = _scale(ticks[0], ticks[-1], self.bottom, self.top, math.log if logarithmic else float)
        self.ticks = {tick: f"{tick * 100:g}%" if percent else f"{tick:g}" for tick in ticks}
        marked = range(1, epochs + 1) if epochs <= 12 else [1, *map(round, _round_ticks(1, epochs, 1)[1:])]
        self.epoch_ticks = [epoch for epoch in marked if epoch <= epochs]

    def polyline(self, points: _Points) -> str:
        return " ".join(f"{self.x(epoch)} {self.y(value)}" for epoch, value in points)


def curve(history: list[Metrics], metric: str, *, percent: bool) -> Curve | None:
    """None if no epoch has a finite value of the metric."""
    series = {split: points for split in SPLITS if (points := _finite(history, f"{split}_{metric}"))}
    return Curve(metric, series, len(history), percent=percent) if series else None


def _finite(history: list[Metrics], key: str) -> _Points:
    return [(m["epoch"], m[key]) for m in history if m.get(key) is not None and math.isfinite(m[key])]


def _round_ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers, from at most `low` to at least `high`."""
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _value_ticks(low: float, high: float, *, percent: bool) -> list[float]:
    is_share = percent and 0 <= low <= high <= 1
    if high - low <= abs(high) * 1e-4:
        margin = abs(high) * 0.1 or 0.1
        low, high = low - margin, high + margin
    return _round_ticks(max(low, 0), min(high, 1)) if is_share else _round_ticks(low, high)


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + step, step)]


def _scale(
    low: float, high: float, start: int, end: int, warp: Callable[[float], float] = float
) -> Callable[[float], float]:
    origin, span = warp(low), warp(high) - warp(low)
    return lambda value: round(start + (end - start) * ((warp(value) - origin) / span if span else 0.5), 1)
