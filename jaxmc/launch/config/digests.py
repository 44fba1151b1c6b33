"""Digests that tell one run from another, and that stay the same as the launcher grows.

The rule for a config: a key counts only where it differs from its default, so adding one changes
no digest. Paths never count, since data that has only moved is the same. The rule for data: a
part counts only where a file has it.
"""

import dataclasses
import hashlib
from collections.abc import Mapping

import numpy as np
import scipy.sparse
import tomli_w

from jaxmc.data.dataset import Dataset
from jaxmc.launch.config.plan import Plan
from jaxmc.launch.config.tables import TABLES, Config

# What the first workdirs hashed even at its default. This record is closed: no key joins it.
_FIRST_AT_TOP = ("experiment", "seed", "dtype")
_FIRST_KEYS = {
    "data": "scale intercept",
    "model": "loss norm_order scale margin order gamma degree coef0 gram_budget",
    "solver": "method",
    "loo": "need",
}
# These too, but only if anything in their table differs from its default.
_FIRST_IF_CHANGED = {"bounds": "risk delta draws"}


def plan_digest(plan: Plan) -> str:
    digests = [config_digest(point.config) for point in plan.points]
    if not plan.axes:
        return digests[0]
    return hashlib.sha256(" ".join(["sweep", *digests]).encode()).hexdigest()


def config_digest(config: Config) -> str:
    document = config.to_table()
    for field in dataclasses.fields(config):
        if field.name not in _FIRST_AT_TOP and getattr(config, field.name) == field.default:
            document.pop(field.name, None)
    paths = config.paths()
    for name in TABLES:
        table, defaults = document.pop(name).to_table(), config.defaults(name)
        table = {key: value for key, value in table.items() if f"{name}.{key}" not in paths}
        table.pop("shard", None)  # Like the number of devices, it may change between attempts.
        table.pop("max_seconds", None)  # So may a time limit.
        changed = {key for key in table if table[key] != defaults.get(key)}
        if changed or name in _FIRST_KEYS:
            first = (_FIRST_KEYS | _FIRST_IF_CHANGED).get(name, "").split()
            document[name] = {key: table[key] for key in table if key in changed or key in first}
    document["data"] = {"train": ""} | document["data"]
    return hashlib.sha256(tomli_w.dumps(document).encode()).hexdigest()


def data_digest(datasets: Mapping[str, Dataset], other: bytes = b"") -> str:
    """Of the data sets by key, and of any `other` input."""
    digest = hashlib.sha256(other)
    for key, data in datasets.items():
        if key not in ("train", "test"):
            digest.update(key.encode())
        digest.update(repr((data.x.shape, data.index_base, data.labels)).encode())
        x, arrays = data.x, [data.x]
        if scipy.sparse.issparse(x):
            arrays = [x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        if data.feature_names is not None:
            digest.update(repr(data.feature_names).encode())
        for role, column in sorted(data.columns.items()):
            digest.update(repr((data.kind, role, column.tolist())).encode())
    return digest.hexdigest()
