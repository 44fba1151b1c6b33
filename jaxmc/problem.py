"""The training problem, and its primal and dual objectives.

P(W) = (1/n) Σ_i s_i L(W φ(x_i), y_i) + (lam/2)‖W‖²
D(a) = (1/n) Σ_i s_i [a_i·b_i - Ω(a_i)] - (lam/2)‖V(a)‖²
V(a) = Σ_i φ(x_i) ⊗ α_i,    α_i = C s_i (Σ_j a_ij·e_y - a_i),    C = 1/(lam·n)
"""

import dataclasses
from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._rounding import norm
from jaxmc.features._dense import Dense
from jaxmc.losses._base import Loss, among_rivals, is_label, relative_scores

__all__ = ["Problem", "dual_objective", "primal_objective", "project_dual"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A pytree made by `make_problem`. `lam`, `weights` and the loss's parameters are leaves."""

    features: Dense
    labels: Array
    weights: Array
    lam: Array
    loss: Loss
    mask: Array | None
    cost: Array | None
    num_classes: int = dataclasses.field(metadata={"static": True})

    @property
    def num_rows(self) -> int:
        """n, whatever the weights."""
        return self.labels.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The precision of every computation on this problem."""
        return self.features.x.dtype

    @property
    def _params_shape(self) -> tuple[int, int]:
        return self.features.width, self.num_classes

    @property
    def _dual_shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_classes

    @property
    def _row_costs(self) -> Array:
        """C·s_i: the weights of the losses in P/lam.

        Traced values were never validated, so a bad one becomes NaN, which no certificate passes.
        """
        valid = (self.weights >= 0) & (self.lam > 0)
        return jnp.where(valid, self.weights / self.lam / self.num_rows, jnp.nan)

    @property
    def _reach(self) -> Array:
        """M_i: no score difference of row i moves by more than M_i·‖ΔW‖."""
        return 2**0.5 * self.features.norms

    def _without(self, row: Array) -> Self:
        """The problem with s_row = 0, and the same lam·n. A row out of range gives NaN."""
        index = jnp.arange(self.num_rows)
        weights = jnp.where(index == row, 0, self.weights)
        return dataclasses.replace(
            self, weights=jnp.where((row >= 0) & (row < self.num_rows), weights, jnp.nan)
        )

    def _take(self, rows: Array) -> Self:
        """The problem of some rows alone, at the same C."""
        return dataclasses.replace(
            self,
            features=self.features.take(rows),
            labels=self.labels[rows],
            weights=self.weights[rows],
            lam=self.lam * (self.num_rows / len(rows)),
            mask=None if self.mask is None else self.mask[rows],
            cost=None if self.cost is None else self.cost[rows],
        )

    def _violations(self, scores: Array) -> Array:
        return self.loss.violations(scores, self.labels, mask=self.mask, cost=self.cost)

    def _violation_change(self, direction: Array) -> Array:
        """The change of the violations for a change of the parameters; finite everywhere."""
        return relative_scores(self.features.scores(direction), self.labels)

    def _on_rivals(self, values: Array, fill: float = 0.0) -> Array:
        return among_rivals(values, self.labels, self.mask, fill)

    def _coefficients(self, dual: Array) -> Array:
        """α."""
        at_label = is_label(self.labels, self.num_classes)
        return self._row_costs[:, None] * jnp.where(at_label, dual.sum(-1, keepdims=True), -dual)

    def _dual_params(self, dual: Array) -> Array:
        """V(a), which is the solution at the optimal dual."""
        return self.features.adjoint(self._coefficients(dual))

    def _dual_lengths(self, dual: Array) -> Array:
        """‖φ(x_i) ⊗ α_i‖ for each row."""
        coefficients = self._coefficients(dual)
        return jnp.where(coefficients.any(1), self.features.norms * norm(coefficients, 1), 0)

    def _objective(self, losses: Array, params: Array) -> Array:
        return jnp.mean(self.weights * losses) + self.lam / 2 * jnp.sum(params * params)

    def _conjugates(self, dual: Array) -> Array:
        """Ω(a_i), and +inf for an infeasible row, whatever its weight."""
        stray = (self._on_rivals(dual) != dual).any(-1)
        return jnp.where(stray, jnp.inf, self.loss.conjugate(dual))


def primal_objective(problem: Problem, params: ArrayLike) -> Array:
    """P(W) for (d, c) parameters: Zhang (2004), eq. 3."""
    params = jnp.asarray(params, problem.dtype)
    chex.assert_shape(params, problem._params_shape)
    losses = problem.loss.value(problem._violations(problem.features.scores(params)))
    return problem._objective(losses, params)


def dual_objective(problem: Problem, dual: ArrayLike) -> Array:
    """D(a) for an (n, c) dual that is zero off the rivals; -inf if it is infeasible."""
    dual = jnp.asarray(dual, problem.dtype)
    chex.assert_shape(dual, problem._dual_shape)
    conjugates = problem._conjugates(dual)
    margins = problem._on_rivals(problem._violations(jnp.zeros_like(dual)))
    terms = conjugates - (dual * margins).sum(-1)
    value = -problem._objective(terms, problem._dual_params(dual))
    return jnp.where(jnp.isfinite(conjugates).all(), value, -jnp.inf)


def project_dual(problem: Problem, dual: ArrayLike) -> Array:
    """The feasible dual that is nearest to an (n, c) array."""
    dual = jnp.asarray(dual, problem.dtype)
    chex.assert_shape(dual, problem._dual_shape)
    return problem.loss._project(problem._on_rivals(dual, -jnp.inf))
