"""Multi-class losses, as plain functions of scores and as objects for `make_problem`."""

from jaxmc.losses._base import Curvature, Loss
from jaxmc.losses._composite import Composite
from jaxmc.losses._hinge import MaxHinge, SumHinge, max_hinge, sum_hinge
from jaxmc.losses._lee_lin_wahba import LeeLinWahba, lee_lin_wahba
from jaxmc.losses._lq_hinge import LqHinge, lq_hinge
from jaxmc.losses._margin import (
    MarginLogistic,
    MarginSquaredHinge,
    margin_logistic,
    margin_squared_hinge,
)
from jaxmc.losses._max_ent import MaxEnt, max_ent

# The losses whose parameters are all numbers.
BY_NAME: dict[str, type[Loss]] = {
    loss.name: loss
    for loss in (
        SumHinge,
        MaxHinge,
        MaxEnt,
        LqHinge,
        MarginSquaredHinge,
        MarginLogistic,
        LeeLinWahba,
    )
}

__all__ = [
    "BY_NAME",
    "Composite",
    "Curvature",
    "LeeLinWahba",
    "Loss",
    "LqHinge",
    "MarginLogistic",
    "MarginSquaredHinge",
    "MaxEnt",
    "MaxHinge",
    "SumHinge",
    "lee_lin_wahba",
    "lq_hinge",
    "margin_logistic",
    "margin_squared_hinge",
    "max_ent",
    "max_hinge",
    "sum_hinge",
]
