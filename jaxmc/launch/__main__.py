"""Runs an experiment.

    python -m jaxmc.launch --config loo_digits [--workdir DIR] [--config.model.C=10 ...]

--config.KEY=VALUE, or --config.KEY VALUE, overrides any key of the config.
Exit status: 0 done; 1 could not write; 2 bad flags, config or data; 3 written, but not converged.
"""

import gc
import io
import sys
from pathlib import Path

from absl import app, flags, logging

from jaxmc.launch import run

_OVERRIDE = "--config."

_CONFIG = flags.DEFINE_string("config", None, "A TOML file, or the name of a shipped config.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The output folder; default: a new one in runs/.")
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace another run's files in --workdir.")


def parse_flags(argv: list[str]) -> dict[str, str]:
    """Takes out the overrides, whose names absl cannot know, and has absl parse the rest."""
    overrides, others = {}, []
    arguments = iter(argv)
    try:
        for argument in arguments:
            if not argument.startswith(_OVERRIDE):
                others.append(argument)
                continue
            key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
            if not equals and (value := next(arguments, "--")).startswith("--"):
                raise flags.Error(f"{argument} needs a value, as in {argument}=VALUE")
            overrides[key] = value
        if unexpected := flags.FLAGS(others)[1:]:
            raise flags.Error(f"unexpected argument {unexpected[0]!r}")
        if not _CONFIG.value:
            raise flags.Error("--config is required, as in --config loo_digits")
        if _WORKDIR.value == "":
            raise flags.Error("--workdir is empty")
    except flags.Error as error:
        sys.exit(run.fail(f"{error} (see --help).", run.BAD_INPUT))
    return overrides


def main(overrides: dict[str, str]) -> int:
    """Returns the exit status."""
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)  # At absl's default, JAX logs each absent backend.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may be ASCII only.
    folder = None if _WORKDIR.value is None else Path(_WORKDIR.value).expanduser()
    try:
        return run.launch(str(_CONFIG.value), overrides, folder, _OVERWRITE.value)
    except KeyboardInterrupt:
        return run.fail("interrupted.", 130)


if __name__ == "__main__":
    # Scanning the objects that the imports and tracing leave behind takes over half a second,
    # most of it at exit, and frees next to nothing.
    gc.freeze()
    try:
        app.run(main, flags_parser=parse_flags)
    finally:
        gc.freeze()
