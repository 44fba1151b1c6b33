"""The data sets and command-line options that the benchmarks share."""

import argparse
import io
import lzma
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Data(NamedTuple):
    """Training rows, and test rows if the set has any."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None


def load(name: str, folder: Path | None) -> Data:
    """digits over 16; the others standardised as their training rows are, and over √d."""
    from sklearn.datasets import load_digits, load_svmlight_files

    if name == "digits":
        x, y = load_digits(return_X_y=True)
        return Data(x / 16, y)
    paths = [Path(folder or ".") / f"{name}.{part}.svm.xz" for part in ("train", "test")]
    texts = [lzma.decompress(path.read_bytes()) for path in paths if path.is_file()]
    x, y, *test = load_svmlight_files([io.BytesIO(text) for text in texts])
    x, classes = x.toarray(), np.unique(y)
    divisor = np.where(x.std(0) > 0, x.std(0), 1) * np.sqrt(x.shape[1])
    if test:
        test = [(test[0].toarray() - x.mean(0)) / divisor, np.searchsorted(classes, test[1])]
    return Data((x - x.mean(0)) / divisor, np.searchsorted(classes, y), *test)


def make_parser(description: str | None, cases: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, help="the folder with NAME.train.svm.xz")
    parser.add_argument("--case", action="append", choices=cases, help="default: all with data")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls after the first")
    return parser


def chosen_cases(
    parser: argparse.ArgumentParser, options: argparse.Namespace, data: dict[str, str]
) -> list[str]:
    """The cases to run, once the options are checked. `data` names each case's set."""
    names = options.case or [case for case in data if options.data_dir or data[case] == "digits"]
    for name in {data[case] for case in names} - {"digits"}:
        if not (options.data_dir and (options.data_dir / f"{name}.train.svm.xz").is_file()):
            parser.error(f"--data-dir must name a folder that holds {name}.train.svm.xz")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if slow := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        parser.error(f"unset {' and '.join(slow)}, which can slow the peer")
    return names
