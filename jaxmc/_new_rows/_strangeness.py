"""How badly a class suits a row, with bounds: the nonconformity score of conformal prediction."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._new_rows._screens import Scores
from jaxmc._numerics.rounding import gamma, underflow
from jaxmc.loo._probabilities import Link
from jaxmc.problems import FlatProblem


class Strangeness(NamedTuple):
    """An estimate for each class, and two ends that hold the exact value."""

    value: Array
    low: Array
    high: Array

    def within(self, other: Self) -> Self:
        """With the closer of each two ends."""
        low, high = jnp.maximum(self.low, other.low), jnp.minimum(self.high, other.high)
        return type(self)(self.value, low, high)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """The log odds against a class, which rise with 1 - Pr(class), where the model has
    probabilities. Otherwise the lead of its best rival."""

    scale: Array | np.ndarray | None
    """Maxent's τ; None for leads."""
    margin: Array | np.ndarray | None
    """Its γ; None if that is 0."""

    @classmethod
    def of(cls, problem: FlatProblem) -> Self:
        link = Link.of(problem, np.zeros(0, int))
        if link.refusal:
            return cls(None, None)
        margin = np.asarray(link.margin, problem.dtype) if link.margin else None
        return cls(np.asarray(link.scale, problem.dtype), margin)

    @property
    def slope(self) -> Array | np.ndarray | float:
        """The most that the strangeness moves for each unit of the score differences."""
        return 1.0 if self.scale is None else self.scale * (1 if self.margin is None else 2)

    def strangeness(self, scores: Scores, mask: Array | None) -> Strangeness:
        """It is +inf for a class that is no candidate, and -inf for the only one."""
        dtype, classes = scores.value.dtype, scores.value.shape[-1]
        logits = scores.value if self.scale is None else self.scale * scores.value
        size = abs(logits).max(-1, keepdims=True)
        # After an overflow nothing is known.
        known = jnp.isfinite(8 * abs(logits).sum(-1, keepdims=True))
        logits = jnp.where(known, logits, 0)
        if mask is not None:
            logits = jnp.where(mask, logits, -jnp.inf)
        if self.scale is None:
            value, rounding = _best_other(logits) - logits, gamma(8, dtype) * size
        else:
            if self.margin is not None:
                size += self.scale * jnp.abs(self.margin)
                logits += jnp.logaddexp(_all_others(logits), logits - self.scale * self.margin)
            value = _all_others(logits) - logits
            rounding = gamma(16 * classes + 256, dtype) * (size + 1)
        error = (1 + gamma(8, dtype)) * self.slope * scores.error[..., None] + rounding
        error = jnp.where(known & ~jnp.isnan(error), error + underflow(4, dtype), jnp.inf)
        error = jnp.where(jnp.isinf(value), 0, error)
        return Strangeness(value, value - error, value + error)


def _two_best(values: Array) -> tuple[Array, Array, Array]:
    """The largest value, where it stands alone, and the next."""
    top = values.max(-1, keepdims=True)
    alone = (values == top) & ((values == top).sum(-1, keepdims=True) == 1)
    return top, alone, jnp.where(alone, -jnp.inf, values).max(-1, keepdims=True)


def _best_other(values: Array) -> Array:
    top, alone, second = _two_best(values)
    return jnp.where(alone, second, top)


def _all_others(values: Array) -> Array:
    """ln Σ_{l≠j} exp(values_l). No sum cancels by more than half."""
    top, alone, second = _two_best(values)
    terms = jnp.where(alone, 0, jnp.exp(values - jnp.where(second == -jnp.inf, top, second)))
    total = terms.sum(-1, keepdims=True)
    # Beside the largest value, the others count by their ratio to it.
    others = jnp.where(alone, total, jnp.exp(second - top) * (total - terms) + (second < top))
    return jnp.log(others) + jnp.where(alone, second, top)
