"""What a leave-one-out run starts from, and what it tells its caller as rows finish."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmc.problems import Certificate
from jaxmc.solvers import Solution
from jaxmc.solvers._default import Method

# Finished rows: their indices under "rows", and arrays that follow them. Workdirs store these.
Record = Mapping[str, np.ndarray]


class Start(NamedTuple):
    """The polished solution with its certificate, and the settings of the refits."""

    solution: Solution
    full: Certificate
    method: Method
    score_tol: np.ndarray
    max_steps: Array
    share_work: bool


class Journal(NamedTuple):
    """The rows of `known` are not computed again, and every other is given to `save` once."""

    known: Sequence[Record] = ()
    save: Callable[[Record], Any] | None = None
    progress: Callable[[int, int], Any] | None = None
