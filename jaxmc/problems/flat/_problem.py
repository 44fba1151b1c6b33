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
from jaxmc._numerics.rounding import root, underflow
from jaxmc.features._base import Features
from jaxmc.features._joint import Joint
from jaxmc.losses._base import Loss, among_rivals, is_label, relative_scores
from jaxmc.regularizers._block_norm import Euclidean, Regularizer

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
    regularizer: Regularizer = dataclasses.field(default_factory=Euclidean)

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
        return self.regularizer.order

    @property
    def euclidean(self) -> bool:
        return isinstance(self.regularizer, Euclidean)

    @property
    def row_loss(self) -> Loss:
        """The loss as a function of `_violations`."""
        return self.loss.with_cost(self.cost)

    @property
    def params_shape(self) -> tuple[int, ...]:
        width = self.features.width
        return (width,) if self.features.joint else (width, self.num_classes)

    @property
    def num_blocks(self) -> int:
        return 1 if self.features.joint else self.num_classes

    @property
    def dual_shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_classes

    @property
    def row_costs(self) -> Array:
        """C·s_i: the weights of the losses in P/lam.

        Traced values were never validated, so a bad one becomes NaN, which no certificate passes.
        """
        valid = (self.weights >= 0) & (self.lam > 0)
        return jnp.where(valid, self.weights / self.lam / self.num_rows, jnp.nan)

    @property
    def reach(self) -> Array:
        """M_i: no score difference of row i moves by more than M_i·‖ΔW‖_{2,p}."""
        return 2 ** (1 / self.regularizer.dual_order) * self.features.norms

    def require_strong_convexity(self, what: str, advice: str) -> None:
        if not is_traced(self.norm_order) and np.asarray(self.norm_order) == 1:
            raise ValueError(f"{what} needs norm_order > 1: {advice}")

    def without(self, row: Array) -> Self:
        """The problem with s_row = 0, and the same lam·n. A row out of range gives NaN."""
        removed = same_index(jnp.asarray(row), jnp.arange(self.num_rows))
        weights = jnp.where(removed, 0, self.weights)
        return dataclasses.replace(
            self, weights=jnp.where((row >= 0) & (row < self.num_rows), weights, jnp.nan)
        )

    def take(self, rows: Array) -> Self:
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

    def violations(self, scores: Array) -> Array:
        if self.loss.centered:
            scores = less_mean(scores)
        return self.loss.violations(scores, self.labels, mask=self.mask, cost=self.cost)

    def violation_change(self, direction: Array) -> Array:
        """The change of the violations for a change of the vector; finite everywhere."""
        return self.relative_scores(self.features.scores(direction))

    def relative_scores(self, scores: Array) -> Array:
        return less_mean(scores) if self.loss.centered else relative_scores(scores, self.labels)

    def on_rivals(self, values: Array, fill: float = 0.0) -> Array:
        return among_rivals(values, self.labels, self.mask, fill)

    def coefficients(self, dual: Array) -> Array:
        """α."""
        if self.loss.centered:
            return -self.row_costs[:, None] * less_mean(dual)
        at_label = is_label(self.labels, self.num_classes)
        return self.row_costs[:, None] * jnp.where(at_label, dual.sum(-1, keepdims=True), -dual)

    def dual_vector(self, dual: Array) -> Array:
        """V(a)."""
        return self.features.adjoint(self.coefficients(dual))

    def block_lengths(self, vector: Array) -> Array:
        """The length of each class block."""
        return root(self.features.inner(vector, vector))

    def dual_lengths(self, dual: Array) -> Array:
        """‖φ(x_i) ⊗ α_i‖_{2,p*} for each row."""
        coefficients = self.coefficients(dual)
        if isinstance(self.features, Joint):
            return self.features.bounded_terms(coefficients).length
        lengths = self.regularizer.dual_norm(jnp.abs(coefficients))
        lengths += underflow(self.num_classes, self.dtype) ** 0.5
        return jnp.where(coefficients.any(1), self.features.norms * lengths, 0)

    def objective(self, losses: Array, penalty: Array) -> Array:
        return jnp.mean(self.weights * losses) + self.lam * penalty

    def conjugates(self, dual: Array) -> Array:
        """Ω(a_i), and +inf for an infeasible row, whatever its weight."""
        stray = (self.on_rivals(dual) != dual).any(-1)
        return jnp.where(stray, jnp.inf, self.row_loss.conjugate(dual))

    def as_params(self, params: ArrayLike) -> Array:
        params = jnp.asarray(params, self.dtype)
        chex.assert_shape(params, self.params_shape)
        return params

    def as_dual(self, dual: ArrayLike) -> Array:
        dual = jnp.asarray(dual, self.dtype)
        chex.assert_shape(dual, self.dual_shape)
        return dual

    def dual_value(self, dual: Array, penalty: Callable[[Array], Array]) -> Array:
        """D(a), for a penalty on the squared lengths of V(a)."""
        conjugates, vector = self.conjugates(dual), self.dual_vector(dual)
        margins = self.on_rivals(self.violations(jnp.zeros_like(dual)))
        terms = conjugates - (dual * margins).sum(-1)
        value = -self.objective(terms, penalty(self.features.inner(vector, vector)))
        return jnp.where(jnp.isfinite(conjugates).all(), value, -jnp.inf)


def less_mean(values: Array) -> Array:
    """The values centred over the classes."""
    return values - values.mean(-1, keepdims=True)


def primal_objective(problem: Problem, params: ArrayLike) -> Array:
    """P(W): Zhang (2004), eq. 3, and Lei et al. (2015), Problem (P)."""
    features = problem.features
    vector = features.lift(problem.as_params(params))
    losses = problem.row_loss.value(problem.violations(features.scores(vector)))
    return problem.objective(losses, problem.regularizer.value(features.inner(vector, vector)))


def dual_objective(problem: Problem, dual: ArrayLike) -> Array:
    """D(a) for an (n, c) dual that is zero off the rivals; -inf if it is infeasible.

    This is lam times the complete dual of Lei et al. (2015), Problem 11.
    """
    return problem.dual_value(problem.as_dual(dual), problem.regularizer.conjugate)


def project_dual(problem: Problem, dual: ArrayLike) -> Array:
    """The feasible dual that is nearest to an (n, c) array."""
    return problem.row_loss.project(problem.on_rivals(problem.as_dual(dual), -jnp.inf))
