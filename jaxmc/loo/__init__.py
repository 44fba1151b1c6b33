"""Exact leave-one-out: screening, refits and a certificate for each row."""

from jaxmc.loo._driver import leave_one_out
from jaxmc.loo._estimate import estimated_loss, estimated_scores
from jaxmc.loo._folds import folds, one_of_each_class
from jaxmc.loo._journal import Journal
from jaxmc.loo._refit import refit
from jaxmc.loo._result import LeaveOneOut

__all__ = [
    "Journal",
    "LeaveOneOut",
    "estimated_loss",
    "estimated_scores",
    "folds",
    "leave_one_out",
    "one_of_each_class",
    "refit",
]
