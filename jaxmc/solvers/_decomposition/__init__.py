"""Solving the dual on a working set of rows at a time."""

from jaxmc.solvers._decomposition._solver import Decomposition

__all__ = ["Decomposition"]
