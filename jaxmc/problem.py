"""The training problem, and its primal and dual objectives.

P(W) = (1/n) Σ_i s_i L(W φ(x_i), y_i) + (lam/2)‖W‖²_{2,p}
D(a) = (1/n) Σ_i s_i [a_i·b_i - Ω(a_i)] - (lam/2)‖V(a)‖²_{2,p*}
V(a) = Σ_i φ(x_i) ⊗ α_i,    α_i = C s_i (Σ_j a_ij·e_y - a_i),    C = 1/(lam·n)
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._inputs import is_traced
from jaxmc._numerics.indices import same_index
from jaxmc._regularizers import Euclidean, Regularizer
from jaxmc._rounding import root, underflow
from jaxmc.features._base import Features
from jaxmc.features._joint import Joint
from jaxmc.losses._base import Loss, among_rivals, is_label, relative_scores

__all__ = ["Problem", "dual_objective", "primal_objective", "project_dual"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A pytree made by `make_problem`. `lam`, `weights` and all real parameters are leaves."""

    features: Features
    labels: Array
    weights: Array
    lam: Array
    loss: Loss
    mask: Array | None
    cost: Array | None
    num_classes: int = dataclasses.field(metadata={"static": True})
    _regularizer: Regularizer = dataclasses.field(default_factory=Euclidean)

    @property
    def num_rows(self) -> int:
        """n, whatever the weights."""
        return self.labels.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The precision of every computation on this problem."""
        return self.features.dtype

    @property
    def norm_order(self) -> Array | float:
        """p."""
        return self._regularizer.order

    @property
    def _euclidean(self) -> bool:
        return isinstance(self._regularizer, Euclidean)

    @property
    def _row_loss(self) -> Loss:
        """The loss as a function of `_violations`."""
        return self.loss._with_cost(self.cost)

    @property
    def _params_shape(self) -> tuple[int, ...]:
        width = self.features.width
        return (width,) if self.features.joint else (width, self.num_classes)

    @property
    def _num_blocks(self) -> int:
        return 1 if self.features.joint else self.num_classes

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
        """M_i: no score difference of row i moves by more than M_i·‖ΔW‖_{2,p}."""
        return 2 ** (1 / self._regularizer.dual_order) * self.features.norms

    def _require_strong_convexity(self, what: str, advice: str) -> None:
        if not is_traced(self.norm_order) and np.asarray(self.norm_order) == 1:
            raise ValueError(f"{what} needs norm_order > 1: {advice}")

    def _without(self, row: Array) -> Self:
        """The problem with s_row = 0, and the same lam·n. A row out of range gives NaN."""
        removed = same_index(jnp.asarray(row), jnp.arange(self.num_rows))
        weights = jnp.where(removed, 0, self.weights)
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
        if self.loss._centered:
            scores = less_mean(scores)
        return self.loss.violations(scores, self.labels, mask=self.mask, cost=self.cost)

    def _violation_change(self, direction: Array) -> Array:
        """The change of the violations for a change of the vector; finite everywhere."""
        return self._relative_scores(self.features.scores(direction))

    def _relative_scores(self, scores: Array) -> Array:
        return less_mean(scores) if self.loss._centered else relative_scores(scores, self.labels)

    def _on_rivals(self, values: Array, fill: float = 0.0) -> Array:
        return among_rivals(values, self.labels, self.mask, fill)

    def _coefficients(self, dual: Array) -> Array:
        """α."""
        if self.loss._centered:
            return -self._row_costs[:, None] * less_mean(dual)
        at_label = is_label(self.labels, self.num_classes)
        return self._row_costs[:, None] * jnp.where(at_label, dual.sum(-1, keepdims=True), -dual)

    def _dual_vector(self, dual: Array) -> Array:
        """V(a)."""
        return self.features.adjoint(self._coefficients(dual))

    def _lengths(self, vector: Array) -> Array:
        """The length of each class block."""
        return root(self.features.inner(vector, vector))

    def _dual_lengths(self, dual: Array) -> Array:
        """‖φ(x_i) ⊗ α_i‖_{2,p*} for each row."""
        coefficients = self._coefficients(dual)
        if isinstance(self.features, Joint):
            return self.features.bounded_terms(coefficients).length
        lengths = self._regularizer.dual_norm(jnp.abs(coefficients))
        lengths += underflow(self.num_classes, self.dtype) ** 0.5
        return jnp.where(coefficients.any(1), self.features.norms * lengths, 0)

    def _objective(self, losses: Array, penalty: Array) -> Array:
        return jnp.mean(self.weights * losses) + self.lam * penalty

    def _conjugates(self, dual: Array) -> Array:
        """Ω(a_i), and +inf for an infeasible row, whatever its weight."""
        stray = (self._on_rivals(dual) != dual).any(-1)
        return jnp.where(stray, jnp.inf, self._row_loss.conjugate(dual))

    def _as_params(self, params: ArrayLike) -> Array:
        params = jnp.asarray(params, self.dtype)
        chex.assert_shape(params, self._params_shape)
        return params

    def _as_dual(self, dual: ArrayLike) -> Array:
        dual = jnp.asarray(dual, self.dtype)
        chex.assert_shape(dual, self._dual_shape)
        return dual

    def _dual_value(self, dual: Array, penalty: Callable[[Array], Array]) -> Array:
        """D(a), for a penalty on the squared lengths of V(a)."""
        conjugates, vector = self._conjugates(dual), self._dual_vector(dual)
        margins = self._on_rivals(self._violations(jnp.zeros_like(dual)))
        terms = conjugates - (dual * margins).sum(-1)
        value = -self._objective(terms, penalty(self.features.inner(vector, vector)))
        return jnp.where(jnp.isfinite(conjugates).all(), value, -jnp.inf)


def less_mean(values: Array) -> Array:
    """The values centred over the classes."""
    return values - values.mean(-1, keepdims=True)


def primal_objective(problem: Problem, params: ArrayLike) -> Array:
    """P(W): Zhang (2004), eq. 3, and Lei et al. (2015), Problem (P)."""
    features = problem.features
    vector = features.lift(problem._as_params(params))
    losses = problem._row_loss.value(problem._violations(features.scores(vector)))
    return problem._objective(losses, problem._regularizer.value(features.inner(vector, vector)))


def dual_objective(problem: Problem, dual: ArrayLike) -> Array:
    """D(a) for an (n, c) dual that is zero off the rivals; -inf if it is infeasible.

    This is lam times the complete dual of Lei et al. (2015), Problem 11.
    """
    return problem._dual_value(problem._as_dual(dual), problem._regularizer.conjugate)


def project_dual(problem: Problem, dual: ArrayLike) -> Array:
    """The feasible dual that is nearest to an (n, c) array."""
    return problem._row_loss._project(problem._on_rivals(problem._as_dual(dual), -jnp.inf))
