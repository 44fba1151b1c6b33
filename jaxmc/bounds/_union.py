"""Balls that are fixed before the data, and the union bound that pays for choosing among them."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxmc import _inputs
from jaxmc._inputs import namespace
from jaxmc.bounds._complexity import as_probability

# They cannot follow the scale of the data, so they span every likely one.
_DEFAULT_RADII = 2.0 ** np.arange(-16, 16)


class Union(NamedTuple):
    """A family of radii. Bad values that are traced become NaN."""

    delta: Any
    choices: Any
    radii: Any
    """A list of radii, or the least one of a doubling grid."""
    doubling: bool

    def candidates(self, norm: Any) -> tuple[Any, Any]:
        """The radii to try for a model of this norm, and the share of δ that each gets."""
        if not self.doubling:
            return self.radii, 1 / len(self.radii)
        xp = namespace(self.radii, norm)
        steps = xp.ceil(xp.log2(xp.maximum(norm / self.radii[0], 1)))
        return self.radii * 2**steps, 1 / ((steps + 1) * (steps + 2))


def make_union(
    delta: ArrayLike, radii: Any = None, base_radius: ArrayLike | None = None, choices: Any = 1
) -> Union:
    """Validates the arguments that all risk bounds share."""
    if base_radius is None:
        radii = _inputs.as_floats(_DEFAULT_RADII if radii is None else radii, "radii", float)
        if radii.ndim > 1 or not radii.size:
            raise ValueError(f"radii must be a number or a list, but has shape {radii.shape}")
        _inputs.require(radii > 0, "radii", "positive", radii)
    elif radii is None:
        radii = _inputs.as_scalar(base_radius, "base_radius", float)
    else:
        raise ValueError("give radii or base_radius, not both")
    count = _inputs.as_scalar(choices, "choices", float, positive=False)
    whole = (count >= 1) & (count % 1 == 0)
    _inputs.require(whole, "choices", "a positive integer", choices)
    return Union(
        as_probability(delta),
        namespace(count).where(whole, count, np.nan)[()],
        namespace(radii).where(radii > 0, radii, np.nan).reshape(-1),
        doubling=base_radius is not None,
    )
