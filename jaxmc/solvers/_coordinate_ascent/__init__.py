"""Block coordinate ascent on the dual."""

from jaxmc.solvers._coordinate_ascent._solver import CoordinateAscent

__all__ = ["CoordinateAscent"]
