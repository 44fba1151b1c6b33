"""What every loss offers, and the violations that all of them are functions of."""

import abc
from typing import ClassVar, NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics.elementary import accurate_log1p
from jaxmc._numerics.indices import same_index
from jaxmc._numerics.rounding import gamma
from jaxmc.losses._simplex import project_on_simplex


class Curvature(NamedTuple):
    """A loss's Hessian in the scores, as the Laplacian of a weighted graph on the classes.

    Rival j is joined to the label with weight `star[j]`, and to rival l with weight
    `sign * clique[j] * clique[l]`.
    """

    star: Array
    clique: Array
    sign: Array | None = None
    """±1 for each row; by default 1."""

    @classmethod
    def of(cls, diagonal: Array, vector: Array, sign: Array | None = None) -> Self:
        """The one that acts on violations as diag(diagonal) - sign·vector·vectorᵀ."""
        total = vector.sum(-1, keepdims=True) * (1 if sign is None else sign)
        return cls(diagonal - total * vector, vector, sign)

    @property
    def signed(self) -> Array:
        """`sign * clique`."""
        return self.clique if self.sign is None else self.sign * self.clique

    def apply(self, change: Array) -> Array:
        """The change of the dual for a finite change of the violations."""
        total = self.clique.sum(-1, keepdims=True)
        mean = (self.clique * change).sum(-1, keepdims=True)
        return self.star * change + self.signed * (total * change - mean)

    def degrees(self, labels: Array) -> Array:
        """The Laplacian's diagonal."""
        rivals = self.star + self.signed * (self.clique.sum(-1, keepdims=True) - self.clique)
        at_label = is_label(labels, rivals.shape[-1])
        return jnp.where(at_label, self.star.sum(-1, keepdims=True), rivals)

    def trace(self) -> Array:
        """The Laplacian's trace: twice the weight of all edges."""
        total = self.clique.sum(-1, keepdims=True)
        return (2 * self.star + self.signed * (total - self.clique)).sum(-1)


def is_label(labels: Array, num_classes: int) -> Array:
    """The boolean one-hot form of `labels`."""
    return same_index(labels[..., None], jnp.arange(num_classes, dtype=jnp.int32))


def relative_scores(scores: Array, labels: Array) -> Array:
    """f_j - f_y."""
    return scores - jnp.take_along_axis(scores, labels[..., None], -1, wrap_negative_indices=False)


def among_rivals(values: Array, labels: Array, mask: Array | None, fill: float) -> Array:
    """`values` with `fill` at the label and at the classes that are not candidates."""
    rivals = ~is_label(labels, values.shape[-1])
    return jnp.where(rivals if mask is None else rivals & mask, values, fill)


def pairing(dual: Array, violations: Array) -> Array:
    """a·v, where a is 0 wherever v is -inf."""
    return (dual * jnp.where(dual == 0, 0, violations)).sum(-1)


def negative_entropy(dual: Array) -> Array:
    """Σ_j a_j ln a_j + (1 - σ) ln(1 - σ), with σ = Σ_j a_j."""
    total = dual.sum(-1)
    rivals = (dual * jnp.log(jnp.where(dual > 0, dual, 1))).sum(-1)
    return rivals + (1 - total) * accurate_log1p(-jnp.where(total < 1, total, 0))


class Loss(abc.ABC):
    """A loss L(v) = max over a in A of a·v - Ω(a), with one a_j >= 0 for each rival class.

    The violations are v_j = b_j + f_j - f_y for scores f, label y and required margins b. The
    methods act on the last axis, where -inf marks a class that is not a rival. Unless a subclass
    says otherwise, A is {Σ a_j <= 1} and Ω is 0.
    """

    name: ClassVar[str]
    smooth: ClassVar[bool]
    """Whether the loss is differentiable in the scores."""
    _piecewise_linear: ClassVar[bool] = False
    """Whether it is `SumHinge` or `MaxHinge`. The fast paths that read this know no third."""
    centered: ClassVar[bool] = False
    """Whether it reads scores against their mean, and not against the label's."""
    has_dual: ClassVar[bool] = True

    def __call__(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
    ) -> Array:
        """The loss of each example, from (..., c) scores and (...) integer labels."""
        violations = self.violations(scores, labels, mask=mask, cost=cost)
        cost = None if cost is None else jnp.asarray(cost, violations.dtype)
        return self.with_cost(cost).value(violations)

    def violations(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
    ) -> Array:
        """The (..., c) violations. `mask` and `cost` broadcast against the scores."""
        scores, labels = jnp.asarray(scores), jnp.asarray(labels)
        chex.assert_type(labels, int)
        chex.assert_shape(labels, scores.shape[:-1])
        scores = scores.astype(jnp.result_type(scores, float))
        cost = jnp.asarray(1 if cost is None else cost, scores.dtype)
        chex.assert_is_broadcastable(cost.shape, scores.shape)
        if mask is not None:
            mask = jnp.asarray(mask, bool)
            chex.assert_is_broadcastable(mask.shape, scores.shape)
            cost = jnp.where(mask, cost, 0)
        return self._violations(scores, labels, mask, cost)

    def _violations(self, scores: Array, labels: Array, mask: Array | None, cost: Array) -> Array:
        violations = self.required_margin(cost) + relative_scores(scores, labels)
        return among_rivals(violations, labels, mask, -jnp.inf)

    @abc.abstractmethod
    def value(self, violations: Array) -> Array:
        """L(v)."""

    @abc.abstractmethod
    def maximizer(self, violations: Array) -> Array:
        """An a that attains L(v), and so a subgradient of L."""

    def conjugate(self, dual: Array) -> Array:
        """The Fenchel conjugate of L: Ω(a) on A, and +inf outside it, up to rounding."""
        slack = (dual.shape[-1] + 2) * jnp.finfo(dual.dtype).eps
        feasible = (dual >= 0).all(-1) & (self._gauge(dual) <= 1 + slack)
        return jnp.where(feasible, self.potential(dual), jnp.inf)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        """The a in A that minimises ½‖a - point‖² + step·Ω(a), for one step > 0 per example."""
        del step
        return self.project(point)

    def with_cost(self, cost: Array | None) -> "Loss":
        """The loss of violations that were made with these costs."""
        del cost
        return self

    def _gauge(self, dual: Array) -> Array:
        """A non-negative dual is in A if this is at most 1."""
        return dual.sum(-1)

    def project(self, point: Array) -> Array:
        """The nearest point of A."""
        return self.clip(project_on_simplex(point))

    def clip(self, dual: Array) -> Array:
        """A cheap map into A that fixes A, up to the rounding of `_gauge`."""
        dual = jnp.clip(dual, 0, 1)
        return dual / jnp.maximum(dual.sum(-1, keepdims=True), 1)

    def required_margin(self, cost: Array) -> Array:
        """b, for the costs Δ."""
        return cost

    def potential(self, dual: Array) -> Array:
        """Ω on A."""
        return jnp.zeros(dual.shape[:-1], dual.dtype)

    def potential_size(self, dual: Array) -> Array:
        """A bound on |Ω|, and on its change per unit of relative error in the dual."""
        return jnp.zeros(dual.shape[:-1], dual.dtype)

    def input_roundings(self, num_classes: int) -> int:
        """Those that a violation suffers beyond the three of `b_j + f_j - f_y` and its shift."""
        del num_classes
        return 0

    def maximizer_error(self, violations: Array, dual: Array, error: Array) -> Array:
        """For a smooth loss, a bound on the ℓ1 distance from `dual`, the computed maximiser, to
        the exact one at any violations within `error`."""
        raise NotImplementedError

    def value_error(self, violations: Array, error: Array) -> Array:
        """A bound on the distance from `value` to the exact loss of violations within `error`."""
        # A loss is convex and increasing, so it rises by at least as much as it can fall.
        raised = jnp.where(violations == -jnp.inf, -jnp.inf, violations + error[..., None])
        highest = self.value(raised)
        # The difference below has the errors of two values, and `value` has its own.
        rounding = gamma(6 * violations.shape[-1] + 100, violations.dtype) * highest
        return highest - self.value(violations) + rounding

    def looks_convex(self, violations: Array, dual: Array) -> Array:
        """False for a row that shows the loss not to be convex. `dual` is the maximiser."""
        del violations
        return jnp.ones(dual.shape[:-1], bool)

    @abc.abstractmethod
    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        """The derivative at `point` of `maximizer` for a smooth loss, and otherwise of `prox`
        with this one step. `dual` is the value of that map."""

    def checked(self, dtype: DTypeLike) -> Self:
        """This loss with its parameters validated and cast."""
        del dtype
        return self
