"""Fast refits for hinges: follow the exact solution while a row's dual mass is withdrawn.

The path is piecewise linear. At each bend one variable of the shared tableau enters or leaves the
basis, which a lane records as a rank-one term. This only proposes iterates: the certificate judges
them on the whole problem, and lanes that needed a pair outside the working set get another try.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._certificate import Certificate, certify
from jaxmc._rounding import matmul
from jaxmc.loo._ball import Ball, certified_ball
from jaxmc.loo._job import Job
from jaxmc.loo._lanes import (
    CHUNK,
    count_lanes,
    count_threads,
    each_lane,
    in_batches,
    in_chunks,
)
from jaxmc.loo._tableau import Tableau, dependence_tol, make_tableau
from jaxmc.loo._working_set import Pairs, to_device
from jaxmc.problem import Problem

MAX_SIZE = 4096
_MAX_PIVOTS = 512
_BLOCK = 8
_SIZE_PER_FREE_PAIR = 2.5
_GROUP = 64
_RETRIES = 3


def refit_rows(job: Job, pairs: Pairs) -> None:
    """Refits the pending rows."""
    problem, size = job.problem, min(pairs.size(_SIZE_PER_FREE_PAIR), MAX_SIZE)
    lanes = count_lanes(problem, _MAX_PIVOTS * size // 4 + 4 * job.full.dual.size)

    def attempt(rows: np.ndarray, earlier: list[np.ndarray]) -> dict[int, np.ndarray]:
        """Refits these rows, and returns the parameters of those worth another try."""
        tableau = make_tableau(pairs, pairs.working_set(size, earlier), problem.dtype)
        shared = to_device(tableau, problem.dtype)
        kernel = functools.partial(_refit_chunk, problem, job.full, shared, job.max_steps, lanes)
        missed: dict[int, np.ndarray] = {}
        chunks = in_chunks(kernel, rows, max(CHUNK // 2, lanes), count_threads(problem))
        for chunk, (balls, params, ended) in chunks:
            job.record(chunk, balls, refitted=True)
            retry = job.is_open(chunk) & ended
            missed.update(zip(chunk[retry], params[retry], strict=True))
        return missed

    # Going by parts bounds the parameters that are kept for retries.
    pending, part = job.pending(), max(2**24 // job.full.params.size, _GROUP)
    for first in range(0, len(pending), part):
        missed = list(attempt(pending[first : first + part], []).items())
        for start in range(0, len(missed), _GROUP):
            group = dict(missed[start : start + _GROUP])
            tried: list[np.ndarray] = []
            for _ in range(_RETRIES):
                tried += group.values()
                group = attempt(np.array(list(group)), tried) if group else {}


class _Path(NamedTuple):
    """One lane. The fields but the last two have an entry for each variable."""

    value: Array
    """Minus the amount of a basic variable, and the slope of any other."""
    rate: Array
    low: Array
    high: Array
    held: Array
    """The amount of a variable that is not basic."""
    basic: Array
    remaining: Array
    """The share of the removed row's mass that is still there."""
    pivots: Array
    """The reciprocal pivot of each rank-one term."""


def _slope_bounds(amount: Array, limit: Array, budget: Array) -> tuple[Array, Array]:
    """The slopes at which a held variable is optimal."""
    zero = jnp.zeros_like(amount)
    low = jnp.where((amount < limit) & ~budget, zero, -jnp.inf)
    return low, jnp.where((amount > 0) | budget, zero, jnp.inf)


def _rates(problem: Problem, tableau: Tableau, rows: Array, alpha: Array) -> tuple[Array, Array]:
    """The optimal slopes nearest to the full solution's, and each lane's rates at the start.

    The path also takes back whatever the full solution's slopes are off by.
    """
    variables = tableau.variables
    low, high = _slope_bounds(variables.amount, variables.limit, variables.budget)
    slope = jnp.clip(variables.slope, low, high)
    push = variables.slope - slope - variables.pushes(problem, rows, alpha)
    on_basis = jnp.where(tableau.basic, push, 0)
    return slope, push - on_basis - matmul(on_basis, tableau.matrix)


def _begin(tableau: Tableau, slope: Array, row: Array, rate: Array) -> _Path:
    variables = tableau.variables
    low, high = _slope_bounds(variables.amount, variables.limit, variables.budget)
    value = jnp.where(tableau.basic, -variables.amount, slope)
    # The removed row's variables leave the basis as soon as they move, and then have no say.
    own = variables.row == row
    low = jnp.where(
        tableau.basic, jnp.where(own, value, -variables.limit), jnp.where(own, -jnp.inf, low)
    )
    high = jnp.where(tableau.basic, jnp.where(own, value, 0), jnp.where(own, jnp.inf, high))
    pivots = jnp.zeros(_MAX_PIVOTS, rate.dtype)
    return _Path(
        value, rate, low, high, variables.amount, tableau.basic, jnp.ones_like(rate[0]), pivots
    )


def _bend(
    tableau: Tableau, count: Array, path: _Path, terms: Array, row: Array
) -> tuple[_Path, Array]:
    """Moves to the next bend of the path and pivots there. Returns the new rank-one term too."""
    variables, dtype = tableau.variables, path.value.dtype
    room = jnp.where(path.rate > 0, path.high, path.low) - path.value
    # A bound that the path's end would overstep only by rounding is no bend.
    tol = float(jnp.finfo(dtype).eps) ** 0.75
    crosses = path.remaining * jnp.abs(path.rate) > jnp.abs(room) + tol
    times = jnp.where(crosses, jnp.maximum(room / path.rate, 0), jnp.inf)
    # XLA's argmin is several times slower on CPUs than two plain reductions.
    soonest, index = times.min(), jnp.arange(len(times), dtype=dtype)
    p = jnp.where(times == soonest, index, len(times) - 1).min().astype(jnp.int32)
    time = jnp.minimum(soonest, path.remaining)

    def subtract(block: Array, column: Array) -> Array:
        vectors = jax.lax.dynamic_slice_in_dim(terms, block * _BLOCK, _BLOCK)
        weights = vectors[:, p] * jax.lax.dynamic_slice_in_dim(path.pivots, block * _BLOCK, _BLOCK)
        return column - sum(weights[i] * vectors[i] for i in range(_BLOCK))

    column = jax.lax.fori_loop(0, (count + _BLOCK - 1) // _BLOCK, subtract, tableau.matrix[p])
    leaves, budget, limit = path.basic[p], variables.budget[p], variables.limit[p]
    pivot = column[p] - 2 * (leaves.astype(dtype) - tableau.basic[p])
    relative = jnp.where(leaves == budget, pivot / variables.scale[p], -pivot * variables.scale[p])
    bends = soonest < jnp.inf
    # A variable that depends on the basis cannot move: its rate was rounding error.
    pivots = bends & (relative > dependence_tol(dtype))

    here = index == p
    term = jnp.where(pivots, jnp.where(here, pivot + jnp.where(leaves, 1, -1), column), 0)
    inverse = jnp.where(pivots, 1 / pivot, 0)
    own = variables.row[p] == row
    held = jnp.where(own, variables.amount[p], jnp.where(path.rate[p] > 0, 0, limit))
    low, high = _slope_bounds(held, limit, budget)
    low, high = jnp.where(own, -jnp.inf, low), jnp.where(own, jnp.inf, high)

    def put(values: Array, leaving: Array | float, entering: Array | float) -> Array:
        return jnp.where(here & pivots, jnp.where(leaves, leaving, entering), values)

    rate = path.rate[p] * inverse
    return _Path(
        value=put(path.value + time * path.rate, 0.0, -path.held[p]),
        rate=jnp.where(here & bends, jnp.where(leaves, -rate, rate), path.rate - rate * term),
        low=put(path.low, low, -limit),
        high=put(path.high, high, 0.0),
        held=put(path.held, held, 0.0),
        basic=path.basic ^ (here & pivots),
        remaining=path.remaining - time,
        pivots=path.pivots.at[count].set(inverse),
    ), term


def _judge(
    problem: Problem, full: Certificate, tableau: Tableau, row: Array, alpha: Array, path: _Path
) -> tuple[Ball, Array, Array]:
    """The certified ball of a lane's last point, its parameters, and whether its path ended."""
    variables = tableau.variables
    moved = jnp.where(path.basic, -path.value, path.held) - variables.amount
    change = variables.coefficients(problem, jnp.where(variables.row == row, 0, moved))
    # Adding to the full parameters keeps digits that V(a) would lose.
    params = full.params + problem.features.take(variables.row).adjoint(change)
    params -= (1 - path.remaining) * problem.features.take(row[None]).adjoint(alpha[None])
    dual = full.dual.at[variables.row].add(variables.dual_changes(problem, change))
    found = certify(problem._without(row), params, dual)
    return certified_ball(problem, full, row, found), params, path.remaining <= 0


@functools.partial(jax.jit, static_argnames="lanes")
def _refit_chunk(
    problem: Problem,
    full: Certificate,
    tableau: Tableau,
    max_steps: Array,
    lanes: int,
    rows: Array,
    num_real: Array,
) -> tuple[Ball, Array, Array]:
    """`_judge` for the first `num_real` rows, `lanes` at a time."""
    alphas = problem._take(rows)._coefficients(full.dual[rows])
    slope, rates = _rates(problem, tableau, rows, alphas)

    def batch(terms: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Ball, Array, Array]]:
        row, alpha, rate = inputs

        def advance(state: tuple[Array, _Path, Array]) -> tuple[Array, _Path, Array]:
            count, paths, terms = state
            paths, term = each_lane(functools.partial(_bend, tableau, count))(paths, terms, row)
            return count + 1, paths, jax.lax.dynamic_update_index_in_dim(terms, term, count, 1)

        _, paths, terms = jax.lax.while_loop(
            lambda s: (s[0] < jnp.minimum(max_steps, _MAX_PIVOTS)) & (s[1].remaining > 0).any(),
            advance,
            (jnp.array(0), each_lane(functools.partial(_begin, tableau, slope))(row, rate), terms),
        )
        judge = functools.partial(_judge, problem, full, tableau)
        return terms, each_lane(judge)(row, alpha, paths)

    # The terms' buffer passes from batch to batch uncleared: unused terms have zero weight.
    terms = jnp.zeros((lanes, _MAX_PIVOTS, len(slope)), problem.dtype)
    return in_batches(batch, terms, (rows, alphas, rates), num_real, lanes)
