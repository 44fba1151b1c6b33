"""Fast refits for hinges, by pivoting on a working set that all lanes share.

This only proposes iterates. The certificate judges them on the whole problem, and lanes that
needed a pair outside the working set get another try.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import is_double
from jaxmc.loo._ball import Ball, certified_ball
from jaxmc.loo._job import Job
from jaxmc.loo._lanes import CHUNK, count_lanes, count_threads, each_lane, in_batches, in_chunks
from jaxmc.loo._stages import _path
from jaxmc.loo._stages._tableau import Tableau, make_tableau
from jaxmc.loo._stages._working_set import Pairs, to_device
from jaxmc.problems import Certificate, FlatProblem

MAX_SIZE = 4096
_SIZE_PER_FREE_PAIR = 3.0
# With a kernel, a removed row disturbs only its neighbours.
_KERNEL_SIZE_PER_FREE_PAIR = 2.0
_GROUP = 64
_RETRIES = 3


def refit_rows(job: Job, pairs: Pairs) -> None:
    """Refits the pending rows."""
    problem = job.problem
    per_pair = _KERNEL_SIZE_PER_FREE_PAIR if problem.features.implicit else _SIZE_PER_FREE_PAIR
    size = min(pairs.size(per_pair), MAX_SIZE)
    lanes = count_lanes(problem, _path.MAX_PIVOTS * size // 4 + 4 * job.full.dual.size)

    def attempt(rows: np.ndarray, earlier: list[np.ndarray], retry: int) -> dict[int, np.ndarray]:
        """Refits these rows, and returns the parameters of those worth another try."""
        tableau = make_tableau(pairs, pairs.working_set(size, earlier), problem.dtype)
        shared = to_device(tableau, problem.dtype)
        # Refinement costs a compilation, and float64 seldom needs it.
        refinements = 0 if is_double(problem.dtype) and retry < 2 else 2
        kernel = functools.partial(
            _refit_chunk, problem, job.full, shared, job.max_steps, refinements, lanes
        )
        missed: dict[int, np.ndarray] = {}
        chunks = in_chunks(kernel, rows, max(CHUNK // 2, lanes), count_threads(problem))
        for chunk, (balls, params, ended) in chunks:
            job.record(chunk, balls, refitted=True)
            again = job.is_open(chunk) & ended & np.isfinite(params.reshape(len(chunk), -1)).all(1)
            missed.update(zip(chunk[again], params[again], strict=True))
        return missed

    # Going by parts bounds the parameters that are kept for retries.
    pending, part = job.pending(), max(2**24 // job.full.params.size, _GROUP)
    for first in range(0, len(pending), part):
        missed = list(attempt(pending[first : first + part], [], 0).items())
        for start in range(0, len(missed), _GROUP):
            group = dict(missed[start : start + _GROUP])
            tried: list[np.ndarray] = []
            for retry in range(1, _RETRIES + 1):
                tried += group.values()
                group = attempt(np.array(list(group)), tried, retry) if group else {}


@functools.partial(jax.jit, static_argnames=("refinements", "lanes"))
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    tableau: Tableau,
    max_steps: Array,
    refinements: int,
    lanes: int,
    rows: Array,
    num_real: Array,
) -> tuple[Ball, Array, Array]:
    """For the first `num_real` rows: the ball, the parameters, and whether the path ended."""
    variables = tableau.variables
    alphas = problem.take(rows).coefficients(full.dual[rows])
    slope, rates = _path.initial_rates(problem, tableau, rows, alphas)

    def finish(
        row: Array, alpha: Array, path: _path.Path, terms: Array
    ) -> tuple[Ball, Array, Array]:
        if refinements:
            refine = functools.partial(_path.refine, problem, tableau, row, alpha, terms)
            path = jax.lax.fori_loop(0, refinements, lambda _, path: refine(path), path)
        moves, change = _path.displacement(problem, tableau, row, alpha, path)
        # Adding to the full parameters keeps digits that V(a) would lose.
        params = full.params + change
        dual = full.dual.at[variables.row].add(variables.dual_changes(problem, moves))
        found = problem.without(row).certify(params, dual)
        return certified_ball(problem, full, row, found), params, path.remaining <= 0

    def batch(terms: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Ball, Array, Array]]:
        row, alpha, rate = inputs

        def advance(state: tuple[Array, _path.Path, Array]) -> tuple[Array, _path.Path, Array]:
            count, paths, terms = state
            paths, term = each_lane(functools.partial(_path.bend, tableau, count))(
                paths, terms, row
            )
            return count + 1, paths, jax.lax.dynamic_update_index_in_dim(terms, term, count, 1)

        _, paths, terms = jax.lax.while_loop(
            lambda s: (
                (s[0] < jnp.minimum(max_steps, _path.MAX_PIVOTS)) & (s[1].remaining > 0).any()
            ),
            advance,
            (
                jnp.array(0),
                each_lane(functools.partial(_path.begin, tableau, slope))(row, rate),
                terms,
            ),
        )
        return terms, each_lane(finish)(row, alpha, paths, terms)

    # The terms' buffer passes from batch to batch uncleared: unused terms have zero weight.
    terms = jnp.zeros((lanes, _path.MAX_PIVOTS, len(slope)), problem.dtype)
    return in_batches(batch, terms, (rows, alphas, rates), num_real, lanes)
