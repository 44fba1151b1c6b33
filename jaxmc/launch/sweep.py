"""Running the points of a grid, each on one device."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import jax

from jaxmc.launch import experiments
from jaxmc.launch.config.grid import Grid
from jaxmc.launch.config.tables import BUILT_IN, Config, input_file
from jaxmc.launch.reports import outputs, sweep_report
from jaxmc.launch.reports.report import Report
from jaxmc.launch.runtime import cache, progress
from jaxmc.launch.runtime.cluster import Parts
from jaxmc.launch.runtime.site import Site
from jaxmc.launch.runtime.spread import Share
from jaxmc.launch.runtime.store import Store
from jaxmc.launch.runtime.workdir import POINTS, RESULTS

FILES = [*sweep_report.FILES, POINTS]


@dataclasses.dataclass(frozen=True)
class Job:
    """A sweep that is ready to start. `digests` has that of each file that a point reads."""

    grid: Grid
    digests: dict[str, str]
    notes: list[str]

    @property
    def data_digest(self) -> str:
        """It tells which point reads which content, and under which key."""
        points = (point.config.paths().items() for point in self.grid.points)
        read = [{key: self.digests[source] for key, source in paths} for paths in points]
        return hashlib.sha256(json.dumps(read, sort_keys=True).encode()).hexdigest()


def prepare(grid: Grid) -> Job:
    """Raises ValueError if no point can start, with the first one's reason."""
    reasons = []
    for point in grid.points:
        try:
            if point.config.solver.shard:
                raise ValueError("solver.shard cannot be used in a sweep: a point has one device.")
            with jax.enable_x64(point.config.dtype == "float64"):
                notes = experiments.prepare(_on_one_device(point.config)).notes
        except ValueError as error:
            reasons.append(error)
        else:
            digests = {source: _digest(key, source) for key, source in grid.paths().items()}
            return Job(grid, digests, notes)
    raise reasons[0]


def _on_one_device(config: Config) -> Config:
    return dataclasses.replace(config, solver=dataclasses.replace(config.solver, shard=False))


def _digest(key: str, source: str) -> str:
    if source in BUILT_IN:
        return source
    try:
        with input_file(source).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ValueError(f"{key} cannot be read ({error.strerror}).") from None


def run(job: Job, site: Site, store: Store | None) -> Report:
    """Runs the points that no earlier attempt finished. Only the leader has a `store`."""
    grid = job.grid
    names = [f"{index:0{len(str(len(grid.points) - 1))}}" for index in range(len(grid.points))]
    results = {name: old for name, old in _results(site.saved).items() if "failure" not in old}
    pending = [item for item in zip(names, grid.points, strict=True) if item[0] not in results]

    def work(share: Share) -> None:
        for name, point in pending[share.tasks]:
            cache.make_room()
            files = _run_point(point.config, job.digests, site.for_point(name, share))
            share.send({f"{POINTS}/{name}/{file}": part for file, part in files.items()})

    with progress.bar("sweep", total=len(names), unit="point") as update:

        def receive(parts: Parts) -> None:
            finished = _results(parts)
            site.save({name: part for name, part in parts.items() if "/" not in name})
            if store is not None:
                store.write({name: part for name, part in parts.items() if "/" in name})
                for name in finished:
                    store.forget(f"{site.prefix}-{name}")
            results.update(finished)
            update(len(results), len(names))

        update(len(results), len(names))
        site.spread(work, receive)
    return sweep_report.report(
        grid, {name: results[name] for name in names}, len(names) - len(pending)
    )


def _results(files: Parts) -> dict[str, dict[str, Any]]:
    """By point."""
    names = (name for name in files if name.endswith(f"/{RESULTS}"))
    return {Path(name).parent.name: json.loads(files[name]) for name in names}


def _run_point(config: Config, digests: dict[str, str], site: Site) -> Parts:
    """The point's files, which have no plots."""
    start = time.perf_counter()

    def files(report: Report) -> Parts:
        header = outputs.header(config, time.perf_counter() - start)
        header["ran_on"] = site.share and str(site.share.device)
        return outputs.render(dataclasses.replace(report, plots={}), config.to_toml(), header, "")

    try:
        with jax.enable_x64(config.dtype == "float64"), progress.silenced():
            job = experiments.prepare(_on_one_device(config))
            for key, source in config.paths().items():
                if _digest(key, source) != digests[source]:
                    raise ValueError(f"{key}: {source} has changed since the sweep began.")
            report = experiments.EXPERIMENTS[config.experiment].run(job, site)
            remarks = {"warnings": report.warnings + report.shortfalls}
            return files(report.extended(results=remarks))
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        return files(Report(None, {"converged": False, "failure": cause}, {}, {}, [], []))
