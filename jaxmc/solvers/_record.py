"""How a fit ended, in plain numbers for a table."""

from typing import Any

import numpy as np

from jaxmc.solvers._base import Solution, Status


def record(solution: Solution, lane: Any = ()) -> dict[str, Any]:
    """Of a solution, or of one lane of a batch of them."""
    names = ("primal_value", "gap", "steps", "status")
    fields = {name: np.asarray(getattr(solution, name))[lane].item() for name in names}
    return fields | {"status": Status(fields["status"]).name.lower()}
