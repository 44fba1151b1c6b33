"""The contents of a run's files."""

import contextlib
import functools
import importlib.metadata
import io
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax

from jaxmc.data import model_file
from jaxmc.launch.config import Config
from jaxmc.launch.reports import plots
from jaxmc.launch.reports.report import Report, to_csv, to_json

FILES = ["config.toml", "results.json"]
_FORMAT_VERSION = 1


def header(config: Config, seconds: float) -> dict[str, Any]:
    """The fields that every results.json starts with."""
    return {
        "format_version": _FORMAT_VERSION,
        "versions": _versions(),
        "device": jax.devices()[0].device_kind,
        "num_devices": jax.device_count(),
        "num_processes": jax.process_count(),
        "experiment": config.experiment,
        "dtype": config.dtype,
        "seconds": seconds,
    }


def render(report: Report, toml: str, results: dict[str, Any], title: str) -> dict[str, bytes]:
    """Each file, by name. results.json comes last, so that it marks a finished run."""
    files = {"config.toml": _encode(toml)}
    if report.model is not None:
        files["model.npz"] = model_file.to_bytes(report.model)
    files |= {name: _encode(to_csv(columns)) for name, columns in report.tables.items()}
    text = "".join(page.text for page in report.plots.values() if isinstance(page, plots.Page))
    with plots.showing(title + text) if report.plots else contextlib.nullcontext():
        for name, draw in report.plots.items():
            plots.render(draw, title, buffer := io.BytesIO())
            files[name] = buffer.getvalue()
    results = results | report.results | ({"notes": report.notes} if report.notes else {})
    return files | report.files | {"results.json": _encode(to_json(results))}


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def title(config: Config, report: Report) -> str:
    """That of a single run's plots."""
    data = os.fsencode(Path(str(config.data.train)).name).decode(errors="replace")
    summary = dict(report.summary)
    kernel = f"\nkernel: {summary['kernel']}" if "kernel" in summary else ""
    return f"{data}: {summary.get('model', '')}{kernel}"


@functools.cache
def _versions() -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version(), "jaxmc": None}
    # A checkout that was never installed has no metadata.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["jaxmc"] = importlib.metadata.version("jaxmc")
    return versions | {
        name: sys.modules[name].__version__ for name in ("jax", "jaxlib", "optax", "numpy")
    }
