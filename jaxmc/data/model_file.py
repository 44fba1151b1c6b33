"""Model files: a NumPy .npz archive of plain arrays and a JSON header, without pickles."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmc import losses
from jaxmc.data.atomic import atomic_write
from jaxmc.model import Model, Scaling

_FORMAT = "jaxmc.model"
_FORMAT_VERSION = 1
# What reading a damaged archive can raise, from the zip layer down to an array's header.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes `model` to exactly `path`. A file already there is replaced only by a complete one."""
    loss, scaling = model.loss, model.scaling
    if losses._BY_NAME.get(loss.name) is not type(loss):
        raise ValueError(f"Only jaxmc's own losses can be saved, not {type(loss).__name__}.")
    _check(model)
    parameters = {name: float(value) for name, value in vars(loss).items()}
    header = {
        "format": _FORMAT,
        "format_version": _FORMAT_VERSION,
        "kind": "linear",
        "loss": {"name": loss.name, "parameters": parameters},
        "cost_sensitive": model.cost_sensitive,
        "scaling": scaling and {"unit_norm": scaling.unit_norm, "intercept": scaling.intercept},
        "labels": model.labels,
        "index_base": model.index_base,
    }
    arrays: dict[str, Any] = {"params": model.params}
    if scaling is not None:
        arrays |= {"shift": scaling.shift, "divisor": scaling.divisor}
    # `default` turns NumPy scalars among the labels into Python's.
    text = json.dumps(header, allow_nan=False, default=lambda scalar: scalar.item())
    with atomic_write(Path(path)) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a file written by `save`. Its arrays keep their precision, even with x64 off.

    Raises:
        OSError: if the file cannot be opened.
        ValueError: if it is cut off, damaged, not a model, or from a newer jaxmc.
    """
    header, arrays = _read_archive(Path(path))
    try:
        version, kind = header["format_version"], header.get("kind")
        if version > _FORMAT_VERSION:
            newer = f"has format {version}, and this jaxmc reads up to {_FORMAT_VERSION}"
        elif kind != "linear":
            newer = f"holds a model of kind {kind!r}, which this jaxmc does not know"
        elif (loss := header["loss"]["name"]) not in losses._BY_NAME:
            newer = f"uses the loss {loss!r}, which this jaxmc does not know"
        else:
            return _build(header, arrays)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: {error} is missing.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    raise ValueError(f"{path} {newer}. Upgrade jaxmc to read it.")


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with path.open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise ValueError(f"{path} is not a jaxmc model: it is not an .npz archive.")
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = _parse_header(archive)
                if header is not None:
                    return header, dict(archive)
        except _DAMAGE as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from None
    raise ValueError(f"{path} is not a jaxmc model: the archive has no jaxmc header.")


def _parse_header(archive: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
    try:
        header = json.loads(bytes(archive["header"]))
    except (KeyError, TypeError, ValueError):
        return None
    return header if isinstance(header, dict) and header.get("format") == _FORMAT else None


def _build(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    loss, scaling, labels = header["loss"], header["scaling"], header["labels"]
    if scaling is not None:
        scaling = Scaling(
            arrays["shift"], arrays["divisor"], scaling["unit_norm"], scaling["intercept"]
        )
    model = Model(
        params=arrays["params"],
        loss=losses._BY_NAME[loss["name"]](**loss["parameters"]),
        cost_sensitive=header["cost_sensitive"],
        scaling=scaling,
        labels=None if labels is None else tuple(labels),
        index_base=header["index_base"],
    )
    _check(model)
    return model


def _check(model: Model) -> None:
    params, scaling = np.asarray(model.params), model.scaling
    if params.ndim != 2 or params.dtype.kind != "f" or not np.isfinite(params).all():
        raise ValueError(
            f"params must be one finite (d, c) matrix, got {params.dtype} of shape {params.shape}."
        )
    if model.labels is not None and len(model.labels) != params.shape[1]:
        raise ValueError(f"there are {len(model.labels)} labels for {params.shape[1]} classes.")
    if scaling is not None:
        shape = (len(params) - scaling.intercept,)
        if not np.shape(scaling.shift) == np.shape(scaling.divisor) == shape:
            raise ValueError(f"shift and divisor must have shape {shape}, to match params.")
        if not np.isfinite([scaling.shift, scaling.divisor]).all() or not np.all(scaling.divisor):
            raise ValueError("shift and divisor must be finite, and divisor non-zero.")
