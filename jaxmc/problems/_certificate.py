"""What is proved about an iterate: its duality gap, and a ball around the exact solution.

Gaps here are in units of P/lam, and distances are in the regulariser's norm.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.rounding import gamma, underflow

if TYPE_CHECKING:
    from jaxmc.problems._base import Problem


class Imbalance(NamedTuple):
    """What a regulariser other than ½‖W‖² adds to a certificate."""

    gap: Array
    """A bound on R(W) + R*(V) - ⟨W, V⟩, less the part ½Σβ_j‖residual_j‖²."""
    modulus: Array


class Enclosure(NamedTuple):
    """What a free intercept adds to a certificate, whose modulus is then 0. `loss_gap` is the
    whole gap, and the residual is only for maxent and ½‖W‖², whose gradient it is."""

    radius: Array
    """A bound on the Euclidean distance of all parameters from an exact solution. It comes from
    the curvature of the data, so it says nothing of a problem with fewer rows."""
    coupling: Array
    """About how far the intercept's row moves for each unit of W. It proves nothing."""
    framed: tuple[Any, Array] | None = None
    """A `Frame`, and the radius in its coordinates, which bounds scores more tightly."""


class Certificate(NamedTuple):
    """What is proved about parameters W and a feasible dual a. At p = 2, β is 1. The three
    fields on the residual are zero unless R is a block norm."""

    params: Array
    dual: Array
    primal_value: Array
    residual: Array
    """The parameters of W/β - V(a), for the β of W. For a smooth loss, the gradient of P/lam."""
    residual_norm: Array
    """A bound on √(Σβ_j‖residual_j‖²)."""
    residual_error: Array
    """A bound on that norm of the rounding error in `residual`."""
    loss_gap: Array
    """A bound on Σ_i C s_i [L_i - a_i·v_i + Ω(a_i)]."""
    imbalance: Imbalance | None
    allowance: Array
    """Roughly the part of the last two that allows for rounding. It only decides when to stop."""
    convex: Array
    """False if the loss, regulariser or kernel showed itself not to be. Nothing is proved."""
    enclosure: Enclosure | None = None

    @classmethod
    def blank(cls, problem: Problem) -> Self:
        """A placeholder of the right shapes, which proves nothing."""
        params, dual, zero = (
            jnp.zeros(shape, problem.dtype)
            for shape in (problem.params_shape, problem.dual_shape, ())
        )
        imbalance = None if problem.euclidean else Imbalance(zero, zero)
        blank = cls(params, dual, zero, params, zero, zero, zero, imbalance, zero, jnp.array(False))
        unknown = zero + jnp.inf
        return blank._replace(enclosure=Enclosure(unknown, unknown)) if problem.free else blank

    @classmethod
    def estimate(cls, problem: Problem, params: Array, value: Array, gap: Array) -> Self:
        """A solver's guess at its next certificate, to try a goal on. It proves nothing."""
        guess = cls.blank(problem)._replace(
            params=params, primal_value=value, loss_gap=gap, convex=jnp.array(True)
        )
        if guess.imbalance is None:
            return guess
        modulus = jnp.asarray(problem.regularizer.modulus, problem.dtype)
        return guess._replace(imbalance=guess.imbalance._replace(modulus=modulus))

    @property
    def norm_gap(self) -> Array:
        """A bound on R(W) + R*(V) - ⟨W, V⟩."""
        if self.enclosure is not None:
            return jnp.zeros_like(self.loss_gap)
        gap = (self.residual_norm + self.residual_error) ** 2 / 2
        return gap if self.imbalance is None else gap + self.imbalance.gap

    @property
    def scaled_gap(self) -> Array:
        """A bound on (P(W) - D(a))/lam."""
        return self.loss_gap + self.norm_gap

    @property
    def noise(self) -> Array:
        """Roughly the least `scaled_gap` that this precision can prove."""
        return self.allowance + (self.residual_error**2 / 2 if self.enclosure is None else 0)

    @property
    def at_floor(self) -> Array:
        """Whether the gap is little more than its allowance for rounding."""
        return self.scaled_gap <= 1.5 * self.noise

    @property
    def center(self) -> Array:
        """(W + V)/2 for R = ½‖W‖², and otherwise W."""
        return self.params - self.residual / 2 if self.imbalance is None else self.params

    def offset(self) -> Array:
        """A bound on the distance from W to `center`."""
        return self.residual_norm / 2 if self.imbalance is None else jnp.zeros_like(self.loss_gap)

    def radius(self, removed: ArrayLike = 0.0) -> Array:
        """A bound on the distance from `center` to the exact solution; infinite at a modulus of 0.

        With `removed` = ‖φ(x_k) ⊗ α_k‖_{2,p*} it bounds the distance to the solution without row
        k: from `center` - φ(x_k) ⊗ α_k/2 for R = ½‖W‖², and otherwise from `center`.
        """
        if self.enclosure is not None:
            return jnp.where(jnp.asarray(removed) == 0, self.enclosure.radius, jnp.inf)
        if self.imbalance is None:
            half = (self.residual_norm + self.residual_error + removed) / 2
            return jnp.sqrt(self.loss_gap + half**2) + self.residual_error / 2
        modulus = self.imbalance.modulus
        half = (jnp.sqrt(2 * self.norm_gap / modulus) + removed / modulus) / 2
        return jnp.where(modulus == 0, jnp.inf, half + jnp.sqrt(half**2 + self.loss_gap / modulus))

    def params_radius(self) -> Array:
        """A bound on the distance from W itself to the exact solution."""
        return self.radius() + self.offset()

    def gap(self, problem: Problem) -> Array:
        """A bound on P(W) - D(a), wide enough to show in the rounded value of P."""
        resolution = gamma(32, problem.dtype) * abs(self.primal_value)
        gap = problem.lam * self.scaled_gap + resolution + underflow(2, problem.dtype)
        return jnp.where(self.convex, gap, jnp.inf)
