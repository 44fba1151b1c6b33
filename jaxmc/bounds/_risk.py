"""The bounds of Lei et al. (2015) on the error rate for new examples.

All are Theorem 5 with the ramp loss, and differ in their bound on the Gaussian complexity G:

    error <= mean ramp(margin) + 2√(2π)·G + 3√(ln(2/δ)/(2N))

It holds for every W in a ball at once, so the training loss, its costs and the gap play no part.
Rescaling W changes no prediction, so W is always rescaled to the radius in use.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc._inputs import namespace
from jaxmc.bounds import _complexity, _sample
from jaxmc.bounds._bound import Bound
from jaxmc.bounds._conditions import NotApplicableError, on_host, or_infinite
from jaxmc.bounds._sample import Sample
from jaxmc.bounds._union import Union, make_union
from jaxmc.problems import FlatProblem
from jaxmc.solvers import Solution, Status
from jaxmc.solvers._loop import starting_point

# The share of δ that is spent on the Monte-Carlo estimate.
_DRAWS_SHARE = 0.1
_FORMS = {
    "direct": ("Corollary 8, direct", _complexity.direct),
    "as_proved": ("Corollary 8, as proved", _complexity.as_proved),
    "lemma_b3": ("Corollary 8, with Lemma B.3", _complexity.lemma_b3),
}
_THEOREM_7 = ("Theorem 7", _complexity.strongly_convex)


def _theorem_5(
    sample: Sample, union: Union, source: str, slope: Any, share: float, **parts: Any
) -> Bound:
    """The bound at the best radius, given G <= slope·Λ and this share of δ. `parts` are further
    terms, for a radius of 1."""
    xp = namespace(sample, union, slope)
    radii, radius_share = union.candidates(sample.norm)
    ramps = xp.stack([xp.clip(1 - radius * sample.margins, 0, 1).mean() for radius in radii])
    complexities = 2 * np.sqrt(2 * np.pi) * slope * radii
    failure = union.delta * share * radius_share / union.choices
    with np.errstate(divide="ignore"):  # An infinite norm has no share of δ.
        confidence = 3 * xp.sqrt(xp.log(2 / failure) / (2 * sample.num_rows))
    best = xp.argmin(ramps + complexities)
    radius = xp.asarray(radii)[best]
    terms = {
        "ramp_loss": ramps[best],
        "complexity": xp.asarray(complexities)[best],
        "confidence": confidence,
    }
    value = or_infinite(sum(terms.values()), sample.unweighted & xp.isfinite(sample.norm))
    terms |= {"gaussian_complexity": slope * radius, "radius": radius, "delta": union.delta}
    terms |= {name: part * radius for name, part in parts.items()}
    source = f"Lei et al. (2015), {source}"
    return Bound(source, "error rate on new examples", "risk", value, terms, error_bound=value)


def _by_draws(sample: Sample, union: Union) -> Bound:
    # G is linear in the radius, so one estimate serves all radii.
    parts = _complexity.monte_carlo(sample, union.delta * _DRAWS_SHARE / union.choices)
    slope, share = sum(parts.values()), 1 - _DRAWS_SHARE
    return _theorem_5(sample, union, "Theorem 5", slope, share, estimate=parts["estimate"])


def _by_formula(
    sample: Sample, union: Union, source: str, factor: Callable[[int, Any], Any]
) -> Bound:
    slope = factor(sample.num_classes, sample.dual_order) * sample.trace**0.5 / sample.num_rows
    return _theorem_5(sample, union, source, slope, 1.0)


def _read(
    problem: FlatProblem, solution: Solution, key: Array | None = None, draws: int = 1
) -> Sample:
    sample = _sample.read(problem, starting_point(problem, solution)[0], key, draws)
    convex = on_host(solution.status) != int(Status.NOT_CONVEX)
    return sample._replace(norm=or_infinite(sample.norm, convex))


def risk_by_gaussian_complexity(
    problem: FlatProblem,
    solution: Solution,
    key: Array,
    *,
    delta: ArrayLike = 0.05,
    draws: int = 64,
    radii: Any = None,
    base_radius: ArrayLike | None = None,
    choices: ArrayLike = 1,
) -> Bound:
    """The error rate on new examples: Lei et al. (2015), Theorem 5, with G by Monte Carlo.

    The rows, with their masks, must be independent draws from the distribution of new examples.
    `radii`, `base_radius` and `choices` must be fixed before seeing them.

    Args:
        problem: one whose weights are all 1. Under tracing, other weights give a value of +inf.
        solution: its `params` are the model. It need not have converged.
        key: for the Gaussian draws.
        delta: the probability, over the rows and the key, that the bound fails.
        draws: how many there are. It cannot be traced.
        radii: one radius Λ, or J of them. The model is rescaled to each, each gets δ/J, and the
            least bound is returned. By default the 32 powers of two from 2^-16 to 2^15.
        base_radius: in place of `radii`, use Λ = base_radius·2^k for the least k >= 0 whose ball
            holds the model, and δ/((k + 1)(k + 2)).
        choices: the number of kernels, norm orders or feature maps that this one was picked from.

    Returns:
        A bound whose value is the sum of the terms `ramp_loss`, `complexity` and `confidence`.
    """
    union = make_union(delta, radii, base_radius, choices)
    return _by_draws(_read(problem, solution, _sample.as_key(key), draws), union)


def risk_by_strong_convexity(
    problem: FlatProblem,
    solution: Solution,
    *,
    delta: ArrayLike = 0.05,
    radii: Any = None,
    base_radius: ArrayLike | None = None,
    choices: ArrayLike = 1,
) -> Bound:
    """The error rate on new examples: Lei et al. (2015), Theorem 7.

    The strongly convex function is ½‖W‖²_{2,q}, for the best q from p to 2. The arguments are
    those of `risk_by_gaussian_complexity`.
    """
    union = make_union(delta, radii, base_radius, choices)
    return _by_formula(_read(problem, solution), union, *_THEOREM_7)


def risk_by_block_norm(
    problem: FlatProblem,
    solution: Solution,
    *,
    form: str = "direct",
    delta: ArrayLike = 0.05,
    radii: Any = None,
    base_radius: ArrayLike | None = None,
    choices: ArrayLike = 1,
) -> Bound:
    """The error rate on new examples: Lei et al. (2015), Corollary 8.

    `form` is, from the tightest to the loosest, "direct", "as_proved" or "lemma_b3". The other
    arguments are those of `risk_by_gaussian_complexity`.
    """
    if not isinstance(form, str) or form not in _FORMS:
        raise ValueError(f"form must be one of {', '.join(map(repr, _FORMS))}, but got {form!r}")
    union = make_union(delta, radii, base_radius, choices)
    return _by_formula(_read(problem, solution), union, *_FORMS[form])


def applicable_risk(
    problem: FlatProblem,
    solution: Solution,
    key: Array,
    *,
    delta: ArrayLike = 0.05,
    draws: int = 64,
) -> dict[str, Bound]:
    """Each risk bound whose conditions hold, at the default radii, under its function's name.

    The name of Corollary 8 ends in its form. Each bound holds with probability 1 - `delta`.
    """
    union = make_union(delta)
    try:
        sample = _read(problem, solution, _sample.as_key(key), draws)
    except NotApplicableError:
        return {}
    return {
        "risk_by_gaussian_complexity": _by_draws(sample, union),
        "risk_by_strong_convexity": _by_formula(sample, union, *_THEOREM_7),
    } | {f"risk_by_block_norm_{form}": _by_formula(sample, union, *_FORMS[form]) for form in _FORMS}
