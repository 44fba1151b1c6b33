"""The command line, `python -m jaxmc.launch`. It has no Python interface."""

import gc

from jaxmc.launch.runtime import interrupts


def before_imports() -> None:
    """What the launcher's process needs before JAX is imported."""
    interrupts.stop_at_once()
    gc.set_threshold(100_000)  # Fewer collections save 0.2 s of the imports.
