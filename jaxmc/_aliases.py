"""Where the modules that users' pickles name have moved to."""

import importlib
import sys

MOVED = {
    "jaxmc._regularizers": "jaxmc.regularizers._block_norm",
    "jaxmc._scaling": "jaxmc.models._scaling",
    "jaxmc._support": "jaxmc.models._support",
    "jaxmc.chains._loo": "jaxmc.loo._sequences",
    "jaxmc.chains._model": "jaxmc.models._chain",
    "jaxmc.model": "jaxmc.models._model",
    "jaxmc.problem": "jaxmc",
}


def install() -> None:
    """Makes each old name import its new module."""
    sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
