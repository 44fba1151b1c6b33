"""Pairwise steps on the listed edges of the max hinge's dual, in one serial kernel.

A *stretch* is a run of tokens that each list more than one edge. Within it, mass moves from the
worst labelling that has some to the best that is listed, as in decomposition-invariant Frank-Wolfe.
Each *detour*, from where the two part to where they meet, takes a step of its own, so long
sequences are no harder than short ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics import serial
from jaxmc._numerics.serial import add, get, loop, put, when
from jaxmc.features._explicit import Explicit
from jaxmc.problems import ChainProblem
from jaxmc.problems.chain._flows import Flows
from jaxmc.problems.chain._recursions import split
from jaxmc.solvers._base import select

_MAX_PASSES = 200
# The time of a visit to a listed edge, and of dispatching a round, in multiplications.
_EDGE_COST, _ROUND_COST = 200, 10**6
# Steps overshoot the best by this factor, which must be below 2 for the dual to rise.
_RELAXATION = 1.7


class _Setting(NamedTuple):
    features: Explicit
    labels: Array
    costs: Array
    linked: Array
    """1 if a token's edges have transitions, and 0 for a first token."""
    sources: Array
    targets: Array
    counts: Array
    continues: Array
    """Whether the next token is in the same stretch."""


class _Iterate(NamedTuple):
    emissions: Array
    transitions: Array
    masses: Array
    gain: Array
    """About how much D/lam has risen."""


class _Table(NamedTuple):
    """For each place in a stretch, from 1, and each label: the best way there and its last slot."""

    values: Array
    slots: Array


class _Cursor(NamedTuple):
    """A token, with its labels in the best labelling and in the worst."""

    token: Array
    up: Array
    down: Array


_Tables = tuple[_Table, _Table]


def ascend(
    problem: ChainProblem, costs: Array, params: Array, flows: Flows, counts: Array, seed: Array
) -> tuple[Array, Array]:
    """The parameters and masses after some passes, with these weights of the tokens in V."""
    features, first = problem.features, problem.layout.first
    busy = (counts > 1) & (costs > 0)
    joined = busy & jnp.roll(busy, 1) & ~first
    begins = busy & ~joined
    starts = jnp.nonzero(begins, size=len(busy))[0].astype(jnp.int32)
    linked = (~first).astype(problem.dtype)
    setting = _Setting(
        features, problem.token_labels, costs, linked, *flows[:2], counts, jnp.roll(joined, -1)
    )
    # The time of the rest of a round, in passes.
    classes, entries = problem.num_classes, features.entries()
    overhead = (classes * (entries / 4 + 4 * classes) + 4 * _EDGE_COST).sum() + _ROUND_COST
    overhead /= (busy * counts * (_EDGE_COST + 2 * entries)).sum() + 1

    emissions, transitions = split(params)
    zeros = jnp.zeros((problem.layout.padded_length + 1, classes), problem.dtype)
    table = _Table(zeros, zeros.astype(jnp.int32))
    start = _Iterate(features.arrange(emissions), transitions, flows.masses, zeros[0, 0])
    inputs = setting, starts, begins.sum(dtype=jnp.int32), overhead, seed
    ascended = _passes(inputs, (start, (table, table)))[0]
    return jnp.concatenate(
        [features.arrange(ascended.emissions), ascended.transitions]
    ), ascended.masses


@serial.kernel
def _passes(
    inputs: tuple[_Setting, Array, Array, Array, Array], start: tuple[_Iterate, _Tables]
) -> tuple[_Iterate, _Tables]:
    setting, starts, count, overhead, seed = inputs

    def visit(index: Array, state: tuple[_Iterate, _Tables]) -> tuple[_Iterate, _Tables]:
        begin = get(starts, index)
        tables, end = _extremes(setting, *state, begin)
        iterate, _ = jax.lax.while_loop(
            lambda carry: carry[1].token >= begin,
            lambda carry: _step(setting, tables, begin, *carry),
            (state[0], end),
        )
        return iterate, tables

    def one_pass(carry: tuple) -> tuple:
        (iterate, tables), done, total, _ = carry
        state = iterate._replace(gain=jnp.zeros_like(total)), tables
        state = serial.shuffled(count, seed * _MAX_PASSES + done, visit, state)
        gain = state[0].gain
        # Another pass pays while it gains faster than the round has on average.
        pays = gain * (overhead + done + 1) > total + gain
        return state, done + 1, total + gain, pays & (done + 1 < _MAX_PASSES)

    first = start, jnp.int32(0), start[0].gain, jnp.array(True)
    return jax.lax.while_loop(lambda carry: carry[3], one_pass, first)[0]


def _node(setting: _Setting, iterate: _Iterate, token: Array, label: Array) -> Array:
    cost = label != get(setting.labels, token)
    return setting.features.score(iterate.emissions, token, label) + cost


def _extremes(
    setting: _Setting, iterate: _Iterate, tables: _Tables, begin: Array
) -> tuple[_Tables, _Cursor]:
    """Viterbi over a stretch's listed edges, and with the signs reversed over those with mass."""
    nowhere = jnp.full_like(iterate.transitions[0], -np.inf)

    def advance(carry: tuple[_Tables, Array, Array]) -> tuple[_Tables, Array, Array]:
        token = carry[1] + 1
        place, count = token - begin + 1, get(setting.counts, token)

        def relax(slot: Array, tables: _Tables) -> _Tables:
            source, target = get(setting.sources, token, slot), get(setting.targets, token, slot)
            edge = get(setting.linked, token) * get(iterate.transitions, source, target)

            def offer(table: _Table, gain: Array) -> _Table:
                value = get(table.values, place - 1, source) + gain
                return when(
                    value > get(table.values, place, target),
                    lambda t: _Table(
                        put(t.values, value, place, target), put(t.slots, slot, place, target)
                    ),
                    table,
                )

            has_mass = get(iterate.masses, token, slot) > 0
            return offer(tables[0], edge), offer(tables[1], jnp.where(has_mass, -edge, -np.inf))

        def score(slot: Array, values: tuple[Array, Array]) -> tuple[Array, Array]:
            target = get(setting.targets, token, slot)

            def credit(values: tuple[Array, Array]) -> tuple[Array, Array]:
                node = _node(setting, iterate, token, target)
                return add(values[0], node, place, target), add(values[1], -node, place, target)

            # One slot has won for each label, so each is scored once.
            return when(get(best.slots, place, target) == slot, credit, values)

        best, worst = (t._replace(values=put(t.values, nowhere, place)) for t in carry[0])
        best, worst = loop(0, count, relax, (best, worst))
        highs, lows = loop(0, count, score, (best.values, worst.values))
        tables = best._replace(values=highs), worst._replace(values=lows)
        return tables, token, get(setting.continues, token)

    start = tables, begin - 1, jnp.array(True)
    tables, end, _ = jax.lax.while_loop(lambda carry: carry[2], advance, start)

    def winner(table: _Table) -> Array:
        def compare(slot: Array, label: Array) -> Array:
            other, place = get(setting.targets, end, slot), end - begin + 1
            better = get(table.values, place, other) > get(table.values, place, label)
            return jnp.where(better, other, label)

        return loop(1, get(setting.counts, end), compare, get(setting.targets, end, 0))

    return tables, _Cursor(end, winner(tables[0]), winner(tables[1]))


def _step(
    setting: _Setting, tables: _Tables, begin: Array, iterate: _Iterate, end: _Cursor
) -> tuple[_Iterate, _Cursor]:
    """Moves mass along the detour that ends at a token, and returns the token before it."""
    features, cost = setting.features, get(setting.costs, begin)
    order = jnp.arange(len(iterate.transitions), dtype=jnp.int32)

    def retreat(at: _Cursor) -> tuple[Array, Array, _Cursor]:
        gives = get(tables[1].slots, at.token - begin + 1, at.down)
        takes = get(tables[0].slots, at.token - begin + 1, at.up)
        sources = (get(setting.sources, at.token, slot) for slot in (takes, gives))
        return takes, gives, _Cursor(at.token - 1, *sources)

    def measure(carry: tuple) -> tuple:
        at, slope, room, loads, _ = carry
        (_, gives, before), apart = retreat(at), at.up != at.down
        linked = get(setting.linked, at.token)
        edges = get(iterate.transitions, before.up, at.up)
        slope += linked * (edges - get(iterate.transitions, before.down, at.down))

        def with_nodes(slope: Array) -> Array:
            up, down = (_node(setting, iterate, at.token, label) for label in (at.up, at.down))
            return slope + (up - down)

        # The lengths of what the token adds to its labels' columns of the parameters.
        length = jnp.sqrt(jnp.where(apart, get(features.norms, at.token) ** 2 + linked, 2))
        loads += jnp.where((order == at.up) | (order == at.down), length, 0)
        room = jnp.minimum(room, get(iterate.masses, at.token, gives))
        more = (before.up != before.down) & (before.token >= begin)
        return before, when(apart, with_nodes, slope), room, loads, more

    zeros = jnp.zeros_like(iterate.transitions[0])
    start = end, zeros[0], zeros[0] + 1, zeros, np.True_
    stop, slope, room, loads, _ = jax.lax.while_loop(lambda carry: carry[4], measure, start)
    # This is the exact curvature unless a label repeats in the detour, and never less.
    curvature = cost * serial.total(loads**2)
    unit = float(jnp.finfo(cost.dtype).eps)
    mass = jnp.minimum(jnp.round(_RELAXATION * slope / curvature / unit) * unit, room)

    def move(carry: tuple[_Iterate, _Cursor]) -> tuple[_Iterate, _Cursor]:
        iterate, at = carry
        takes, gives, before = retreat(at)

        def shift(side: Array, iterate: _Iterate) -> _Iterate:
            rising, falling = (takes, before.up, at.up, mass), (gives, before.down, at.down, -mass)
            slot, source, label, change = select(side == 0, rising, falling)
            emissions = when(
                at.up != at.down,
                lambda emissions: features.add_row(emissions, at.token, -cost * change, label),
                iterate.emissions,
            )
            edge = -cost * change * get(setting.linked, at.token)
            transitions = add(iterate.transitions, edge, source, label)
            masses = add(iterate.masses, change, at.token, slot)
            return _Iterate(emissions, transitions, masses, iterate.gain)

        # Two updates of one array in one turn of a loop would make XLA copy it.
        return loop(0, 2, shift, iterate), before

    gain = jnp.where(mass > 0, cost * mass * (slope - mass * curvature / 2), 0)
    moved, _ = jax.lax.while_loop(
        lambda carry: (carry[1].token > stop.token) & (mass > 0),
        move,
        (iterate._replace(gain=iterate.gain + gain), end),
    )
    return moved, stop
