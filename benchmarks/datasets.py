"""The data sets, read from files or generated."""

import functools
import io
import lzma
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

DENSE = ("digits", "letter", "usps", "mnist5k", "leaves100")
CHAINS = ("ocr_letters",)
EMBEDDINGS = ("banking77_minilm", "clinc150_minilm")
UNSCALED = ("glass_unscaled", "vowel_unscaled", "letter_unscaled")
TEXT = ("banking77", "clinc150", "news20bydate")


class Data(NamedTuple):
    """Training rows, dense or CSR, and test rows if the set has any. With `lengths`, the rows are
    the tokens of that many sequences, one after another."""

    x: Any
    y: np.ndarray
    x_test: Any = None
    y_test: np.ndarray | None = None
    lengths: np.ndarray | None = None
    lengths_test: np.ndarray | None = None


def file_name(name: str) -> str:
    """The file without which a set is not available."""
    if name in UNSCALED:
        name = name.removesuffix("_unscaled")
        return f"{name}.{'all' if name == 'glass' else 'train'}.svm.xz"
    return f"{name}.npz" if name in CHAINS + EMBEDDINGS else f"{name}.train.svm.xz"


def is_available(name: str | None, folder: Path | None) -> bool:
    """digits is scikit-learn's, and None is a case that makes its own data."""
    return name in (None, "digits") or bool(folder and (folder / file_name(str(name))).is_file())


@functools.cache
def load(name: str, folder: Path | None) -> Data:
    """Text and the unscaled sets as they are; embeddings in rows of unit length; digits over 16;
    the rest standardised by their training rows, and over √d."""
    from sklearn.datasets import load_digits, load_svmlight_files

    if name == "digits":
        x, y = load_digits(return_X_y=True)
        return Data(x / 16, y)
    if name in CHAINS:
        return _first_fold(Path(folder or ".") / file_name(name))
    if name in EMBEDDINGS:
        with np.load(Path(folder or ".") / file_name(name)) as archive:
            return Data(_unit_rows(archive["x"].astype(float)), archive["y"].astype(int))
    if name in UNSCALED:
        text = lzma.decompress((Path(folder or ".") / file_name(name)).read_bytes())
        x, y = load_svmlight_files([io.BytesIO(text)])
        return Data(x.toarray(), np.unique(y, return_inverse=True)[1])
    paths = [Path(folder or ".") / f"{name}.{part}.svm.xz" for part in ("train", "test")]
    texts = [lzma.decompress(path.read_bytes()) for path in paths if path.is_file()]
    x, y, *test = load_svmlight_files([io.BytesIO(text) for text in texts])
    classes, y = np.unique(y, return_inverse=True)
    if name in TEXT:
        return Data(_with_short_indices(x), y)
    x = x.toarray()
    divisor = np.where(x.std(0) > 0, x.std(0), 1) * np.sqrt(x.shape[1])
    if test:
        test = [(test[0].toarray() - x.mean(0)) / divisor, np.searchsorted(classes, test[1])]
    return Data((x - x.mean(0)) / divisor, y, *test)


def _first_fold(path: Path) -> Data:
    """Words of fold 0 to train on and the rest to test on, with a constant after their pixels."""
    with np.load(path) as archive:
        pixels, y, offsets, fold = (archive[key] for key in ("X", "y", "offsets", "fold"))
    x = np.column_stack([pixels.reshape(len(y), -1), np.ones(len(y))])
    lengths, y = np.diff(offsets), y.astype(int)
    train = np.repeat(fold == 0, lengths)
    return Data(x[train], y[train], x[~train], y[~train], lengths[fold == 0], lengths[fold != 0])


class Shape(NamedTuple):
    """The size of synthetic text. `long_rows` rows are 100 times as long as the rest."""

    num_rows: int = 10_000
    num_classes: int = 20
    width: int = 20_000
    mean_length: int = 30
    long_rows: int = 0


def synthetic(shape: Shape) -> Data:
    """Rows of unit length, in which about one word in five is typical of the class."""
    rng = np.random.default_rng(0)
    y = rng.permutation(shape.num_rows) % shape.num_classes
    share = np.ones(shape.num_rows)
    share[: shape.long_rows] = 100
    lengths = np.round(share / share.mean() * shape.mean_length).astype(int)
    topics = rng.integers(shape.width, size=(shape.num_classes, 50))
    words = []
    for label, length in zip(y, lengths, strict=True):
        typical = rng.choice(topics[label], length // 5)
        drawn = np.concatenate([typical, rng.choice(shape.width, length, replace=False)])
        first = np.sort(np.unique(drawn, return_index=True)[1])
        words.append(np.sort(drawn[first[:length]]))
    starts = np.concatenate([[0], np.cumsum(lengths)])
    values = rng.uniform(0.5, 1.5, starts[-1])
    values /= np.repeat(np.sqrt(np.add.reduceat(values**2, starts[:-1])), lengths)
    x = scipy.sparse.csr_array((values, np.concatenate(words), starts), (len(y), shape.width))
    return Data(_with_short_indices(x), y)


def synthetic_embeddings(num_rows: int, width: int = 384, num_classes: int = 77) -> Data:
    """Rows of unit length around a centre for each class, in noise with few large directions."""
    rng = np.random.default_rng(0)
    y = rng.permutation(num_rows) % num_classes
    x = rng.normal(size=(num_classes, width))[y] + 1.5 * rng.normal(size=(num_rows, width))
    return Data(_unit_rows(x / np.arange(1, width + 1) ** 0.7), y)


def _unit_rows(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def _with_short_indices(x: Any) -> scipy.sparse.csr_array:
    """LIBLINEAR takes no others."""
    parts = x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)
    return scipy.sparse.csr_array(parts, x.shape)
