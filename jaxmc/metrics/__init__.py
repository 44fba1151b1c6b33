"""Metrics of held-out scores, with certified ends and sampling intervals."""

from jaxmc.metrics._evaluate import evaluate
from jaxmc.metrics._plots import plot_confusion, plot_reliability
from jaxmc.metrics._result import Evaluation, Metric

__all__ = ["Evaluation", "Metric", "evaluate", "plot_confusion", "plot_reliability"]
