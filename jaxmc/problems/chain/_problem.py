"""The training problem for label sequences.

A labelling z of tokens x_t scores f(z) = Σ_t x_t·W[:d, z_t] + Σ_t W[d + z_(t-1), z_t], and its cost
is the number of its wrong labels. A row of `Problem` is a whole sequence.
"""

import dataclasses
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.pytree import HOST_ONLY, register_variant
from jaxmc._numerics.rounding import gamma, norm
from jaxmc.features._explicit import Explicit
from jaxmc.losses import Loss, MaxEnt
from jaxmc.problems._base import Problem, Reading
from jaxmc.problems._certificate import Certificate
from jaxmc.problems.chain import _flows, _held_out, _objectives
from jaxmc.problems.chain._certificate import examine
from jaxmc.problems.chain._layout import Layout
from jaxmc.regularizers import Regularizer
from jaxmc.regularizers._block_norm import Euclidean

# While it takes no more slots than this in all, the hinge's dual has one for every edge.
_AMPLE_SLOTS = 2**17
# As a default of the class, it also serves the pickles that hold no regulariser.
_EUCLIDEAN = Euclidean()


@register_variant
@dataclasses.dataclass(frozen=True)
class ChainProblem(Problem):
    """A pytree made by `make_problem` from a `Chain`. `lam`, `weights` and the loss's parameters
    are leaves."""

    features: Explicit
    """A row for each token."""
    labels: Array
    """(n, T), with -1 at the padding."""
    weights: Array
    lam: Array
    loss: Loss
    layout: Layout
    num_classes: int = dataclasses.field(metadata={"static": True})
    regularizer: Regularizer = _EUCLIDEAN
    feature_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=HOST_ONLY)

    @property
    def lengths(self) -> Array:
        """(n,): the tokens of each sequence."""
        return self.layout.lengths

    @property
    def params_shape(self) -> tuple[int, ...]:
        return self.features.width + self.num_classes, self.num_classes

    @property
    def dual_shape(self) -> tuple[int, ...]:
        if self.loss.smooth:
            return self.params_shape
        count, classes = self.layout.num_tokens, self.num_classes
        # 2c - 1 edges can join any two distributions over the labels.
        return count, min(classes**2, max(3 * classes, _AMPLE_SLOTS // count)), 3

    @property
    def scale_and_margin(self) -> tuple[Any, Any]:
        loss = self.loss
        return (loss.scale, loss.margin) if isinstance(loss, MaxEnt) else (1.0, 1.0)

    @property
    def token_labels(self) -> Array:
        return jnp.maximum(self.layout.flat(self.labels), 0)

    @property
    def token_costs(self) -> Array:
        """C·s_i for each token of sequence i."""
        return jnp.where(self.layout.real, self.row_costs[self.layout.owners], 0)

    @property
    def reach(self) -> Array:
        emissions = self.layout.total(self.features.norms)
        return self.widen(2**0.5 * jnp.hypot(emissions, (self.lengths - 1).astype(self.dtype)))

    @property
    def token_reach(self) -> Array:
        """`reach` for two labellings is at most the sum of these where they differ."""
        edges = (~self.layout.first).astype(self.dtype) + ~self.layout.last
        return self.widen(2**0.5 * jnp.hypot(self.features.norms, edges))

    @property
    def unit_costs(self) -> bool:
        """A labelling costs the number of its wrong labels."""
        return False

    def primal_value(self, params: Array) -> Array:
        return _objectives.primal_value(self, params)

    def dual_value(self, dual: Array) -> Array:
        return _objectives.dual_value(self, dual)

    def duality_gap(self, params: Array, dual: Array) -> Array:
        return _objectives.duality_gap(self, params, dual)

    def feasible(self, dual: Array) -> Array:
        return dual if self.loss.smooth else _flows.repair(self, dual)[0]

    def certify(self, params: Array, dual: Array, paired: bool = False) -> Certificate:
        """Maximum entropy takes the distribution of the parameters themselves as its dual."""
        return examine(self, params, dual).certificate

    def start_from(self, params: Any, dual: Any) -> tuple[Any, Any]:
        """A dual of the other loss is of no use."""
        if params.shape != self.params_shape:
            raise ValueError(
                f"the solution is of another problem: its params have shape {params.shape}, and "
                f"this problem needs {self.params_shape}"
            )
        return params, dual if dual.shape == self.dual_shape else np.zeros(self.dual_shape)

    def dual_at(self, params: Array) -> Array:
        return params

    def stationarity(self, params: Array) -> Array:
        return jax.grad(self.primal_value)(params) / self.lam

    def bounded_norm(self, params: Array) -> tuple[Array, Array]:
        length = norm(params)
        return length, 2 * gamma(params.size + 8, self.dtype) * length + norm(0 * params)

    def removal_lengths(self, full: Certificate) -> tuple[Certificate, Array]:
        findings = examine(self, full.params, full.dual)
        return findings.certificate, findings.removed

    def read(self, row: Array, center: Array, radius: Array) -> Reading:
        return _held_out.read(self, row, center, radius)

    def is_certified(self, rows: Any, reading: Reading, xp: ModuleType = jnp) -> Any:
        return reading.details["certified"]

    def widen(self, bound: Array) -> Array:
        """It covers a sum over a sequence too."""
        operations = self.layout.padded_length + self.num_classes + 32
        return (1 + self.features.norm_error + gamma(operations, self.dtype)) * bound

    def sequence(self, row: Array) -> Self:
        """One sequence alone. Its lam has no meaning."""
        return dataclasses.replace(
            self,
            features=self.features.take(self.layout.tokens_of(row)),
            labels=self.labels[row][None],
            weights=self.weights[row][None],
            layout=Layout.rectangular(self.lengths[row][None], self.layout.padded_length),
        )
