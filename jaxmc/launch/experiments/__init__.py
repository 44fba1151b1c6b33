"""The experiments by name.

Each has `prepare(config)`, which validates and gives a job with its `data_digest` and `notes`;
`files(job)`, the further files that it writes; and `run(job, site)`, which gives a Report.
"""

from types import ModuleType
from typing import Any

from jaxmc.launch.config import Config
from jaxmc.launch.experiments import (
    audit,
    complexity,
    consistency,
    expected_risk,
    fit,
    hinge_limit,
    leave_one_out,
    predict,
    selection,
)

EXPERIMENTS: dict[str, ModuleType] = {
    "fit": fit,
    "leave_one_out": leave_one_out,
    "select": selection,
    "audit": audit,
    "predict": predict,
    "expected_risk": expected_risk,
    "hinge_limit": hinge_limit,
    "consistency": consistency,
    "complexity": complexity,
}


def prepare(config: Config) -> Any:
    """The job of a config.

    Raises:
        ValueError: naming the key or file, and the cause.
    """
    try:
        return EXPERIMENTS[config.experiment].prepare(config)
    except MemoryError:
        raise ValueError("the data do not fit in memory; use fewer rows or features.") from None
    except OSError as error:
        raise ValueError(str(error)) from None
