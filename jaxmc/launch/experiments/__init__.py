"""The experiments. The module of each name has `prepare(config)`, which gives its Task."""

import importlib

from jaxmc.launch.config import Config
from jaxmc.launch.experiments.task import Task


def prepare(config: Config) -> Task:
    """Raises ValueError, naming the key or file, and the cause."""
    module = importlib.import_module(f"{__name__}.{config.experiment}")
    try:
        return module.prepare(config)
    except MemoryError:
        raise ValueError("the data do not fit in memory; use fewer rows or features.") from None
    except OSError as error:
        raise ValueError(str(error)) from None
