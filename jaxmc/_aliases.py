"""Where the modules and classes that users' programs and pickles name have moved to."""

import importlib
import sys

MOVED = {
    "jaxmc._regularizers": "jaxmc.regularizers._block_norm",
    "jaxmc._scaling": "jaxmc.models._scaling",
    "jaxmc._support": "jaxmc.models._support",
    "jaxmc.chains": "jaxmc.problems.chain",
    "jaxmc.chains._chain": "jaxmc.problems.chain._chain",
    "jaxmc.chains._flows": "jaxmc.problems.chain._flows",
    "jaxmc.chains._layout": "jaxmc.problems.chain._layout",
    "jaxmc.chains._loo": "jaxmc.loo._result",
    "jaxmc.chains._model": "jaxmc.models._chain",
    "jaxmc.chains._problem": "jaxmc.problems.chain._problem",
    "jaxmc.model": "jaxmc.models",
    "jaxmc.problem": "jaxmc",
}
RENAMED = {("jaxmc.kernels", "_Function"): "FromFunction"}


def install() -> None:
    """Makes each old name lead to its new module or class."""
    sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
    for (path, old), new in RENAMED.items():
        module = importlib.import_module(path)
        setattr(module, old, getattr(module, new))
