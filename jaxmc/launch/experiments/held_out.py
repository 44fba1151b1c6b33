"""Leave-one-out of a job, spread over devices and continued from checkpoints."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxmc
from jaxmc.launch.experiments import fit
from jaxmc.launch.inputs.job import BadDataError, Job
from jaxmc.launch.runtime import cluster, progress
from jaxmc.launch.runtime.cluster import Parts
from jaxmc.launch.runtime.site import Site
from jaxmc.launch.runtime.spread import Share
from jaxmc.loo import _driver
from jaxmc.loo._journal import Journal, Record, Start
from jaxmc.loo._refit import NotConvexError


@dataclasses.dataclass(frozen=True)
class Measured:
    """The result, and how many rows came from an earlier attempt and from each device."""

    loo: jaxmc.LeaveOneOut
    work: dict[str, int]


def measure(job: Job, site: Site) -> Measured:
    """The result's solution is on the host, and judged at `solver.tol`."""
    rows = np.arange(len(job.train)) if job.rows is None else job.rows
    try:
        with progress.bar("leave-one-out", total=len(rows), unit="row") as update:
            return _leave_out(job, site, _polish(job, site), rows, update)
    except NotConvexError as error:
        # Beforehand, a large precomputed matrix is checked only on a sample of its rows.
        raise BadDataError(f"{job.config.data.train}: {error}") from None


def _polish(job: Job, site: Site) -> Start:
    config, tol = job.config, job.config.solver.tol
    options = config.loo.need, config.loo.score_tol, job.solver, config.solver.max_steps
    for record in site.records("solution"):
        saved: dict[str, Any] = dict(record)
        return _driver.polish(job.problem, jaxmc.Solution(**saved), *options, as_it_is=True)

    # Without a first fit, the polish makes it, and one program fewer is compiled.
    first = None if tol is None else fit.solve(job)
    start = _driver.polish(job.problem, first, *options)
    solution = jax.device_get(start.solution)
    if first is not None:
        # The polished solution's status is for the default tolerance, not the user's.
        met = solution.gap <= tol * solution.primal_value
        status = jaxmc.Status.CONVERGED if met else solution.status or first.status
        solution = dataclasses.replace(solution, status=np.int32(status))
    site.save(site.part("solution", vars(solution)))
    return start._replace(solution=solution)


def _leave_out(
    job: Job, site: Site, start: Start, rows: np.ndarray, update: Callable[[int, int], None]
) -> Measured:
    records = list(site.records("rows"))
    pending = np.setdiff1d(rows, np.concatenate([rows[:0], *(old["rows"] for old in records)]))
    work = {"resumed": len(rows) - len(pending)}

    def compute(share: Share) -> None:
        if not len(pending[share.tasks]):
            return
        problem, full = jax.device_put((job.problem, start.full), share.device)
        (device,) = full.params.devices()

        def save(record: Record) -> None:
            share.send(site.part("rows", {**record, "device": np.array(str(device))}))

        journal = Journal(save=save)
        _driver.finish(problem, start._replace(full=full), pending[share.tasks], journal)

    def receive(parts: Parts) -> None:
        site.save(parts)
        for record in map(cluster.from_bytes, parts.values()):
            records.append(record)
            device = str(record["device"])
            work[device] = work.get(device, 0) + len(record["rows"])
        update(sum(work.values()), len(rows))

    update(work["resumed"], len(rows))
    site.spread(compute, receive)
    return Measured(_driver.finish(job.problem, start, rows, Journal(known=records)), work)
