"""Reading a LIBSVM file, against scikit-learn's loader."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import memory
from benchmarks.datasets import Data
from benchmarks.table import Row
from benchmarks.timing import Effort, Timed, in_turns, timed
from jaxmc.data.files import read_file


def against_loader(data: Data, effort: Effort) -> Row:
    """The file is not compressed, since a decompressor's time would bring the two closer."""
    from sklearn.datasets import dump_svmlight_file, load_svmlight_file

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.svm"
        dump_svmlight_file(data.x, data.y, str(path), zero_based=False)

        def ours() -> Timed:
            return timed(lambda: read_file(path))

        def theirs() -> Timed:
            return timed(lambda: load_svmlight_file(path, zero_based=False))

        first, found = ours()
        peak = memory.peak_bytes()
        x, y = theirs().result
        if (found.x != x).nnz or not np.array_equal(found.labels, y):
            raise RuntimeError("the two readers disagree")
        later, other = in_turns(effort, ours, theirs)
        notes = f"{path.stat().st_size / 1e6:.0f} MB, {x.nnz:,} non-zeros"
    return Row(first, later, other, later / other, peak, notes)
