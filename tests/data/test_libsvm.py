import bz2
import gzip
import lzma

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from jaxmc.data.dataset import class_indices, find_classes
from jaxmc.data.libsvm import align, parse_text
from jaxmc.data.options import Expected
from jaxmc.data.text import read_text

CLEAN = "3 1:0.5 3:-2\n7 2:1e-3\n100\n3 1:4 2:5 3:6\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "rows.svm"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_text(path, read_text(path))

    return read


SPELLINGS = {
    "clean": CLEAN,
    "comments": "# a: b\n" + CLEAN.replace("\n", " # 9:9\n").replace("-2 #", "-2#"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\t\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "padding": " " + CLEAN.replace(" ", "  ").replace("\n", " \n "),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "unsorted": CLEAN.replace("1:4 2:5 3:6", "3:6 1:4 2:5"),
    "float labels": CLEAN.replace("3 1:4", "+3.0 1:4").replace("100", "1e2"),
    "gz": gzip.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(read, spelling):
    data = read(SPELLINGS[spelling])
    assert data.x.format == "csr"
    assert data.x.toarray().tolist() == [[0.5, 0, -2], [0, 1e-3, 0], [0, 0, 0], [4, 5, 6]]
    assert repr(data.labels) == "[3, 7, 100, 3]"
    assert data.index_base == 1


@pytest.mark.parametrize("zero_based", [False, True])
def test_agrees_with_scikit_learn_over_several_batches(tmp_path, zero_based):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 100)) * (rng.random((2000, 100)) < 0.2)
    path = tmp_path / "rows.svm"
    dump_svmlight_file(x, rng.integers(-2, 5, 2000), str(path), zero_based=zero_based)
    expected_x, expected_y = load_svmlight_file(path)
    data = parse_text(path, read_text(path))
    assert (data.x != scipy.sparse.csr_array(expected_x)).nnz == 0
    assert data.labels == expected_y.tolist()
    assert data.index_base == (0 if zero_based else 1)


@pytest.mark.parametrize(
    ("labels", "classes", "indices"),
    [
        ("+1 -1 1", (-1, 1), [1, 0, 1]),
        ("100 3 7", (3, 7, 100), [2, 0, 1]),
        ("1.0 1 2.5", (1, 2.5), [0, 0, 1]),
        ("dog C# =1+1 2", (2, "=1+1", "C#", "dog"), [3, 2, 1, 0]),
        ("9007199254740993 9007199254740992", (2**53, 2**53 + 1), [1, 0]),
    ],
)
def test_labels(read, labels, classes, indices):
    data = read("".join(f"{label} 1:1\n" for label in labels.split()))
    assert repr(find_classes(data.labels)) == repr(classes)
    assert class_indices(data.labels, classes).tolist() == indices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_accented_labels(read, encoding):
    assert read("café 1:1\nthé 1:2\n".encode(encoding)).labels == ["café", "thé"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2:1 5:1 2:3", "index 2 is repeated"),
        ("1 2:0 2:0", "index 2 is repeated"),
        ("1,2 1:1", "several labels"),
        ("1 2 1:1", "several labels"),
        ("1 1:1 2:", "cut off"),
        ("1 1:1 2", "cut off"),
        ("1 1:1e", "cut off"),
        (f"1 {2**40}:1", "above the limit"),
        (f"1 {2**80}:1", "above the limit"),
        ("1 -1:1", "whole number from 0"),
        ("1 1.5:1", "whole number from 0"),
        ("1 1:nan", "not finite"),
        ("1 1:1e999", "not finite"),
        ("1 1:0,5", "decimals with a point"),
        ("1 1:2:3 4", "not a number"),
        ("1 1:1 qid:4", "directly after the label"),
        ("1 sid:4 1:1", "'sid:4' is SVMlight's slack id"),
        ("1 weight:4 1:1", "'weight:4' is unknown"),
        ("1 cost:-1 1:1", "cost: is the row's weight"),
        ("1 cost:1 cost:2 1:1", "one number"),
        ("1:1 2:1", "not with a label"),
        ("nan 1:1", "label is missing"),
        ("Results", "start a comment with #"),
    ],
)
def test_bad_line_is_refused_with_file_line_and_cause(read, line, cause):
    with pytest.raises(ValueError, match=rf"rows\.svm, line 4: .*{cause}"):
        read(f"# comment\n2 1:1\n\n{line}\n2 1:1\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (b"# nothing\n", "no rows"),
        (b"\x89PNG\x00\x00", "not a text file"),
        *[(SPELLINGS[archive][:-9], "cut off") for archive in ("gz", "bz2", "xz")],
    ],
    ids=range(6),
)
def test_bad_file_is_refused(read, content, cause):
    with pytest.raises(ValueError, match=rf"rows\.svm: .*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("test", "base", "row", "dropped"),
    [
        ("1 1:5 2:6", 0, [0, 5, 6], 0),
        ("1 1:5", 1, [5, 0, 0], 0),
        ("1 3:5 4:6 9:7", 1, [0, 0, 5], 2),
        ("1 0:5 1:6", 1, [6, 0, 0], 1),
        ("1", 1, [0, 0, 0], 0),
    ],
)
def test_a_test_file_takes_the_columns_of_training(read, test, base, row, dropped):
    aligned, count = align(read(test), base, width=3)
    assert (aligned.x.toarray().tolist(), count) == ([row], dropped)


@pytest.mark.parametrize(
    ("content", "base", "means", "row", "warns"),
    [
        ("1 1:5 2:6", 0, None, [0, 5, 6], False),
        ("1 1:5 2:6", 1, [0, 5, 6], [5, 6, 0], False),
        ("1 0:5 1:6", None, None, [5, 6, 0], False),
        ("1 1:5 3:6", None, None, [5, 0, 6], False),
        ("1 1:5 2:6", None, [4, 7, 0], [5, 6, 0], True),
        ("1 1:5 2:6", None, None, [5, 6, 0], True),
    ],
)
def test_the_base_of_a_file_whose_model_has_none(read_as, content, base, means, row, warns):
    data = read_as(content, Expected(3, means=means and np.array(means)), index_base=base)
    assert data.x.toarray().tolist() == [row]
    assert any(n.startswith("warning") and "data.index_base" in n for n in data.notes) == warns


def test_a_base_that_the_file_or_training_contradicts_is_refused(read_as):
    with pytest.raises(ValueError, match=r"from 0 or from 1; set data\.index_base"):
        read_as("1 1:5 2:6", Expected(3, means=np.array([0, 4, 7])))
    with pytest.raises(ValueError, match=r"line 2: it has index 0, and data\.index_base = 1"):
        read_as("1 1:5\n2 0:1", index_base=1)


def test_the_key_gives_a_training_file_its_base(read_as):
    data = read_as("1 1:5", index_base=0)
    assert (data.x.toarray().tolist(), data.index_base) == ([[0, 5]], 0)
    assert "data.index_base = 0" in read_as("1 0:5", Expected(1, index_base=1)).notes[0]
