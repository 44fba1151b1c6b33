"""Multi-class losses, as plain functions of scores and as objects for `make_problem`."""

from jaxmc.losses._base import Loss
from jaxmc.losses._hinge import MaxHinge, SumHinge, max_hinge, sum_hinge
from jaxmc.losses._max_ent import MaxEnt, max_ent

_BY_NAME: dict[str, type[Loss]] = {loss.name: loss for loss in (SumHinge, MaxHinge, MaxEnt)}

__all__ = ["Loss", "MaxEnt", "MaxHinge", "SumHinge", "max_ent", "max_hinge", "sum_hinge"]
