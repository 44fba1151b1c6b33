"""The training problem whose candidates are listed, and its primal and dual objectives.

P(W) = (1/n) Σ_i s_i L(W φ(x_i), y_i) + lam·R(W)
D(a) = (1/n) Σ_i s_i [a_i·b_i - Ω(a_i)] - lam·R*(V(a))
V(a) = Σ_i φ(x_i) ⊗ α_i,    α_i = C s_i (Σ_j a_ij·e_y - a_i),    C = 1/(lam·n)
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.pytree import HOST_ONLY, register_variant
from jaxmc._numerics.rounding import Product, gamma, root, row_roundings, sum_products, underflow
from jaxmc._part import is_own, validated
from jaxmc.checks._loss import check_loss, reads_costs
from jaxmc.checks._regularizer import check_regularizer
from jaxmc.features._base import Features
from jaxmc.features._joint import Joint
from jaxmc.losses._base import Loss, among_rivals, is_label, less_mean, relative_scores
from jaxmc.problems._base import Problem, Reading
from jaxmc.problems._certificate import Certificate
from jaxmc.problems.flat import _certificate
from jaxmc.regularizers import Regularizer
from jaxmc.regularizers._block_norm import Euclidean, block_norm


@register_variant
@dataclasses.dataclass(frozen=True)
class FlatProblem(Problem):
    """A pytree made by `make_problem` from rows or candidate lists, and exported as
    `jaxmc.Problem`. Its duals are (n, c), and zero off the rivals."""

    features: Features
    labels: Array
    weights: Array
    lam: Array
    loss: Loss
    mask: Array | None
    cost: Array | None
    num_classes: int = dataclasses.field(metadata={"static": True})
    regularizer: Regularizer = dataclasses.field(default_factory=Euclidean)
    feature_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=HOST_ONLY)
    """The columns of the data frame that x was, for `make_model`."""
    class_labels: tuple[Any, ...] | None = dataclasses.field(default=None, metadata=HOST_ONLY)
    """The user's label of each class, where y held other labels than the classes' indices."""
    passed: Array | None = dataclasses.field(default=None, kw_only=True)
    """Whether a user's loss with traced numbers passed its check. Nothing is proved if not."""
    regularizer_passed: Array | None = dataclasses.field(default=None, kw_only=True)
    """The same for a user's regulariser."""
    # `dataclasses.replace` passes on every attribute, and so through this one the original.
    original: dataclasses.InitVar[Any] = dataclasses.field(
        default=property(lambda self: self), kw_only=True
    )

    def __post_init__(self, original: Any) -> None:
        """Checks a user's parts, whether they came from `make_problem` or were swapped in."""
        self._check_loss(original)
        self._check_regularizer(original)

    def _check_regularizer(self, original: Any) -> None:
        regularizer, loss, features = self.regularizer, self.loss, self.features
        if not (isinstance(regularizer, Regularizer) and isinstance(loss, Loss)):
            return
        if not isinstance(self.weights, Array | np.ndarray):
            return
        require_pairing(regularizer, loss, features.implicit)
        if isinstance(original, FlatProblem) and regularizer is original.regularizer:
            return
        passed = None
        if not self.block_normed:
            regularizer = validated(regularizer, self.dtype)
            object.__setattr__(self, "regularizer", regularizer)
        if not is_own(regularizer):
            # With a kernel it sees one row, which `blockwise` is tested on.
            shape = (4, self.num_classes) if features.implicit else self.params_shape
            passed = check_regularizer(regularizer, shape, self.dtype)
        object.__setattr__(self, "regularizer_passed", passed)

    def _check_loss(self, original: Any) -> None:
        if isinstance(original, FlatProblem) and self.loss is original.loss:
            # With new labels, the costs are some rows of the old ones.
            recosted = self.cost is not original.cost and self.labels is original.labels
            if not (recosted and isinstance(self.loss, Loss) and reads_costs(self.loss)):
                return
        # A problem of other things than arrays is a tree of axes for `jax.vmap`, or the like.
        if isinstance(self.loss, Loss) and isinstance(self.weights, Array | np.ndarray):
            arguments = self.loss, self.num_classes, self.dtype, self.cost
            object.__setattr__(
                self, "passed", None if is_own(self.loss) else check_loss(*arguments)
            )

    @property
    def row_loss(self) -> Loss:
        """The loss as a function of `violations`."""
        return self.loss.with_cost(self.cost)

    @property
    def penalized(self) -> "FlatProblem":
        return self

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
    def reach(self) -> Array:
        order = 2 if self.features.joint else self.regularizer.dual_order
        return 2 ** (1 / order) * self.features.norms

    @property
    def unit_costs(self) -> bool:
        return self.cost is None

    def primal_value(self, params: Array) -> Array:
        features = self.features
        vector = features.lift(params)
        losses = self.row_loss.value(self.violations(features.scores(vector)))
        return self.objective(losses, self.measure(self.regularizer.value, vector))

    def dual_value(self, dual: Array, penalty: Callable[[Array], Array] | None = None) -> Array:
        """D(a). `penalty` takes the place of R*, on the vector V(a)."""
        conjugates, vector = self.conjugates(dual), self.dual_vector(dual)
        margins = self.on_rivals(self.violations(jnp.zeros_like(dual)))
        terms = conjugates - sum_products(dual, margins)
        penalty = penalty or functools.partial(self.measure, self.regularizer.conjugate)
        value = -self.objective(terms, penalty(vector))
        return jnp.where(jnp.isfinite(conjugates).all(), value, -jnp.inf)

    def duality_gap(self, params: Array, dual: Array) -> Array:
        return _certificate.duality_gap(self, params, dual)

    def feasible(self, dual: Array) -> Array:
        dual = self.on_rivals(dual)
        return self.row_loss.clip(dual) if self.loss.has_dual else dual

    def certify(self, params: Array, dual: Array, paired: bool = False) -> Certificate:
        return _certificate.certify(self, params, dual, paired)

    def start_from(self, params: Any, dual: Any) -> tuple[Any, Any]:
        given, needed = (params.shape, dual.shape), (self.params_shape, self.dual_shape)
        if given != needed:
            raise ValueError(
                f"the solution is of another problem: its params and dual have shapes {given}, "
                f"and this problem needs {needed}"
            )
        return params, dual

    def dual_at(self, params: Array) -> Array:
        scores = self.features.scores(self.features.lift(params))
        return self.row_loss.maximizer(self.violations(scores))

    def stationarity(self, params: Array) -> Array:
        vector = self.features.lift(params)
        squares, scores = self.features.inner(vector, vector), self.features.scores(vector)
        return self.stationarity_from(params, squares, scores)

    def stationarity_from(self, params: Array, squares: Array, scores: Array) -> Array:
        """W/β - V(a), with the squared lengths of the blocks and the scores taken as given."""
        dual = self.row_loss.maximizer(self.violations(scores))
        pull = self.features.combine(self.coefficients(dual))
        return params / block_norm(self.regularizer).beta(root(squares)) - pull

    def widen(self, bound: Array) -> Array:
        return (1 + self.features.norm_error + gamma(self.num_classes + 32, self.dtype)) * bound

    def bounded_norm(self, params: Array) -> tuple[Array, Array]:
        lengths, errors = self.features.bounded_lengths(params)
        length = self.regularizer.norm(lengths)
        error = errors.sum() + gamma(row_roundings(self.num_classes), self.dtype) * length
        rounding = gamma(1, self.dtype) * self.num_classes**0.5 * self.features.magnitude(params)
        return length, error + rounding

    def removal_lengths(self, full: Certificate) -> tuple[Certificate, Array]:
        return full, self.widen(self.dual_lengths(full.dual))

    def read(self, row: Array, center: Array, radius: Array, moved: Array | None = None) -> Reading:
        """`moved` may be a better bound than `radius` gives on the change of a score difference."""
        scores, errors, _ = self.read_rows(row[None], center, radius, moved)
        return Reading(scores[0], errors[0], {})

    def read_rows(
        self, rows: Array, center: Array, radius: Array, moved: Array | None = None
    ) -> Reading:
        """`read` of many rows, in one product."""
        scores = self.bounded_scores(center, rows)
        rounding = 2 * scores.error + gamma(4, self.dtype) * scores.size
        moved = radius * self.reach[rows] if moved is None else moved
        return Reading(scores.value, self.widen(moved + rounding), {})

    def bounded_scores(self, params: Array, rows: Array | None = None) -> Product:
        """The scores of all rows, or of the given ones."""
        return self.features.bounded_scores(params, rows)

    def is_certified(self, rows: Any, reading: Reading, xp: ModuleType = jnp) -> Any:
        """The best candidate must lead the second by more than any difference can be off."""
        scores = reading.scores
        if self.mask is not None:
            scores = xp.where(xp.asarray(self.mask)[rows], scores, -xp.inf)
        ranked = xp.sort(scores, axis=-1)
        return ranked[..., -1] - ranked[..., -2] > reading.score_error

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

    def measure(self, method: Callable[[Array], Array], vector: Array) -> Array:
        """The regulariser's `value` or `conjugate` at a vector."""
        if not self.features.implicit:
            return method(vector)
        if self.euclidean:
            # A root would lose the second derivative at a block of zeros.
            return self.features.inner(vector, vector).sum() / 2
        return method(self.block_lengths(vector)[None])

    def mapped(self, method: Callable[[Array], Array], vector: Array) -> Array:
        """The regulariser's `primal` or `prox` at a vector."""
        # One that is entrywise and takes a kernel is quadratic, so these maps are linear.
        if not self.features.implicit or self.regularizer.entrywise:
            return method(vector)
        lengths = self.block_lengths(vector)
        return vector * (method(lengths[None])[0] / jnp.where(lengths > 0, lengths, jnp.inf))

    def dual_lengths(self, dual: Array) -> Array:
        """‖φ(x_i) ⊗ α_i‖_{2,p*} for each row."""
        coefficients = self.coefficients(dual)
        if isinstance(self.features, Joint):
            return self.features.bounded_terms(coefficients).length
        lengths = self.regularizer.dual_norm(jnp.abs(coefficients))
        lengths += underflow(self.num_classes, self.dtype) ** 0.5
        return jnp.where(coefficients.any(1), self.features.norms * lengths, 0)

    def conjugates(self, dual: Array) -> Array:
        """Ω(a_i), and +inf for an infeasible row, whatever its weight."""
        stray = (self.on_rivals(dual) != dual).any(-1)
        return jnp.where(stray, jnp.inf, self.row_loss.conjugate(dual))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Pickles of format 1 name the regulariser with an underscore."""
        vars(self).update({name.lstrip("_"): value for name, value in fields.items()})


def require_pairing(regularizer: Regularizer, loss: Loss, has_kernel: bool) -> None:
    """Refuses a regulariser that has no certificate with this loss, or with a kernel."""
    if has_kernel and not regularizer.blockwise:
        raise ValueError(
            f"{type(regularizer).__name__} takes no kernel: a kernel gives only the lengths of the "
            "class blocks, and this regularizer is not blockwise. Leave out one of the two."
        )
    if loss.centered and type(regularizer) is not Euclidean:
        raise ValueError(
            "LeeLinWahba needs norm_order 2 and no other regularizer: only there does centring the "
            "dual give parameters that sum to zero. Every other loss takes any of them."
        )
