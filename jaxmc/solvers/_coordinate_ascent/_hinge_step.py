"""The exact block step of a hinge's dual, on a list of one row's classes.

A row's *shifts* are b = -α/(C·s): its dual on the rivals, and minus their sum at the label. Its
*gains* g are the violations, and 0 at the label. The best shifts for the row alone are

    clip(b_j + (g_j - μ)/(C·s·‖x‖²·β_j), low_j, high_j),    for the μ that keeps their sum.

The max hinge has low = -1 at the label and 0 elsewhere. The sum hinge has rivals in [0, 1].

With joint features, ‖x‖² is M²/4 times the length of the list. The step then climbs, but is not
exact.

The state may have a last axis of *lanes*: problems that differ by a removed row, and that share
each list and each trip to memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import is_double
from jaxmc._numerics.serial import get, loop, put, when
from jaxmc.features._explicit import explicit
from jaxmc.losses import MaxHinge
from jaxmc.losses._base import is_label
from jaxmc.problems import FlatProblem
from jaxmc.solvers._coordinate_ascent._weighing import Weighing

# Steps go this far beyond the row's optimum. Any factor below 2 still climbs.
_OVERSHOOT = 1.25
_MAX_ROOT_STEPS = 60
_Four = tuple[Array, Array, Array, Array]


class Hinges(NamedTuple):
    """What the steps update."""

    arranged: Array
    """V, or its change since `Setting.gains`, as the features arrange it."""
    shifts: Array
    slack: Array
    """A class at its bound stays in a row's list while it is this near to moving."""


class Setting(NamedTuple):
    """What they only read."""

    problem: FlatProblem
    costs: Array
    stiffness: Array
    """C·s·‖x‖²."""
    beta: Array
    seed: Array
    gains: Array | None = None
    """The gains where `Hinges.arranged` is 0, if those are not the margins."""
    removed: Array | None = None
    """Each lane's removed row."""


class Block(NamedTuple):
    """Room for the listed classes of one row."""

    columns: Array
    shifts: Array
    gains: Array
    eases: Array
    """The step for a unit of gain."""

    @classmethod
    def room(cls, state: Hinges) -> "Block":
        shape, dtype = state.shifts.shape[1:], state.shifts.dtype
        lanes = jnp.zeros(shape, dtype)
        return cls(jnp.zeros(shape[0], jnp.int32), lanes, lanes, jnp.zeros(shape[0], dtype))


def to_shifts(problem: FlatProblem, dual: Array) -> Array:
    """The shifts of a feasible dual."""
    total = dual.sum(-1, keepdims=True)
    total = jnp.minimum(total, 1) if isinstance(problem.loss, MaxHinge) else total
    return jnp.where(is_label(problem.labels, problem.num_classes), -total, dual)


def bounds(problem: FlatProblem, row: Array, column: Array) -> tuple[Array, Array]:
    """The range of one shift."""
    at_label, one = column == get(problem.labels, row), jnp.ones((), problem.dtype)
    if isinstance(problem.loss, MaxHinge):
        return jnp.where(at_label, -one, 0), one * np.inf
    return jnp.where(at_label, -one * np.inf, 0), jnp.where(at_label, np.inf, one)


def block_step(
    setting: Setting, state: Hinges, lists: Array, block: Block, row: Array, count: Array
) -> tuple[Hinges, Array, Block, Array, Array]:
    """Solves one row, and drops from its list what is stuck at a bound. Also returns the list's
    new length, and how far the row's scores moved."""
    problem = setting.problem
    features, stiffness = explicit(problem.features), get(setting.stiffness, row)
    if features.joint:
        stiffness *= count.astype(stiffness.dtype) / 2

    def read(slot: Array, block: Block) -> Block:
        column = get(lists, row, slot)
        entries, factor, beta = Weighing.of(problem, get(setting.beta, column))
        gain = factor * features.score(state.arranged, row, column, entries)
        gain += _offset(setting, row, column)
        fields = column, get(state.shifts, row, column), gain, _OVERSHOOT / (stiffness * beta)
        return Block(*(put(old, new, slot) for old, new in zip(block, fields, strict=True)))

    block = loop(0, count, read, block)
    if isinstance(problem.loss, MaxHinge) and not is_double(problem.dtype):
        # A short row's μ is very near its top gain, and must be resolved against that.
        gains = block.gains
        top = loop(1, count, lambda k, top: jnp.maximum(top, get(gains, k)), gains[0])
        gains = loop(0, count, lambda k, gains: put(gains, get(gains, k) - top, k), gains)
        block = block._replace(gains=gains)
    level = _level(problem, block, row, count)

    def write(slot: Array, written: tuple[Hinges, Array, Array, Array]) -> Any:
        state, lists, kept, moved = written
        column, old, gain, ease = (get(field, slot) for field in block)
        low, high = bounds(problem, row, column)
        new = jnp.clip(old + (gain - level) * ease, low, high)
        if setting.removed is not None:
            new = jnp.where(setting.removed == row, old, new)
        amount = (get(setting.costs, row) * (old - new)).astype(state.arranged.dtype)
        arranged = when(
            (amount != 0).any(), lambda v: features.add_row(v, row, amount, column), state.arranged
        )
        state = state._replace(arranged=arranged, shifts=put(state.shifts, new, row, column))
        loose = ((new > low) & (new < high)) | (jnp.abs(gain - level) <= state.slack)
        moved = jnp.maximum(moved, jnp.abs(new - old) * (1 / ease))
        return state, put(lists, column, row, kept), kept + loose.any(), moved

    start = state, lists, jnp.int32(0), jnp.zeros_like(level)
    state, lists, kept, moved = loop(0, count, write, start)
    return state, lists, block, kept, moved


def _offset(setting: Setting, row: Array, column: Array) -> Array:
    problem = setting.problem
    if setting.gains is not None:
        return get(setting.gains, row, column)
    cost = jnp.ones((), problem.dtype) if problem.cost is None else get(problem.cost, row, column)
    return jnp.where(column == get(problem.labels, row), 0, cost)


def _level(problem: FlatProblem, block: Block, row: Array, count: Array) -> Array:
    """μ, by Newton's method inside a bracket. It starts from the μ at which no bound matters."""
    zero = jnp.zeros_like(block.gains[0])

    def survey(slot: Array, totals: _Four) -> _Four:
        gain, ease = get(block.gains, slot), get(block.eases, slot)
        low, high = jnp.minimum(totals[0], gain), jnp.maximum(totals[1], gain)
        return low, high, totals[2] + gain * ease, totals[3] + ease

    low, high, weighted, total = loop(0, count, survey, (zero + np.inf, zero - np.inf, zero, zero))
    unit = 4 * jnp.finfo(problem.dtype).eps

    def refine(search: _Four) -> _Four:
        level, low, high, steps = search

        def add(slot: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            column, old, gain, ease = (get(field, slot) for field in block)
            wanted = old + (gain - level) * ease
            new = jnp.clip(wanted, *bounds(problem, row, column))
            return sums[0] + (new - old), sums[1] + jnp.where(new == wanted, ease, 0)

        excess, slope = loop(0, count, add, (zero, zero))
        low, high = jnp.where(excess > 0, level, low), jnp.where(excess > 0, high, level)
        guess = level + excess / slope
        guess = jnp.where((guess > low) & (guess < high), guess, (low + high) / 2)
        unsolved = jnp.abs(excess) > unit * (1 + jnp.abs(level) * slope)
        level = jnp.where(unsolved, guess, level)
        return level, low, high, jnp.where(unsolved.any(), steps - 1, 0)

    start = weighted / total, low - 1, high + 1, jnp.int32(_MAX_ROOT_STEPS)
    return jax.lax.while_loop(lambda search: search[3] > 0, refine, start)[0]
