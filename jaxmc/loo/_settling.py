"""Runs each stage over the open questions, and reports them as they close."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmc._numerics.blas import one_blas_thread
from jaxmc._numerics.rounding import is_double
from jaxmc.loo._groups import GroupReader
from jaxmc.loo._journal import Journal, Record, Send
from jaxmc.loo._lanes import in_chunks
from jaxmc.loo._ledger import STAGE_NAMES, Ledger
from jaxmc.loo._questions import Questions
from jaxmc.loo._refit import resolve
from jaxmc.loo._removals import Reader, RemovalLedger, Removals
from jaxmc.loo._stages import STAGES
from jaxmc.loo._stages._base import Options, Pass, Run, SetRun, Stage
from jaxmc.problems import Certificate, Problem
from jaxmc.solvers import Solver

Closed = Callable[[np.ndarray], Any]


def solve_removals(
    problem: Problem,
    full: Certificate,
    removals: Removals,
    reader: Reader,
    *,
    solver: Solver | None = None,
    max_steps: ArrayLike | None = None,
    deadline: float = np.inf,
    closed: Closed = len,
    set_ups: dict[Any, Any] | None = None,
) -> RemovalLedger:
    """Gives the reader balls of the solution without each set, until it wants no more of them.

    A removal also ends at the rounding floor, at `max_steps` or at the deadline, which is by
    `time.monotonic`. So the reader must judge for itself what it has in the end.

    Args:
        problem: in the precision to work in.
        full: its certificate from `polish`.
        closed: called in this thread with the positions of removals, as they end.
        set_ups: a dict in which calls on the same `problem` and `full` keep what they share.
    """
    method, max_steps = resolve(problem, solver, max_steps)
    share_work = solver is None and bool(np.isfinite(np.asarray(full.loss_gap)))
    options = Options(method, np.array(np.inf), max_steps, share_work, deadline=deadline)
    ledger = RemovalLedger(reader, len(removals.sizes))
    run = SetRun(problem, full, options, removals, ledger, {} if set_ups is None else set_ups)
    settle([(run, closed)])
    return ledger


def settle(runs: list[tuple[Run, Closed]]) -> None:
    """Closes every question of some runs with the same options. As it goes, it calls each run's
    function with the positions of those that it has closed."""
    options = runs[0][0].options
    stages = [stage for stage in STAGES if options.refits or not stage.refits]
    left = [stages] * len(runs)
    with one_blas_thread():
        if np.isfinite(options.deadline):
            # Every row needs its estimate before the time goes to refits.
            screens = [stage for stage in stages if not stage.refits]
            used = [_sweep(run, screens, closed) for run, closed in runs]
            left = [[stage for stage in stages if stage not in done] for done in used]
            for (run, closed), rest in zip(runs, left, strict=True):
                if run.questions.own_rows:
                    _hurry(run, rest, closed)
        for (run, closed), rest in zip(runs, left, strict=True):
            _sweep(run, rest, closed)
            if (ledger := run.ledger).is_open.any():
                ledger.cut_short[ledger.is_open] = time.monotonic() >= options.deadline
                closed(ledger.close(np.flatnonzero(ledger.is_open)))


def _hurry(run: Run, stages: list[Stage], closed: Closed) -> None:
    """Certifies the predictions of single rows, before any time goes to their scores."""
    run.ledger.hurried, options = True, run.options
    if np.isfinite(options.score_tol):
        loose = options._replace(score_tol=np.full_like(options.score_tol, np.inf))
        with run.ledger.predictions_first():
            _sweep(dataclasses.replace(run, options=loose), stages, closed)


def _sweep(run: Run, stages: list[Stage], closed: Closed) -> list[Stage]:
    """Runs those of the stages that apply, and returns them."""
    used = []
    for stage in stages:
        # Without these two kinds, some row would have no bound or no estimate.
        essential = stage.name == STAGES[0].name or (stage.guesses and not stage.refits)
        deadline = np.inf if essential else run.options.deadline
        start = time.monotonic()
        if run.ledger.is_open.any() and start < deadline and stage.applies(run):
            used.append(stage)
            later = STAGES[STAGES.index(stage) + 1 :]
            run.ledger.patient = any(each.rescues and each.applies(run) for each in later)
            for ended in _work_off(run, stage, deadline):
                now = time.monotonic()
                run.ledger.seconds[STAGE_NAMES.index(stage.name)] += now - start
                start = now
                if len(ended):
                    closed(ended)
    return used


def _work_off(run: Run, stage: Stage, deadline: float) -> Iterator[np.ndarray]:
    """Runs a stage's passes, and yields the questions that each chunk closes."""

    def kernel(work: Pass, index: np.ndarray, count: int) -> Any:
        return work.kernel(run.questions.take(index), count)

    for work in stage.passes(run):
        mapped = functools.partial(kernel, work)
        chunks = in_chunks(mapped, work.index, work.size, work.threads, deadline, stage.reads)
        for index, results in chunks:
            balls, more = results if work.review else (results, None)
            ended = run.ledger.improve(index, balls, stage.name, stage.refits, stage.guesses)
            if work.review:
                work.review(index, more)
            yield ended
        if time.monotonic() >= deadline:
            break
    yield np.zeros(0, int)


def settle_rows(
    problem: Problem,
    full: Certificate,
    options: Options,
    rows: np.ndarray,
    groups: np.ndarray | None,
    copies: np.ndarray,
    journal: Journal,
    records: Sequence[Record],
    progress: Callable[[int, int], Any] | None,
) -> Ledger:
    """The closed ledger of sorted, distinct rows, each of which was asked for `copies` times.
    It goes on from these records of the journal."""
    ledger = Ledger(problem, rows, options.score_tol)

    def receive(record: Record, earlier: bool = False) -> None:
        if not np.isin(record["rows"], rows).all():
            raise ValueError("the journal has rows that were not asked for, so it is another run's")
        index = np.searchsorted(rows, record["rows"])
        ledger.enter(index, record)
        ledger.close(index[~ledger.cut_short[index]] if earlier else index)
        if progress is not None:
            progress(int(copies[~ledger.is_open].sum()), int(copies.sum()))

    # Of a row's records, the one that finished it must come last.
    for record in sorted(records, key=lambda record: not np.any(record.get("cut_short"))):
        if record["scores"].dtype == np.float64 and not is_double(problem.dtype):
            raise ValueError(
                "the journal's rows were worked on in float64, and this run is in float32: resume "
                "it with the same problem, and with jax_enable_x64 on"
            )
        receive(record, earlier=True)
    pending = rows[ledger.is_open]
    groups = np.arange(problem.num_rows) if groups is None else groups
    is_alone = np.bincount(groups)[groups] == 1

    def work(share: slice, device: Any, send: Send) -> None:
        own = pending[np.isin(groups[pending], np.unique(groups[pending])[share])]
        if not len(own):
            return
        placed, start = (
            (problem, full) if device is None else jax.device_put((problem, full), device)
        )
        runs = []
        if len(some := own[is_alone[own]]):
            runs.append(_row_run(placed, start, options, some, resumed(some), send))
        if len(some := own[~is_alone[own]]):
            runs.append(_group_run(placed, start, options, some, groups, resumed(some), send))
        settle(runs)

    def resumed(own: np.ndarray) -> Ledger:
        """A ledger of some pending rows, with what an earlier attempt had found of them."""
        own_ledger, index = Ledger(problem, own, options.score_tol), np.searchsorted(rows, own)
        if len(begun := np.flatnonzero(ledger.cut_short[index])):
            own_ledger.enter(begun, ledger.record(index[begun]))
            own_ledger.cut_short[:] = False
        return own_ledger

    journal.run(work, receive)
    if ledger.is_open.any():
        raise ValueError(f"the journal's run left {ledger.is_open.sum()} rows undone")
    return ledger


def _row_run(
    problem: Problem,
    full: Certificate,
    options: Options,
    rows: np.ndarray,
    ledger: Ledger,
    send: Send,
) -> tuple[Run, Closed]:
    def report(index: np.ndarray) -> None:
        send({"rows": rows[index], "stage_seconds": _taken(ledger)} | ledger.record(index))

    return Run(problem, full, options, Questions.leaving_out(rows), ledger), report


def _group_run(
    problem: Problem,
    full: Certificate,
    options: Options,
    rows: np.ndarray,
    groups: np.ndarray,
    ledger: Ledger,
    send: Send,
) -> tuple[Run, Closed]:
    """A group's rows are reported together, once it has ended."""
    chosen = np.unique(groups[rows])
    scored = Removals.of_groups(groups[rows], chosen)
    reader = GroupReader(problem, full, rows, scored, ledger, options.score_tol)
    sets = RemovalLedger(reader, len(chosen))

    def report(ended: np.ndarray) -> None:
        index, late = scored.members(ended), scored.members(ended[sets.cut_short[ended]])
        ledger.cut_short[late] = ledger.is_open[late]
        send({"rows": rows[index], "stage_seconds": _taken(sets)} | ledger.record(index))

    return SetRun(problem, full, options, Removals.of_groups(groups, chosen), sets), report


def _taken(ledger: Ledger | RemovalLedger) -> np.ndarray:
    """Each stage's time since the last call."""
    seconds, ledger.seconds = ledger.seconds, np.zeros_like(ledger.seconds)
    return seconds
