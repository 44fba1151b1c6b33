"""Loops over single numbers, compiled as one function on CPUs.

XLA's CPU runtime dispatches each operation of a loop by itself, at a cost far above that of a few
multiplications. It compiles a loop whole only if its arrays are tiny, by marking a call. `kernel`
sets that mark on a call of any size. Where the mark means nothing, the results are the same.

Inside a kernel:
- there may be no scatter, sort or library call, and XLA hands long reductions to a library, so
  they go through `total` and `largest`;
- an array is updated in place only if every read of it feeds the update. Otherwise XLA copies it
  on every turn of the loop.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

_State = TypeVar("_State")
_LONGEST_REDUCTION = 1024
# Neighbours that a shuffle keeps together, so that they share trips to memory.
_RUN = 8


def kernel(function: Callable[[Any, _State], _State]) -> Callable[[Any, _State], _State]:
    """Marks `state = function(inputs, state)`, which may close over no array.

    Under vmap the lanes take turns.
    """

    @jax.jit
    def serial(start: Array, inputs: Any, state: _State) -> _State:
        # The marks reach every operation in their scope, and would keep inner calls from fusing.
        with set_xla_metadata(xla_cpu_small_call="false", inlineable="true"):
            # XLA aborts on a marked call with an argument that nothing reads. So each is read
            # here, and the barrier below keeps XLA from knowing any of their values.
            for leaf in jax.tree.leaves((inputs, state)):
                start |= get(leaf, *[np.uint32(0)] * leaf.ndim) == 1
            return when(start, functools.partial(function, inputs), state)

    def marked(inputs: Any, state: _State) -> _State:
        arguments = jax.lax.optimization_barrier((np.True_, inputs, state))
        with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
            return serial(*arguments)

    return jax.custom_batching.sequential_vmap(marked)


def loop(start: Any, stop: Any, body: Callable[[Array, _State], _State], state: _State) -> _State:
    """`fori_loop` with an int32 index."""
    return jax.lax.while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + 1, body(*carry)),
        (jnp.asarray(start, jnp.int32), state),
    )[1]


def when(condition: Array, body: Callable[[_State], _State], state: _State) -> _State:
    """`body(state)` or else `state`. Unlike `cond`, it copies nothing, with or without vmap."""
    done: Any = np.False_
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (done, body(carry[1])), (condition, state)
    )[1]


def get(array: Array, *index: Any) -> Array:
    """`array[index]`, for indices in range."""
    rest = array.shape[len(index) :]
    sizes = (1,) * len(index) + rest
    piece = jax.lax.dynamic_slice(array, _start(array, index), sizes, allow_negative_indices=False)
    return jax.lax.reshape(piece, rest)


def put(array: Array, value: Any, *index: Any) -> Array:
    """`array.at[index].set(value)`, for indices in range."""
    update = jax.lax.expand_dims(jnp.asarray(value, array.dtype), range(len(index)))
    start = _start(array, index)
    return jax.lax.dynamic_update_slice(array, update, start, allow_negative_indices=False)


def add(array: Array, value: Array, *index: Any) -> Array:
    """`array.at[index].add(value)`, for indices in range."""
    return put(array, get(array, *index) + value, *index)


def _start(array: Array, index: tuple[Any, ...]) -> tuple[Any, ...]:
    # XLA clamps every index, and an unsigned one only from above.
    unsigned = (jax.lax.convert_element_type(i, np.uint32) for i in index)
    return (*unsigned, *[np.uint32(0)] * (array.ndim - len(index)))


def total(vector: Array) -> Array:
    """The sum of a vector."""
    return _shorten(vector, jnp.add, 0.0).sum()


def largest(vector: Array) -> Array:
    """The maximum of a vector."""
    return _shorten(vector, jnp.maximum, -np.inf).max()


def _shorten(vector: Array, combine: Callable[[Array, Array], Array], neutral: float) -> Array:
    width = _LONGEST_REDUCTION
    if len(vector) <= width:
        return vector
    pieces = jnp.pad(vector, (0, -len(vector) % width), constant_values=neutral).reshape(-1, width)
    return loop(1, len(pieces), lambda k, combined: combine(combined, get(pieces, k)), pieces[0])


def shuffled(
    count: Any, seed: Array, body: Callable[[Array, _State], _State], state: _State
) -> _State:
    """Runs `body` on each index below `count`, in a pseudo-random order that `seed` picks."""
    bits = 32 - jax.lax.clz(jnp.asarray(jnp.maximum((count - 1) // _RUN, 1), jnp.uint32))
    mask, key = (np.uint32(1) << bits) - 1, scramble(seed)

    def visit(position: Array, state: _State) -> _State:
        # Each round is a bijection of the numbers with that many bits.
        index = position.astype(jnp.uint32)
        for shift in (0, 11, 21):
            index = (index * (key >> shift | 1) + (key >> shift + 3)) & mask
            index ^= index >> (bits + 1) // 2
        first = index.astype(jnp.int32) * _RUN
        return loop(first, jnp.minimum(first + _RUN, count), body, state)

    return loop(0, mask.astype(jnp.int32) + 1, visit, state)


def scramble(seed: Array) -> Array:
    """32 bits that look unrelated for different seeds."""
    bits = seed.astype(jnp.uint32) + 1
    for _ in range(2):
        bits *= np.uint32(2654435761)
        bits ^= bits >> 15
    return bits
