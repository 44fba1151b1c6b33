"""A round of block ascent on a hinge's dual: list what can move, and pass over that alone."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics import serial
from jaxmc._numerics.serial import get, loop, put, when
from jaxmc.features._explicit import explicit
from jaxmc.losses._base import pairing
from jaxmc.solvers._coordinate_ascent._hinge_step import Block, Hinges, Setting, block_step, bounds

# A row may take in this many classes in a round, or as many as it has.
_ENTRANTS = 3
# A round ends once a pass moves the scores by this share of what the first did.
_REDUCTION = 0.1
# The time of a visit to a row, and to a class of it, in multiplications.
_ROW_COST, _CLASS_COST = 60, 30


class Queue(NamedTuple):
    """The rows that can move, each with a list of its classes that can."""

    lists: Array
    rows: Array
    counts: Array
    size: Array

    @classmethod
    def empty(cls, lists: Array) -> Self:
        rows = jnp.zeros(len(lists), jnp.int32)
        return cls(lists, rows, rows, jnp.int32(0))

    def push(self, lists: Array, row: Array, count: Array) -> Self:
        """Adds a row, unless it has no two classes to move mass between."""
        rows, counts = put(self.rows, row, self.size), put(self.counts, count, self.size)
        return type(self)(lists, rows, counts, self.size + (count > 1))


def ascend(setting: Setting, state: Hinges, violations: Array) -> Hinges:
    """One round, from the present violations."""
    problem = setting.problem
    losses = problem.loss.value(violations)
    gaps = losses - pairing(problem.on_rivals(state.shifts), violations)
    unsolved = (gaps > 8 * jnp.finfo(problem.dtype).eps * losses) & (setting.costs > 0)
    queue = Queue.empty(jnp.zeros(problem.dual_shape, jnp.int32))
    return passes(setting, state, _enlist((setting, state, violations, unsolved), queue))[0]


@serial.kernel
def _enlist(inputs: tuple[Setting, Hinges, Array, Array], queue: Queue) -> Queue:
    setting, state, violations, unsolved = inputs

    def visit(row: Array, queue: Queue) -> Queue:
        def gain(column: Array) -> Array:
            at_label = column == get(setting.problem.labels, row)
            return jnp.where(at_label, 0, get(violations, row, column))

        return when(get(unsolved, row), lambda q: enlist(setting, state, gain, row, q), queue)

    return loop(0, len(unsolved), visit, queue)


def enlist(
    setting: Setting, state: Hinges, gain: Callable[[Array], Array], row: Array, queue: Queue
) -> Queue:
    """Lists a row's classes that can give mass, and the most violated that would take it."""
    problem, classes = setting.problem, setting.problem.num_classes

    def gives(column: Array) -> Array:
        (low, high), shift = bounds(problem, row, column), get(state.shifts, row, column)
        return (shift > low) & ((shift < high) | (gain(column) <= state.slack))

    def hold(column: Array, listed: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def append(listed: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            lists, count, least = listed
            least = jnp.where(gives(column), jnp.minimum(least, gain(column)), least)
            return put(lists, column, row, count), count + 1, least

        return when(gives(column).any(), append, listed)

    start = queue.lists, jnp.int32(0), jnp.full_like(state.slack, np.inf)
    lists, held, least = loop(0, classes, hold, start)
    full = jnp.minimum(held + jnp.maximum(held, _ENTRANTS), classes)
    floor = least - state.slack
    # Ties, as at W = 0, go to different classes in different rows.
    offset = jax.lax.rem(serial.scramble(row + setting.seed), np.uint32(classes)).astype(jnp.int32)

    def urge(column: Array) -> Array:
        empty = get(state.shifts, row, column) <= bounds(problem, row, column)[0]
        return jnp.where(empty, gain(column) - floor, 0).max()

    def offer(turn: Array, listed: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        column = turn + offset - jnp.where(turn + offset < classes, 0, classes)

        def insert(listed: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            lists, count, _ = listed
            lists, place = jax.lax.while_loop(
                lambda s: (s[1] > held) & (urge(get(s[0], row, s[1] - 1)) < urge(column)),
                lambda s: (put(s[0], get(s[0], row, s[1] - 1), row, s[1]), s[1] - 1),
                (lists, jnp.minimum(count, full - 1)),
            )
            lists, count = put(lists, column, row, place), jnp.minimum(count + 1, full)
            return lists, count, jnp.where(count == full, urge(get(lists, row, full - 1)), 0)

        return when((urge(column) > listed[2]) & ~gives(column).any(), insert, listed)

    lists, count, _ = loop(0, classes, offer, (lists, held, jnp.zeros((), problem.dtype)))
    return queue.push(lists, row, count)


def passes(setting: Setting, state: Hinges, queue: Queue) -> tuple[Hinges, Queue]:
    """Passes over a queue, for at most a few times as long as scoring all rows takes."""
    entries = explicit(setting.problem.features).entries()
    budget = (entries / 2 + 8).sum() * (setting.problem.num_classes + 4)
    return _passes((setting, entries, budget), (state, queue))


class _Sweep(NamedTuple):
    state: Hinges
    queue: Queue
    block: Block
    work: Array
    moved: Array
    """The sum over the rows of how far their scores moved."""


@serial.kernel
def _passes(
    inputs: tuple[Setting, Array, Array], start: tuple[Hinges, Queue]
) -> tuple[Hinges, Queue]:
    setting, entries, budget = inputs
    zero = jnp.zeros_like(start[0].slack)

    def one_pass(carry: tuple[_Sweep, Array, Array]) -> tuple[_Sweep, Array, Array]:
        old, done, goal = carry

        def visit(position: Array, sweep: _Sweep) -> _Sweep:
            row, count = get(old.queue.rows, position), get(old.queue.counts, position)
            state, lists, block, kept, moved = block_step(
                setting, sweep.state, sweep.queue.lists, sweep.block, row, count
            )
            work = sweep.work + _ROW_COST + count * (_CLASS_COST + get(entries, row))
            queue = sweep.queue.push(lists, row, kept)
            return _Sweep(state, queue, block, work, sweep.moved + moved)

        fresh = old._replace(queue=Queue.empty(old.queue.lists), moved=zero)
        new = serial.shuffled(old.queue.size, setting.seed * 1024 + done, visit, fresh)
        state = new.state._replace(slack=new.moved / jnp.maximum(old.queue.size, 1))
        goal = jnp.where(done == 0, _REDUCTION * new.moved, goal)
        return new._replace(state=state), done + 1, goal

    def unfinished(carry: tuple[_Sweep, Array, Array]) -> Array:
        return (carry[0].moved > carry[2]).any() & (carry[0].work < budget)

    first = _Sweep(*start, Block.room(start[0]), jnp.zeros_like(budget), zero + 1)
    return jax.lax.while_loop(unfinished, one_pass, (first, jnp.int32(0), zero))[0][:2]
