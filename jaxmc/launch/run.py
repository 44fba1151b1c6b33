"""One run, from the config to the files and the exit status."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import os
import platform
import sys
import time
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import tomli_w

import jaxmc
from jaxmc.data.atomic import atomic_write
from jaxmc.launch import fit, leave_one_out, plots, workdir
from jaxmc.launch.config import BoundsConfig, Config
from jaxmc.launch.config_file import load_config
from jaxmc.launch.job import BadDataError, Job, prepare
from jaxmc.launch.report import Report, to_csv, to_json, to_text

DONE, CANNOT_WRITE, BAD_INPUT, NOT_CONVERGED = 0, 1, 2, 3

_EXPERIMENTS = {"fit": fit, "leave_one_out": leave_one_out}
_FILES = ("config.toml", "model.npz", "rows.csv", "results.json")
_FORMAT_VERSION = 1


def launch(name: str, overrides: Mapping[str, str], folder: Path | None, overwrite: bool) -> int:
    """Runs the config `name` and returns the exit status."""
    with contextlib.ExitStack() as stack:
        try:
            config = load_config(name, overrides)
            stack.enter_context(_precision(config.dtype))
            job = prepare(config)
            experiment = _EXPERIMENTS[config.experiment]
            files = [*_FILES, *experiment.PLOTS]
            fingerprint = workdir.Fingerprint(_digest(config), job.data_digest, files)
            workdir.check(folder, fingerprint, overwrite)
        except (OSError, ValueError) as error:
            return fail(str(error), BAD_INPUT)
        with plots.preloading():
            start = time.perf_counter()
            try:
                report = experiment.run(job)
            except BadDataError as error:
                return fail(str(error), BAD_INPUT)
            seconds = time.perf_counter() - start

    print(to_text(report))
    try:
        folder = _destination(folder, Path(name).stem, fingerprint, overwrite)
        workdir.claim(folder, fingerprint)
        _write(folder, job, report, seconds)
    except OSError as error:
        return fail(f"the results could not be written: {error}", CANNOT_WRITE)
    print(f"\nWrote {folder}")
    for shortfall in report.shortfalls:
        print(f"warning: {shortfall}", file=sys.stderr)
    return NOT_CONVERGED if report.shortfalls else DONE


def fail(message: str, status: int) -> int:
    """Prints the one error message and returns `status`."""
    print(f"error: {message}", file=sys.stderr)
    return status


@contextlib.contextmanager
def _precision(dtype: str) -> Iterator[None]:
    # Not jax.enable_x64, which other threads do not see.
    before = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def _digest(config: Config) -> str:
    """Leaves out the data's paths, since data that has only moved is the same.

    It also leaves out the keys that the first workdirs lack, unless they differ from their
    defaults, so that a new key does not make an old workdir another config's.
    """
    table = tomllib.loads(config.to_toml())
    table["data"] = {key: value for key, value in table["data"].items() if key != "test"}
    table["data"]["train"] = ""
    if config.model.kernel == "none":
        del table["model"]["kernel"]
    if config.bounds == dataclasses.replace(config, bounds=BoundsConfig()).bounds:
        del table["bounds"]
    return hashlib.sha256(tomli_w.dumps(table).encode()).hexdigest()


def _destination(
    folder: Path | None, name: str, fingerprint: workdir.Fingerprint, overwrite: bool
) -> Path:
    if folder is not None:
        try:
            workdir.check(folder, fingerprint, overwrite)
        except ValueError:
            print(f"warning: {folder} was taken during this run.", file=sys.stderr)
        else:
            return folder
    return workdir.create_fresh(name)


def _write(folder: Path, job: Job, report: Report, seconds: float) -> None:
    config = job.config
    if report.model is not None:
        jaxmc.save(report.model, folder / "model.npz")
    results = {
        "format_version": _FORMAT_VERSION,
        "versions": _versions(),
        "device": jax.devices()[0].device_kind,
        "experiment": config.experiment,
        "dtype": config.dtype,
        "seconds": seconds,
    }
    for name, text in [
        ("config.toml", config.to_toml()),
        ("rows.csv", to_csv(report.columns)),
        ("results.json", to_json(results | report.results)),
    ]:
        with atomic_write(folder / name) as file:
            file.write(text.encode(errors="surrogateescape"))
    data = os.fsencode(Path(config.data.train).name).decode(errors="replace")
    summary = dict(report.summary)
    title = f"{data}: {summary['model']}"
    if "kernel" in summary:
        title += f"\nkernel: {summary['kernel']}"
    for name, draw in report.plots.items():
        with atomic_write(folder / name) as file:
            plots.render(draw, title, file)


def _versions() -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version(), "jaxmc": None}
    # A checkout that was never installed has no metadata.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["jaxmc"] = importlib.metadata.version("jaxmc")
    return versions | {
        name: sys.modules[name].__version__ for name in ("jax", "jaxlib", "optax", "numpy")
    }
