"""The questions of leave-one-out: a row's scores under the solution without it."""

from typing import Any, NamedTuple, Self

import numpy as np


class Questions(NamedTuple):
    """The first axis runs over questions. `Removals` are those about sets, or about other rows."""

    removed: Any
    """(questions, 1): the row whose weight goes to zero."""
    scored: Any
    """(questions,): the same row."""

    @classmethod
    def leaving_out(cls, rows: np.ndarray) -> Self:
        """Those of leave-one-out."""
        return cls(rows.astype(np.int32)[:, None], rows.astype(np.int32))

    @property
    def own_rows(self) -> bool:
        """Whether each removes one row, and scores that same row."""
        return True

    def take(self, index: Any) -> Self:
        return type(self)(self.removed[index], self.scored[index])
