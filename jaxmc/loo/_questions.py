"""What the engine is asked: a row's scores under the solution without some rows."""

from typing import Any, NamedTuple, Self

import numpy as np


class Questions(NamedTuple):
    """The first axis runs over questions."""

    removed: Any
    """(questions, m): the rows whose weight goes to zero. A smaller set repeats one of its rows."""
    scored: Any
    """(questions,): the row whose scores are wanted."""

    @classmethod
    def leaving_out(cls, rows: np.ndarray) -> Self:
        """Those of leave-one-out."""
        return cls(rows.astype(np.int32)[:, None], rows.astype(np.int32))

    @property
    def own_rows(self) -> bool:
        """Whether each removes one row, and scores that same row."""
        return self.removed.shape[1] == 1 and np.array_equal(self.removed[:, 0], self.scored)

    def take(self, index: Any) -> Self:
        return type(self)(self.removed[index], self.scored[index])
