"""The small data sets that scikit-learn installs."""

import importlib.util
from pathlib import Path

import numpy as np
import scipy.sparse

from jaxmc.data.dataset import Dataset

# File name, header lines, and shape with the label as the last column.
_FILES = {
    "digits": ("digits.csv.gz", 0, (1797, 65)),
    "iris": ("iris.csv", 1, (150, 5)),
    "wine": ("wine_data.csv", 1, (178, 14)),
}
NAMES = tuple(_FILES)


def load_bundled(name: str) -> Dataset:
    """The rows and integer labels of `sklearn.datasets.load_<name>`."""
    table = _read_installed_file(name)
    if table is None:
        from sklearn import datasets

        table = np.column_stack(getattr(datasets, f"load_{name}")(return_X_y=True))
    return Dataset(scipy.sparse.csr_array(table[:, :-1]), table[:, -1].astype(int).tolist())


def _read_installed_file(name: str) -> np.ndarray | None:
    """Saves the second that importing scikit-learn takes; None if its layout has changed."""
    file, header_lines, shape = _FILES[name]
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent / "datasets" / "data" / file
    try:
        table = np.loadtxt(path, delimiter=",", skiprows=header_lines)
    except (OSError, ValueError):
        return None
    return table if table.shape == shape else None
