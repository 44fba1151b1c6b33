"""One run, from the config to the files and the exit status."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from jaxmc.launch import experiments, sweep
from jaxmc.launch.config import Config, grid
from jaxmc.launch.config.digests import config_digest
from jaxmc.launch.config.tables import input_file
from jaxmc.launch.inputs.job import BadDataError, Job
from jaxmc.launch.reports import outputs, plots
from jaxmc.launch.reports.report import Report, to_text
from jaxmc.launch.runtime import cluster, workdir
from jaxmc.launch.runtime.site import Site
from jaxmc.launch.runtime.store import Store

DONE, CANNOT_WRITE, BAD_INPUT, NOT_CONVERGED = 0, 1, 2, 3


class _Ready(NamedTuple):
    """A single run or a sweep, with its inputs checked. A sweep's `config` is its first point's."""

    config: Config
    toml: str
    fingerprint: workdir.Fingerprint
    notes: list[str]
    run: Callable[[Site, Store | None], Report]
    sharded: bool = False


def launch(name: str, overrides: Mapping[str, str], folder: Path | None, overwrite: bool) -> int:
    """Runs the config `name` and returns the exit status, which all processes share."""
    with contextlib.ExitStack() as stack:
        ready, store, saved, refusal = None, None, {}, None
        try:
            ready = _prepare(stack, grid.load(name, overrides), folder, overwrite)
            if cluster.is_leader():
                store = Store(stack, folder, Path(name).stem, ready.fingerprint, overwrite)
                saved = dict(store.saved())
        except (OSError, ValueError) as error:
            refusal = str(error)
        if (refusal := _agree(ready, refusal)) is not None:
            return fail(refusal, BAD_INPUT)
        assert ready is not None
        site = Site(cluster.from_leader(saved), _keeper(store))
        status = _finish(ready, site, store)
    return int(cluster.from_leader({"status": b"%d" % status})["status"])


def fail(message: str, status: int) -> int:
    """Prints the one error message and returns `status`."""
    print(f"error: {message}", file=sys.stderr)
    return status


def _prepare(
    stack: contextlib.ExitStack, plan: Config | grid.Grid, folder: Path | None, overwrite: bool
) -> _Ready:
    def check(fingerprint: workdir.Fingerprint) -> workdir.Fingerprint:
        if cluster.is_leader():
            inputs = {key: input_file(source) for key, source in plan.paths().items()}
            workdir.protect(folder, fingerprint, inputs)
            workdir.check(folder, fingerprint, overwrite)
        return fingerprint

    digest = config_digest(plan) if isinstance(plan, Config) else plan.digest()
    # Most conflicts show before any data are read or moved to the device.
    check(workdir.Fingerprint(digest, None, outputs.FILES))
    if isinstance(plan, grid.Grid):
        points, files = sweep.prepare(plan), [*outputs.FILES, *sweep.FILES]
        fingerprint = check(workdir.Fingerprint(digest, points.data_digest, files))
        run = functools.partial(sweep.run, points)
        return _Ready(plan.points[0].config, plan.toml, fingerprint, points.notes, run)

    stack.enter_context(_precision(plan.dtype))
    experiment, job = experiments.EXPERIMENTS[plan.experiment], experiments.prepare(plan)
    files = [*outputs.FILES, *experiment.files(job)]
    fingerprint = check(workdir.Fingerprint(digest, job.data_digest, files))
    ready = _Ready(
        plan, plan.to_toml(), fingerprint, job.notes, lambda site, _: experiment.run(job, site)
    )
    return ready._replace(sharded=isinstance(job, Job) and job.sharded)


def _agree(ready: _Ready | None, refusal: str | None) -> str | None:
    """Any process's reason not to start."""
    digests = "" if ready is None else f"{ready.fingerprint.config} {ready.fingerprint.data}"
    parts = {"digests": digests, "sharded": str(ready and ready.sharded)}
    parts |= {} if refusal is None else {"refusal": refusal}
    found = cluster.exchange({k: text.encode(errors="replace") for k, text in parts.items()})
    if refusal is not None:
        return refusal
    for index, parts_there in enumerate(found):
        if "refusal" in parts_there:
            return f"process {index}: {parts_there['refusal'].decode()}"
    for index, parts_there in enumerate(found):
        if parts_there["digests"] != found[0]["digests"]:
            return f"process {index} has another config or other data than 0."
        if parts_there["sharded"] != found[0]["sharded"]:
            return f"only one of processes 0 and {index} would shard the fit; set solver.shard."
    return None


def _keeper(store: Store | None) -> Callable[[cluster.Parts], None]:
    return lambda parts: store.keep(parts) if store is not None and parts else None


def _finish(ready: _Ready, site: Site, store: Store | None) -> int:
    for note in ready.notes * (store is not None):
        print(f"{note}." if note.startswith("warning: ") else f"note: {note}.", file=sys.stderr)
    if store is not None and site.saved:
        print(f"note: continuing the run in {store.folder}.", file=sys.stderr)
    draws = store is not None and any(file.endswith(".png") for file in ready.fingerprint.files)
    try:
        with plots.preloading(draws):
            start = time.perf_counter()
            report = ready.run(site, store)
            header = outputs.header(ready.config, time.perf_counter() - start)
        if store is None:
            return DONE
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not cost the results.
            print(to_text(report))
        title = outputs.title(ready.config, report)
        store.finish(outputs.render(report, ready.toml, header, title))
    except BadDataError as error:
        return fail(str(error), BAD_INPUT)
    except OSError as error:
        return fail(f"the results could not be written: {error}", CANNOT_WRITE)
    with contextlib.suppress(OSError):
        print(f"\nWrote {store.folder}")
    for warning in report.warnings + report.shortfalls:
        print(f"warning: {warning}", file=sys.stderr)
    return NOT_CONVERGED if report.shortfalls else DONE


@contextlib.contextmanager
def _precision(dtype: str) -> Iterator[None]:
    # Not jax.enable_x64, which other threads do not see.
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
