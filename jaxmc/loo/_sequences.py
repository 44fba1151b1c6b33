"""Leaving out one sequence at a time: a screen, and then a warm-started refit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.pytree import register_variant
from jaxmc._numerics.rounding import gamma, norm
from jaxmc._numerics.serial import when
from jaxmc.loo import LeaveOneOut
from jaxmc.loo._journal import Journal, Start
from jaxmc.loo._lanes import count_threads, in_chunks, one_blas_thread
from jaxmc.problems import Certificate, ChainProblem
from jaxmc.problems.chain._certificate import examine
from jaxmc.problems.chain._held_out import HeldOut, read
from jaxmc.solvers import Solution, Solver, _loop
from jaxmc.solvers._base import select

_BY_ROW = (*HeldOut._fields, "distance", "distance_error", "converged", "refitted")


@register_variant
@dataclasses.dataclass(frozen=True)
class ChainLeaveOneOut(LeaveOneOut):
    """A candidate is a whole labelling. `scores` is (rows, T, c) and `prediction` (rows, T), as for
    a model, and `error` counts the sequences with any wrong label."""

    transitions: np.ndarray
    """(rows, c, c): with `scores`, they give the held-out score of every labelling."""
    token_error: float
    """The weighted share of wrong labels."""
    token_error_interval: tuple[float, float]
    """The exact share lies in here: each token of an uncertified row is counted both ways."""


def _refit(
    problem: Any, solver: Solver, start: tuple[Array, Array], row: Array, *limits: Array
) -> tuple[Certificate, Array, Array]:
    score_tol, max_steps = limits

    def goal(found: Certificate) -> Array:
        return read(problem, row, found.params, found.params_radius()).meets(score_tol)

    return _loop.run(problem.without(row), solver, *start, goal, max_steps, False)


@jax.jit
def removed_solution(
    problem: Any,
    method: Solver,
    params: Array,
    dual: Array,
    row: Array,
    score_tol: Array,
    max_steps: Array,
) -> Solution:
    """The solution without one sequence."""
    ended = _refit(problem, method, (params, dual), row, score_tol, max_steps)
    return _loop.as_solution(problem, *ended)


@jax.jit
def _screen(problem: ChainProblem, full: Certificate) -> Array:
    """A bound on each W^k's distance from the full parameters: zero that sequence's dual."""
    found, _, removed = examine(problem, full.params, full.dual)
    return found.radius(removed) + found.offset() + removed / 2


@jax.jit
def _hold_out_row(
    problem: ChainProblem,
    solver: Solver,
    full: Certificate,
    radii: Array,
    score_tol: Array,
    max_steps: Array,
    rows: Array,
) -> dict[str, Array]:
    row = rows[0]

    def refit(screened: tuple[Array, Array]) -> tuple[Array, Array]:
        found = _refit(problem, solver, (full.params, full.dual), row, score_tol, max_steps)[0]
        radius = found.params_radius()
        return select(jnp.isfinite(radius), (found.params, radius), screened)

    refitted = ~read(problem, row, full.params, radii[row]).meets(score_tol)
    params, radius = when(refitted, refit, (full.params, radii[row]))
    found, distance = read(problem, row, params, radius), norm(params - full.params)
    slack = 2 * gamma(params.size + 8, problem.dtype) * distance + norm(0 * params)
    fields = found._asdict() | {
        "distance": distance,
        "distance_error": problem.widen(radius + full.params_radius() + slack),
        "converged": found.meets(score_tol),
        "refitted": refitted,
    }
    for name in ("score_error", "loss_error", "distance_error"):
        fields[name] = jnp.where(jnp.isnan(fields[name]), jnp.inf, fields[name])
    return {name: field[None] for name, field in fields.items()}


def finish(problem: Any, start: Start, rows: np.ndarray, journal: Journal) -> ChainLeaveOneOut:
    """The result for these rows, from the polished solution. No refit shares work with another."""
    solution, full, method, score_tol, max_steps, _ = start
    radii = _screen(problem, full)

    def kernel(chunk: np.ndarray, _: int) -> dict[str, Array]:
        return _hold_out_row(problem, method, full, radii, score_tol, max_steps, chunk)

    records, copies = list(journal.known), np.bincount(rows)
    pending = np.setdiff1d(rows, np.concatenate([rows[:0], *(old["rows"] for old in records)]))
    left = copies[pending].sum()
    with one_blas_thread():
        for chunk, part in in_chunks(kernel, pending, 1, count_threads(problem)):
            records.append({"rows": chunk, **part})
            left -= copies[chunk].sum()
            if journal.save is not None:
                journal.save(records[-1])
            if journal.progress is not None:
                journal.progress(int(len(rows) - left), len(rows))
    found, first = np.unique(np.concatenate([part["rows"] for part in records]), return_index=True)
    places = first[np.searchsorted(found, rows)]
    fields: dict[str, Any] = {
        name: np.concatenate([part[name] for part in records])[places] for name in _BY_ROW
    }

    wrong = (fields["prediction"] != np.asarray(problem.labels)[rows]).sum(1)
    weights, lengths = np.asarray(problem.weights, float)[rows], np.asarray(problem.lengths)[rows]

    def rates(counted: np.ndarray, most: np.ndarray) -> tuple[float, tuple[float, float]]:
        cases = counted, counted * fields["certified"], np.where(fields["certified"], counted, most)
        rate, low, high = (
            float(weights @ case / (weights @ most)) if weights.any() else np.nan for case in cases
        )
        return rate, (low, high)

    fields["error"], fields["error_interval"] = rates(wrong > 0, np.ones(len(rows)))
    fields["token_error"], fields["token_error_interval"] = rates(wrong, lengths)
    return ChainLeaveOneOut(rows=rows, solution=solution, **fields)
