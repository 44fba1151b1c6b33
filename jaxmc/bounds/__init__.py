"""The leave-one-out bounds of Zhang (2004), and the risk bounds of Lei et al. (2015)."""

from jaxmc.bounds._bound import Bound
from jaxmc.bounds._complexity import gaussian_complexity
from jaxmc.bounds._risk import (
    applicable_risk,
    risk_by_block_norm,
    risk_by_gaussian_complexity,
    risk_by_strong_convexity,
)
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
    "applicable_risk",
    "gaussian_complexity",
    "loo_distance",
    "loo_hinge_loss",
    "loo_large_scale_hinge_loss",
    "loo_max_ent_loss",
    "loo_max_hinge_loss",
    "loo_separable_hinge_loss",
    "risk_by_block_norm",
    "risk_by_gaussian_complexity",
    "risk_by_strong_convexity",
]
