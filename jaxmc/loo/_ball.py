"""From a ball that holds W^k, the solution without row k, to what it proves about that row."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import gamma, row_roundings, underflow
from jaxmc.features._joint import Joint
from jaxmc.problems import Certificate, FlatProblem


class Ball(NamedTuple):
    """Estimates for a held-out row with their bounds. Leading axes run over rows."""

    scores: Array
    score_error: Array
    distance: Array
    distance_error: Array
    final: Array
    """Whether more work could not shrink the bounds."""


def _widen(problem: FlatProblem, bound: Array) -> Array:
    """Allows for the rounding of the norms and the scalar arithmetic in a bound."""
    rounding = problem.features.norm_error + gamma(problem.num_classes + 32, problem.dtype)
    return (1 + rounding) * bound


def scores_at(problem: FlatProblem, params: Array, row: Array) -> tuple[Array, Array]:
    """One row's scores, and a bound on the rounding error of any difference of them."""
    scores = problem.features.bounded_scores(params, row[None])
    return scores.value[0], 2 * scores.error[0] + gamma(4, problem.dtype) * scores.size[0]


def ball_around(
    problem: FlatProblem, full: Certificate, row: Array, center: Array, radius: Array, reach: Array
) -> Ball:
    """For W^k within `radius` of `center`, and score differences within `reach` times that."""
    scores, rounding = scores_at(problem, center, row)
    move = center - full.params
    lengths, errors = problem.features.bounded_lengths(move)
    distance = problem.regularizer.norm(lengths)
    slack = full.params_radius() + errors.sum()
    slack += gamma(row_roundings(problem.num_classes), problem.dtype) * distance
    slack += gamma(1, problem.dtype) * problem.num_classes**0.5 * problem.features.magnitude(move)
    return Ball(
        scores,
        _widen(problem, radius * reach + rounding),
        distance,
        _widen(problem, radius + slack),
        jnp.array(False),
    )


def certified_ball(problem: FlatProblem, full: Certificate, row: Array, found: Certificate) -> Ball:
    """The ball of a certificate of the problem without `row`."""
    ball = ball_around(problem, full, row, found.center, found.radius(), problem.reach[row])
    return ball._replace(final=found.at_floor)


@jax.jit
def screen(problem: FlatProblem, full: Certificate) -> Ball:
    """A ball for every row without a refit: the full certificate, with that row's dual zeroed."""
    features, norms = problem.features, problem.features.norms
    removed = _widen(problem, problem.dual_lengths(full.dual))
    radius = full.radius(removed)
    scores = features.bounded_scores(full.center)
    rounding = 2 * scores.error + gamma(6, problem.dtype) * scores.size
    distance_error = radius + full.radius() + 2 * full.offset()
    center, distance = scores.value, jnp.zeros_like(removed)
    if problem.euclidean:
        distance, coefficients = removed / 2, problem.coefficients(full.dual)
        # How far `removed` may overstate the length of φ(x_k) ⊗ α_k.
        slack = _widen(problem, removed) - removed
        if isinstance(features, Joint):
            terms = features.bounded_terms(coefficients)
            center -= terms.scores / 2
            slack += terms.length_error
            rounding += 2 * terms.score_error
        else:
            center -= norms[:, None] ** 2 / 2 * coefficients
            slack += 2 * norms * underflow(problem.num_classes, problem.dtype) ** 0.5
            rounding += slack * norms
        distance_error += slack
    # Smooth lists have a second certificate, which goes below this one's floor.
    settled = full.at_floor & (not (features.joint and problem.loss.smooth))
    return Ball(
        center,
        _widen(problem, radius * problem.reach + rounding),
        distance,
        _widen(problem, distance_error),
        (norms == 0) | ((removed == 0) & settled),
    )


def is_certified(scores: Any, score_error: Any, mask: Any, xp: ModuleType = jnp) -> Any:
    """Whether the best candidate leads the second by more than any difference can be off."""
    ranked = xp.sort(scores if mask is None else xp.where(mask, scores, -xp.inf), axis=-1)
    return ranked[..., -1] - ranked[..., -2] > score_error


def meets_need(
    problem: FlatProblem, row: Array, scores: Array, score_error: Array, score_tol: Array
) -> Array:
    """Whether one row's scores are within `score_tol`, and its prediction is certified."""
    mask = None if problem.mask is None else problem.mask[row]
    return (score_error <= score_tol) & is_certified(scores, score_error, mask)
