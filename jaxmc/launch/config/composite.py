"""The functions ψ and φ of the loss ψ(Σ φ) that a config can name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.losses import Composite

PHI: dict[str, Callable[[Array], Array]] = {
    "exp": lambda t: jnp.exp(-t),
    "logistic": lambda t: jax.nn.softplus(-t),
    "squared_hinge": lambda t: jnp.maximum(1 - t, 0) ** 2,
}
PSI: dict[str, Callable[[Array], Array]] = {
    "identity": lambda total: total,
    "log1p": jnp.log1p,
    "sqrt1p": lambda total: total / (1 + jnp.sqrt(1 + total)),  # √(1 + total) − 1
}
# The φ with which each ψ gives a convex and smooth loss. ln(1 + Σφ) is convex where ln φ is, and
# √(1 + Σφ), a Euclidean norm, where √φ is.
_PARTNERS = {"identity": tuple(PHI), "log1p": ("exp",), "sqrt1p": ("exp", "squared_hinge")}


def make_composite(psi: str, phi: str) -> Composite:
    """The loss of these names. A certificate needs convexity, so other pairs are refused."""
    if phi not in _PARTNERS[psi]:
        partners = " or ".join(f'"{name}"' for name in _PARTNERS[psi])
        raise ValueError(
            f'model.psi = "{psi}" with model.phi = "{phi}" is not convex, so nothing could be '
            f'certified. Use model.phi = {partners}, or model.psi = "identity".'
        )
    return Composite(PSI[psi], PHI[phi])
