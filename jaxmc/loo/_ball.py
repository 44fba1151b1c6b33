"""From a ball that holds W^k, the solution without row k, to what it proves about that row."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._certificate import Certificate
from jaxmc._rounding import gamma, norm, underflow
from jaxmc.problem import Problem
from jaxmc.solvers._loop import at_floor


class Ball(NamedTuple):
    """Estimates for a held-out row with their bounds. Leading axes run over rows."""

    scores: Array
    score_error: Array
    distance: Array
    distance_error: Array
    final: Array
    """Whether more work could not shrink the bounds."""


def _widen(problem: Problem, bound: Array) -> Array:
    """Allows for the rounding of the norms and the scalar arithmetic in a bound."""
    return (1 + gamma(problem.features.width + problem.num_classes + 32, problem.dtype)) * bound


def scores_at(problem: Problem, params: Array, row: Array) -> tuple[Array, Array]:
    """One row's scores, and a bound on the rounding error of any difference of them."""
    scores = problem.features.take(row[None]).bounded_scores(params)
    return scores.value[0], 2 * scores.error[0] + gamma(4, problem.dtype) * scores.size[0]


def ball_around(
    problem: Problem, full: Certificate, row: Array, center: Array, radius: Array, reach: Array
) -> Ball:
    """For W^k within `radius` of `center`, and score differences within `reach` times that."""
    scores, rounding = scores_at(problem, center, row)
    distance = norm(center - full.params)
    slack = full.radius() + full.offset() + gamma(center.size + 2, problem.dtype) * distance
    return Ball(
        scores,
        _widen(problem, radius * reach + rounding),
        distance,
        _widen(problem, radius + slack),
        jnp.array(False),
    )


def certified_ball(problem: Problem, full: Certificate, row: Array, found: Certificate) -> Ball:
    """The ball of a certificate of the problem without `row`."""
    ball = ball_around(problem, full, row, found.center, found.radius(), problem._reach[row])
    return ball._replace(final=at_floor(found))


@jax.jit
def screen(problem: Problem, full: Certificate) -> Ball:
    """A ball for every row without a refit: the full certificate, with that row's dual zeroed."""
    norms = problem.features.norms
    coefficients = problem._coefficients(full.dual)
    removed = _widen(problem, problem._dual_lengths(full.dual))
    radius = full.radius(removed)
    # How far `removed` may overstate the length of φ(x_k) ⊗ α_k.
    slack = (
        _widen(problem, removed)
        - removed
        + 2 * norms * underflow(problem.num_classes, problem.dtype) ** 0.5
    )
    scores = problem.features.bounded_scores(full.center)
    rounding = 2 * scores.error + gamma(6, problem.dtype) * scores.size
    rounding += gamma(problem.features.width + 8, problem.dtype) * removed * norms
    return Ball(
        scores.value - norms[:, None] ** 2 / 2 * coefficients,
        _widen(problem, radius * problem._reach + rounding),
        removed / 2,
        _widen(problem, radius + full.radius() + 2 * full.offset() + slack),
        (norms == 0) | ((removed == 0) & at_floor(full)),
    )


def is_certified(scores: Any, score_error: Any, mask: Any, xp: ModuleType = jnp) -> Any:
    """Whether the best candidate leads the second by more than any difference can be off."""
    ranked = xp.sort(scores if mask is None else xp.where(mask, scores, -xp.inf), axis=-1)
    return ranked[..., -1] - ranked[..., -2] > score_error


def meets_need(
    problem: Problem, row: Array, scores: Array, score_error: Array, score_tol: Array
) -> Array:
    """Whether one row's scores are within `score_tol`, and its prediction is certified."""
    mask = None if problem.mask is None else problem.mask[row]
    return (score_error <= score_tol) & is_certified(scores, score_error, mask)
