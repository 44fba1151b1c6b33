"""Label sequences: a problem type of their own, which docs/chains.md describes."""

from jaxmc.chains import _forms  # noqa: F401
from jaxmc.problems.chain._chain import Chain

__all__ = ["Chain"]
