"""Figures beside the loss: the metrics with names, and the user's own."""

from onward.training.metrics.metric import ACCURACY, Metric, MetricLike, MetricsLike, find_metrics

__all__ = ["ACCURACY", "Metric", "MetricLike", "MetricsLike", "find_metrics"]
