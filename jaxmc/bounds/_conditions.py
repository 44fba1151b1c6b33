"""Conditions and arithmetic that work both on concrete values and under tracing."""

from typing import Any

import jax
import numpy as np

from jaxmc._inputs import is_traced, namespace


class NotApplicableError(ValueError):
    """A theorem's condition does not hold."""


def need(condition: Any, reason: str) -> None:
    """Raises unless the condition holds. A traced one is left to `or_infinite`."""
    if not is_traced(condition) and not condition:
        raise NotApplicableError(reason)


def on_host(values: Any) -> Any:
    """NumPy's arithmetic needs no compilation. Tracers stay as they are."""
    return jax.tree.map(lambda v: v if is_traced(v) else np.asarray(v)[()], values)


def or_infinite(value: Any, condition: Any = True) -> Any:
    """An upper bound, or +inf where it is NaN or its condition fails."""
    xp = namespace(value, condition)
    return xp.where(condition & ~xp.isnan(value), value, np.inf)[()]
