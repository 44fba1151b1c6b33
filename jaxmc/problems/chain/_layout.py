"""Where each token is: in its sequence, and on the grid that the recursions run over."""

import dataclasses
import heapq
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """N tokens, sequence after sequence.

    On the *grid*, sequences lie end to end in lanes of nearly equal height. A recursion takes one
    step in all lanes at once, and starts afresh at each first token, so little is spent on padding.
    An empty cell, or a token that is padding, is a sequence of its own that counts for nothing.
    """

    lengths: Any
    starts: Any
    """(n,): each sequence's first token."""
    owners: Any
    """(N,): each token's sequence."""
    positions: Any
    grid: Any
    """(height, lanes): the token in each cell, or N."""
    cells: Any
    """(N,): each token's index in the flattened grid."""
    padded_length: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def packed(cls, lengths: np.ndarray, padded_length: int) -> Self:
        """For concrete lengths. No token is padding."""
        count = int(lengths.sum())
        num_lanes = count // int(lengths.max())
        # The longest sequence that is left goes into the lowest lane. A lane is its next free cell.
        free, bases = list(range(num_lanes)), np.empty_like(lengths)
        order = np.argsort(-lengths, kind="stable")
        bases[order] = [
            heapq.heapreplace(free, free[0] + num_lanes * size) for size in lengths[order].tolist()
        ]
        starts = np.cumsum(lengths, dtype=np.int32) - lengths
        owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        positions = np.arange(count, dtype=np.int32) - starts[owners]
        cells = bases[owners] + num_lanes * positions
        grid = np.full((max(free) // num_lanes, num_lanes), count, np.int32)
        grid.flat[cells] = np.arange(count)
        return cls(lengths, starts, owners, positions, grid, cells, padded_length)

    @classmethod
    def rectangular(cls, lengths: Array, padded_length: int) -> Self:
        """For traced lengths: a lane for each sequence, and a token for each place."""
        count = len(lengths)
        tokens = jnp.arange(count * padded_length, dtype=jnp.int32)
        owners, positions = jnp.divmod(tokens, padded_length)
        grid = tokens.reshape(count, padded_length).T
        cells = positions * count + owners
        lengths = lengths.astype(jnp.int32)
        return cls(lengths, grid[0], owners, positions, grid, cells, padded_length)

    @property
    def num_tokens(self) -> int:
        return self.owners.shape[-1]

    @property
    def remaining(self) -> Array:
        """The tokens from each one to the end of its sequence, itself included."""
        return self.lengths[self.owners] - self.positions

    @property
    def real(self) -> Array:
        return self.remaining > 0

    @property
    def first(self) -> Array:
        return (self.positions == 0) | ~self.real

    @property
    def last(self) -> Array:
        return self.remaining <= 1

    @property
    def occupied(self) -> Any:
        """(n, T): false at the padding."""
        return np.arange(self.padded_length) < self.lengths[:, None]

    def to_grid(self, values: Array, fill: Any = 0) -> Array:
        """From (N, ...) to (height, ..., lanes). With the lanes last, every step is vectorised."""
        gathered = jnp.take(values, self.grid, axis=0, mode="fill", fill_value=fill)
        return jnp.moveaxis(gathered, 1, -1)

    def from_grid(self, values: Array) -> Array:
        return jnp.moveaxis(values, -1, 1).reshape(-1, *values.shape[1:-1])[self.cells]

    def flat(self, values: Any) -> Any:
        """From (n, T, ...) to (N, ...)."""
        return values[self.owners, self.positions]

    def padded(self, values: Array, fill: Any = 0) -> Array:
        """From (N, ...) to (n, T, ...)."""
        gathered = jnp.take(values, self.tokens_of(slice(None)), axis=0)
        return jnp.where(jnp.expand_dims(self.occupied, range(2, gathered.ndim)), gathered, fill)

    def tokens_of(self, rows: Any) -> Array:
        """T tokens for each of some sequences. Those at the padding are arbitrary."""
        tokens = self.starts[rows][..., None] + np.arange(self.padded_length, dtype=np.int32)
        return jnp.minimum(tokens, self.num_tokens - 1)

    def total(self, values: Array) -> Array:
        """The sum of one number for each token over each sequence."""
        values = jnp.where(self.real, values, 0)
        return jax.ops.segment_sum(values, self.owners, len(self.lengths), indices_are_sorted=True)
