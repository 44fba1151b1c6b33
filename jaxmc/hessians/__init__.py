"""Second-order information at a point: products, approximate inverses and factorisations."""

from jax import Array

from jaxmc.hessians._base import Hessian
from jaxmc.hessians._chain import ChainHessian
from jaxmc.hessians._flat import FlatHessian, can_store, is_factorised, solving_entries
from jaxmc.problems import ChainProblem, FlatProblem, Problem

__all__ = ["FlatHessian", "Hessian", "at", "can_store", "is_factorised", "solving_entries"]


def at(problem: Problem, vector: Array) -> Hessian:
    """The Hessian of a problem with a smooth loss."""
    if isinstance(problem, FlatProblem):
        return FlatHessian.at(problem, vector)
    assert isinstance(problem, ChainProblem)
    return ChainHessian(problem, vector)
