"""What each theorem returns."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bound:
    """The right side of an inequality, and its left side where that was measured."""

    source: str = dataclasses.field(metadata={"static": True})
    quantity: str = dataclasses.field(metadata={"static": True})
    kind: str = dataclasses.field(metadata={"static": True})
    """"loo_estimate": it holds for this data set's leave-one-out quantity, with certainty. It is
    not a confidence bound on the risk.
    "risk": it holds for new examples, with probability 1 - `terms["delta"]` over the training set.
    "monte_carlo": it holds for this data set, with that probability over the PRNG key."""
    value: Any
    terms: dict[str, Any]
    measured: Any = None
    measured_interval: tuple[Any, Any] | None = None
    """The exact left side lies in here."""
    error_bound: Any = None
    """The bound on an error rate that follows, if one does: leave-one-out, or for new examples."""

    @property
    def vacuous(self) -> Any:
        """Whether `error_bound` says nothing."""
        return self.error_bound is not None and self.error_bound >= 1
