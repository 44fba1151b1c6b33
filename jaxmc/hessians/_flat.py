"""∇²R + gain·Σ_i C s_i Φ_iᵀS_iΦ_i, for the Laplacians S_i of a `Curvature`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve, plus_identity
from jaxmc.features._dense import Dense
from jaxmc.hessians import _dense, _lists, _preconditioners
from jaxmc.hessians._base import Hessian
from jaxmc.hessians._envelope import Envelope
from jaxmc.hessians._free import FreeQuadratic
from jaxmc.hessians._quadratic import Quadratic
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem, FreeProblem

# Conjugate gradients beat factorising above these many parameters.
_SMOOTH_DIRECT_SIZE = 128
_HINGE_DIRECT_SIZE = 1280


def can_store(problem: FlatProblem) -> bool:
    """Whether the Hessian is small enough to build and factorise many times."""
    return _dense.can_store(problem) or _lists.can_store(problem)


def is_factorised(problem: FlatProblem) -> bool:
    """Whether a single solve is worth that."""
    largest = _SMOOTH_DIRECT_SIZE if problem.loss.smooth else _HINGE_DIRECT_SIZE
    small = problem.features.width * problem.num_classes <= largest
    return _lists.can_store(problem) or (_dense.can_store(problem) and small)


def solving_entries(problem: FlatProblem) -> int:
    """About the size of the largest matrix that `solve` holds."""
    width, classes = problem.features.width, problem.num_classes
    return (width * classes) ** 2 if _dense.can_store(problem) else width * min(width, 1024)


@dataclasses.dataclass(frozen=True)
class FlatHessian(Hessian):
    """For a loss that is not smooth, it is that of the augmented Lagrangian at this `gain`."""

    problem: FlatProblem
    quadratic: Quadratic | FreeQuadratic | Envelope
    curvature: Curvature
    gain: Array | float = 1.0
    moments: Array | None = None
    """For the preconditioner: the `mean_moments` of an earlier curvature."""

    @classmethod
    def at(cls, problem: FlatProblem, vector: Array) -> Self:
        """The exact one of a smooth loss."""
        quadratic: Quadratic | FreeQuadratic
        if isinstance(problem, FreeProblem):
            quadratic = FreeQuadratic.exact(problem, vector)
        else:
            quadratic = Quadratic.exact(problem, vector)
        problem, vector = problem.for_solvers(vector)
        loss, violations = problem.row_loss, problem.violations(problem.features.scores(vector))
        curvature = loss.curvature(loss.maximizer(violations), violations, 1)
        return cls(problem, quadratic, curvature)

    def times(self, vector: Array) -> Array:
        return self.quadratic.apply(self.problem, vector) + self.data_times(vector)

    def data_times(self, vector: Array) -> Array:
        """The losses' part of the product."""
        loss = self.problem.loss
        if isinstance(self.problem.features, Dense) and loss.smooth and not loss.centered:
            return self.gain * _dense.data_product(self.problem, self.curvature, vector)
        change = self.curvature.apply(self.problem.violation_change(vector))
        return -self.gain * self.problem.dual_vector(change)

    def data_matrix(self, weights: Array | float = 1.0) -> Array:
        """The losses' part as a matrix, with each row's term times its weight, if `can_store`.

        It acts on `params.T.ravel()`, which has one block for each class.
        """
        storage = _lists if self.problem.features.joint else _dense
        weights = self.gain * self.problem.row_costs * weights
        return _dense.over_shards(storage.data_hessian, self.problem, self.curvature, weights)

    def preconditioner(self) -> Callable[[Array], Array]:
        costs = self.gain * self.problem.row_costs
        arguments = self.quadratic.beta, self.curvature, costs, self.moments
        return _preconditioners.by_features(self.problem.penalized, *arguments)

    def inner(self, first: Array, second: Array) -> Array:
        return self.problem.features.inner(first, second).sum()

    def squared_size(self, residual: Array) -> Array:
        return self.inner(residual * self.quadratic.beta, residual)

    def solve(self, vector: Array, tol: Array) -> Array:
        problem = self.problem
        if is_factorised(problem):
            factor = cholesky(plus_identity(self.data_matrix() + self.quadratic.less_identity()))
            return factor_solve(factor, vector.T.ravel()).reshape(vector.T.shape).T
        if problem.loss.smooth:
            return self.conjugate_gradients(vector, tol)
        if problem.num_rows < 1024 or not isinstance(problem.features, Dense):
            # With a kernel, a first step of length 1 settles the rows without curvature exactly.
            # Only so do the parameters of rows that are no longer support vectors return to zero.
            return self.conjugate_gradients(vector, tol, forced=int(problem.features.implicit))

        # Only the rows at a hinge's kink have curvature, and near the optimum they are few.
        order, curved = _dense.curved_first(self.curvature, problem.row_costs)

        def on_first(count: int) -> Array:
            rows = order[:count]
            curvature = jax.tree.map(lambda field: field[rows], self.curvature)
            part = dataclasses.replace(self, problem=problem.take(rows), curvature=curvature)
            return part.conjugate_gradients(vector, tol)

        counts = (problem.num_rows // 4, problem.num_rows)
        branch = (curved > jnp.array(counts)).sum()
        return jax.lax.switch(branch, [functools.partial(on_first, count) for count in counts])
