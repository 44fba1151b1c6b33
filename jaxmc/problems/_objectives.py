"""The objectives, open to problems of other types than `Problem`."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxmc._dispatch import generic
from jaxmc.problems.flat import _beta_form, _certificate, _problem

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _opened(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    opened = generic(function)
    opened.__module__ = __name__  # Pickle finds a function by its module and name.
    return opened


certify = _opened(_certificate.certify)
dual_objective = _opened(_problem.dual_objective)
duality_gap = _opened(_certificate.duality_gap)
optimal_beta = _opened(_beta_form.optimal_beta)
partial_dual_objective = _opened(_beta_form.partial_dual_objective)
primal_objective = _opened(_problem.primal_objective)
project_dual = _opened(_problem.project_dual)
representer = _opened(_beta_form.representer)
