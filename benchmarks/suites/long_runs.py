"""Certified leave-one-out where a refit takes the peer seconds, so that both sides are sampled."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.suites.leave_one_out import SCORE_TOL, describe_stages, speedup
from benchmarks.table import Row
from benchmarks.timing import Effort, first_and_later, timed

_CHECKED = 5


class _Measured(NamedTuple):
    first: float
    later: float
    loo: jaxmc.LeaveOneOut
    notes: str


def against_loop(data: Data, effort: Effort, loss: str, need: str, C: float = 1.0) -> Row:
    run = functools.partial(ours.leave_one_out, data, loss, need, SCORE_TOL, C=C)
    if (rows := sample_rows(data, effort)) is None:
        first, later, loo = first_and_later(effort, run)
        notes = describe_stages(loo)
    else:
        first, later, loo, notes = _extrapolate(data, loss, need, C, rows)
    peak, met = memory.peak_bytes(), loo.converged.mean()
    other, setting = _peer_loop(data, effort, loss, need, C, loo)
    notes = f"{met:.2%} met their need, {loo.refitted.mean():.1%} by a refit; {notes}; {setting}"
    return Row(first, later, other, speedup(later, other, met), peak, notes)


def sample_rows(data: Data, effort: Effort) -> np.ndarray | None:
    """Those that `--rows` asks for, in random order; None for all."""
    if effort.rows is None or effort.rows >= len(data.y):
        return None
    return np.random.default_rng(0).choice(len(data.y), effort.rows, replace=False)


def _extrapolate(data: Data, loss: str, need: str, C: float, rows: np.ndarray) -> _Measured:
    """Draws each stage's time as a line through an eighth of the sample and all of it, so that the
    full fit and each set-up count once."""
    few = rows[: max(len(rows) // 8, 1)]
    run = functools.partial(ours.leave_one_out, data, loss, need, SCORE_TOL, rows=few, C=C)
    first = run().seconds
    seconds, small = run()
    problem = ours.make_problem(data, loss, C)
    _, loo = timed(
        lambda: jaxmc.leave_one_out(
            problem, small.solution, rows=rows, need=need, score_tol=SCORE_TOL
        )
    )
    before = {name: work.seconds for name, work in small.stage_summary.items()}
    further = (len(data.y) - len(rows)) / max(len(rows) - len(few), 1)
    whole = {
        name: work.seconds + further * max(work.seconds - before.get(name, 0), 0)
        for name, work in loo.stage_summary.items()
    }
    fit = seconds - sum(before.values())
    notes = f"scaled from {len(rows):,} random rows, first call on {len(few):,}: fit {fit:.3g} s, "
    return _Measured(first, fit + sum(whole.values()), loo, notes + describe_stages(loo, whole))


def _peer_loop(
    data: Data, effort: Effort, loss: str, need: str, C: float, loo: jaxmc.LeaveOneOut
) -> tuple[float, str]:
    """The seconds of the peer's loop, and its setting. Our certificates are the reference, so a
    peer that cannot reproduce them at any tolerance fails the case."""
    from benchmarks import peer
    from benchmarks.peer_refits import Loop

    rng, params = np.random.default_rng(0), np.asarray(loo.solution.params)
    loop = Loop(data, loss == "max_ent", C, params)
    x, allowed = data.x[loo.rows], len(loo.rows) // 1000  # The peer too must be right on 99.9%.
    if need == "scores":
        hard = _least(-loo.distance, loo.converged, _CHECKED + allowed)
        changed = np.ptp(x @ params - loo.scores, axis=1) > SCORE_TOL + loo.score_error
    else:
        leads = np.diff(np.sort(loo.scores)[:, -2:])[:, 0]
        hard = _least(leads, loo.converged, _CHECKED + 2 * allowed)
        changed = (x @ params).argmax(1) != loo.prediction
    if loop.smooth:
        # From its warm start it also errs where the gradient is too small for it to take a step.
        largest = scipy.sparse.csr_array(abs(x)).max(1).toarray().ravel()
        gradients = largest * np.asarray(loo.solution.dual)[loo.rows].sum(1)
        unmoved = _least(gradients, loo.converged & changed, allowed + 1)
        hard = list(dict.fromkeys([*unmoved, *hard]))

    def trial(setting: peer.Setting) -> tuple[float, bool]:
        times, misses = [], 0
        for k in hard:
            seconds, scores = loop.refit(setting, loo.rows[k])
            times.append(seconds)
            near = np.ptp(scores - loo.scores[k]) <= SCORE_TOL + loo.score_error[k]
            misses += not (near if need == "scores" else scores.argmax() == loo.prediction[k])
            if misses > allowed:
                return seconds, False
        return float(np.mean(times)), True

    setting = peer.remembered(effort, lambda: peer.quick_search(loop.smooth, trial))
    sample = rng.choice(len(data.y), min(effort.sample, len(data.y)), replace=False)
    return len(data.y) * loop.mean_seconds(setting, sample, effort.budget), str(setting)


def _least(values: np.ndarray, among: np.ndarray, count: int) -> list[int]:
    order = np.argsort(values)
    return list(order[among[order]][:count])
