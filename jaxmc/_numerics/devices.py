"""What jaxmc knows about devices. It sets the sizes of blocks and chunks, and never a bound."""

import contextlib
import math
import os
import warnings
from pathlib import Path
from typing import Any

import jax


def host_bytes(root: Path = Path("/")) -> float:
    """The machine's memory, or the limit of this process's cgroup, as Slurm and Docker set one."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # No limit is no file, or "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    """Those of the process's groups and of all above them, whose limits bind it too.

    A container may see its own group at the top of the hierarchy, whatever its path says.
    """
    files = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # Version 2, or version 1.
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                top, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                files += [top / folder / name for folder in (group, *group.parents)]
    return files


def device_bytes(device: Any) -> int | None:
    """The memory that JAX may use on a device of this process. A CPU reports none."""
    return (device.memory_stats() or {}).get("bytes_limit") or None


def accelerated() -> bool:
    """Whether code runs on an accelerator by default, where a few large steps beat many small.

    `jax.lax.platform_dependent` would make CPUs trace both kinds of step.
    """
    return jax.default_backend() != "cpu"


def warn_unless_ieee() -> None:
    """Every allowance for rounding assumes arithmetic that a TPU does not have."""
    if jax.default_backend() == "tpu":
        warnings.warn(
            "a TPU's exp, log and division, and its float64, are less exact than jaxmc's "
            "certificates assume, so a bound near the rounding floor may be too small. For a "
            "proof, pass the params and dual to jaxmc.duality_gap on a CPU or GPU.",
            RuntimeWarning,
            stacklevel=1,  # So that it is shown once.
        )


def scratch_entries(device: Any, itemsize: int) -> int:
    """The numbers that one step may work on at a time, on an accelerator.

    The share leaves room for the problem, for XLA's temporaries and for a second chunk in flight.
    """
    limit = device_bytes(device)
    return 2**27 if limit is None else limit // (32 * itemsize)
