"""The saved model, which docs/models.md describes."""

from jaxmc.data.model_file.archive import load, save, to_bytes

__all__ = ["load", "save", "to_bytes"]
