"""Choosing C and norm_order by held-out error, and finding the rows that look mislabelled."""

from jaxmc.selection._audit import Audit, audit
from jaxmc.selection._nested import nested
from jaxmc.selection._plot import plot
from jaxmc.selection._result import NestedSelection, Selection, SelectionWarning
from jaxmc.selection._select import select

__all__ = [
    "Audit",
    "NestedSelection",
    "Selection",
    "SelectionWarning",
    "audit",
    "nested",
    "plot",
    "select",
]
