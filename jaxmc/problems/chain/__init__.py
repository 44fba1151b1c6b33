"""Label sequences, whose labellings are never listed. docs/chains.md describes them."""

from jaxmc.problems.chain._chain import Chain

__all__ = ["Chain"]
