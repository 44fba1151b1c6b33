"""Leave-one-out of all rows of a linear model, against scikit-learn's loop of refits."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.table import INVALID, Row
from benchmarks.timing import Effort, Timed, first_and_later, in_turns, later_calls, timed

SCORE_TOL = 1e-2
# Accuracy is checked on this many hard rows, and as many random ones.
_CHECKED = 10
_ROOT = Path(__file__).resolve().parents[2]


def against_loop(data: Data, effort: Effort, loss: str, need: str) -> Row:
    run = functools.partial(ours.leave_one_out, data, loss, need, SCORE_TOL)
    first, later, loo = first_and_later(effort, run)
    peak, met, stages = memory.peak_bytes(), loo.converged.mean(), describe_stages(loo)
    if loss == "sum_hinge":  # No peer has this loss.
        loss, loo = "max_hinge", ours.leave_one_out(data, "max_hinge", need, SCORE_TOL).result
    other, setting = _peer_loop(data, effort, loss, need, loo)
    notes = f"{met:.2%} met their need; {stages}; {setting}"
    return Row(first, later, other, speedup(later, other, met), peak, notes)


def against_penalized(data: Data, effort: Effort) -> Row:
    """Maxent with a free intercept, against our own with a constant feature."""
    constant = Data(np.column_stack([data.x, np.ones(len(data.y))]), data.y)
    free = functools.partial(
        ours.leave_one_out, data, "max_ent", "scores", SCORE_TOL, intercept="free"
    )
    penalized = functools.partial(ours.leave_one_out, constant, "max_ent", "scores", SCORE_TOL)
    first, loo = free()
    peak, met = memory.peak_bytes(), loo.converged.mean()
    notes = f"{met:.2%} met their need, against {penalized().result.converged.mean():.2%}"
    later, other = in_turns(effort, free, penalized)
    ratio = later / other if met >= 0.999 else INVALID
    return Row(first, later, other, ratio, peak, f"{notes}; {describe_stages(loo)}")


def readme_command(data: Data, effort: Effort) -> Row:
    """Every call is a whole process. Its config divides each column by its largest value."""
    first, met = _launch()
    later = later_calls(effort, first, _launch)
    peak = memory.peak_bytes_of_children()
    data = Data(data.x / np.where(data.x.any(0), data.x.max(0), 1), data.y)
    loo = ours.leave_one_out(data, "max_hinge", "scores", SCORE_TOL).result
    other, setting = _peer_loop(data, effort, "max_hinge", "scores", loo)
    notes = f"{met:.2%} met their need; {setting}"
    return Row(first, later, other, speedup(later, other, met), peak, notes)


def speedup(seconds: float, loop_seconds: float, met: float) -> str:
    return f"{loop_seconds / seconds:.0f}x faster" if met >= 0.999 else INVALID


def describe_stages(loo: jaxmc.LeaveOneOut, seconds: dict[str, float] | None = None) -> str:
    """The share of the rows that each stage settled, and its time, or the one that is given."""
    seconds = seconds or {name: work.seconds for name, work in loo.stage_summary.items()}
    return ", ".join(
        f"{name} {work.rows / len(loo.rows):.1%} in {seconds[name]:.3g} s"
        for name, work in loo.stage_summary.items()
    )


def _launch() -> Timed:
    """The share of the rows that met their need."""
    with tempfile.TemporaryDirectory() as folder:
        command = [_ROOT / "scripts/launch", "--config", _ROOT / "configs/loo_digits.toml"]
        command += ["--workdir", Path(folder, "run")]
        cold = os.environ | {"XDG_CACHE_HOME": folder}  # An empty cache of compilations.
        seconds, _ = timed(
            lambda: subprocess.run(command, check=True, capture_output=True, env=cold)
        )
        rows = json.loads(Path(folder, "run", "results.json").read_text())["loo_rows"]
    return Timed(seconds, rows["converged"] / rows["total"])


def _peer_loop(
    data: Data, effort: Effort, loss: str, need: str, loo: jaxmc.LeaveOneOut
) -> tuple[float, str]:
    """The seconds of the peer's loop and its setting. Also checks our accuracy."""
    from benchmarks.peer_refits import Loop

    rng, num_rows = np.random.default_rng(0), len(data.y)
    trained = (data.x @ np.asarray(loo.solution.params)).argmax(1)
    changed = np.flatnonzero(loo.scores.argmax(1) != trained)
    hard = np.argsort(loo.distance)[::-1] if need == "scores" else rng.permutation(changed)
    rows = np.concatenate([hard[:_CHECKED], rng.choice(num_rows, _CHECKED, replace=False)])
    loop = Loop(data, smooth=loss == "max_ent")
    exact = {row: loop.refit(loop.tight, row).result for row in rows}
    # The reference is itself only right to about 1e-4.
    if any(np.ptp(loo.scores[row] - exact[row]) > loo.score_error[row] + 1e-3 for row in rows):
        raise RuntimeError("jaxmc's scores are outside their certified bounds")

    def accurate(row: int, scores: np.ndarray) -> bool:
        same = need == "predictions" and scores.argmax() == exact[row].argmax()
        return bool(same or np.ptp(scores - exact[row]) <= SCORE_TOL)

    sample = rng.choice(num_rows, min(effort.sample, num_rows), replace=False)
    seconds, setting = loop.fastest(rows, accurate, sample, effort.budget)
    notes = str(setting)
    if need == "predictions" and not loop.smooth:
        # A few rows cannot tell whether the peer is right on as many as jaxmc must be.
        strict = loop.tightened(setting, *_close_calls(loo))
        if strict != setting:
            notes = f"{strict}; {num_rows * seconds:.0f} s at tol {setting.tol:g}, which errs"
            seconds = loop.mean_seconds(strict, sample, 2 * effort.budget)
    return num_rows * seconds, notes


def _close_calls(loo: jaxmc.LeaveOneOut) -> tuple[dict[int, int], int]:
    """The certified predictions with the least leads, and the misses that 99.9% allows in all."""
    allowed, top = len(loo.rows) // 1000, np.sort(loo.scores)[:, -2:]
    order = np.argsort(top[:, 1] - top[:, 0])
    rows = order[loo.certified[order]][: 4 * (allowed + 1)]
    return {row: loo.prediction[row] for row in rows}, allowed
