"""The training data that an estimator keeps on request."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmc.problems import FlatProblem, make_problem


class Kept(NamedTuple):
    """In NumPy and SciPy, since unpickling would round JAX's arrays where x64 is off."""

    x: Any
    """With the constant feature of a penalised intercept."""
    labels: np.ndarray
    sample_weight: np.ndarray
    options: dict[str, Any]
    """The further arguments of `make_problem`, as they were at the fit."""

    def copy(self) -> Self:
        """One that no later change to the user's arrays can reach."""
        options = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in self.options.items()}
        return type(self)(self.x.copy(), self.labels, self.sample_weight.copy(), options)

    def problem(self, classes: np.ndarray) -> FlatProblem:
        """The one that was solved, without its padding."""
        problem = make_problem(self.x, self.labels, **self.options)
        return dataclasses.replace(problem, class_labels=tuple(classes.tolist()))
