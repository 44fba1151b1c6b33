"""The stability theorems of Zhang (2004), each beside the quantity that it bounds."""

from jaxmc.bounds._bound import Bound
from jaxmc.bounds._stability import (
    applicable,
    loo_distance,
    loo_hinge_loss,
    loo_large_scale_hinge_loss,
    loo_max_ent_loss,
    loo_max_hinge_loss,
    loo_separable_hinge_loss,
)

__all__ = [
    "Bound",
    "applicable",
    "loo_distance",
    "loo_hinge_loss",
    "loo_large_scale_hinge_loss",
    "loo_max_ent_loss",
    "loo_max_hinge_loss",
    "loo_separable_hinge_loss",
]
