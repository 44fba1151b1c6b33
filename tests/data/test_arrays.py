import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from jaxmc.data.files import read_file
from jaxmc.data.options import Expected, ReadOptions

X = np.array([[1, 0], [0, 2], [3, 4]], np.uint8)
Y = np.array([7, 3, 7])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("y", "labels"),
    [(Y, [7, 3, 7]), (Y[:, None] * 1.0, [7, 3, 7]), (np.array([b"a", b"b", b"a"]), list("aba"))],
)
def test_rows(path, save, y, labels):
    save(path, X=X, y=y)
    data = read_file(path)
    assert (data.x.tolist(), data.x.dtype, repr(data.labels)) == (X.tolist(), float, repr(labels))


def test_arrays_take_the_roles_that_the_config_gives_them(path):
    np.savez(path, vectors=X, kind=Y, w=[1, 0, 2], name=["a", "b", "c"], spare=Y)
    path.write_bytes(gzip.compress(path.read_bytes()))
    data = read_file(path, ReadOptions(features=["vectors"], label="kind", weight="w", id="name"))
    assert (data.x.tolist(), data.labels) == (X.tolist(), [7, 3, 7])
    assert {role: column.tolist() for role, column in data.columns.items()} == {
        "weight": [1, 0, 2],
        "id": ["a", "b", "c"],
    }
    assert data.notes == ("the array(s) 'spare' are not used",)


def test_a_sparse_matrix_stays_sparse(path):
    scipy.sparse.save_npz(path, scipy.sparse.csc_array(X))
    np.savez(path, **dict(np.load(path)), y=Y)
    data = read_file(path)
    assert (data.x.format, data.x.toarray().tolist(), data.notes) == ("csr", X.tolist(), ())


def test_features_to_predict_need_no_labels_and_are_matched_by_name(path):
    expected = Expected(2, ("b", "a"), needs_labels=False)
    np.savez(path, x=X, feature_names=["A", "B"])
    data = read_file(path, expected=expected)
    assert (data.x.tolist(), data.labels) == (X[:, ::-1].tolist(), None)
    np.save(path.with_suffix(".npy"), X)
    assert read_file(path.with_suffix(".npy"), expected=expected).x.tolist() == X.tolist()


def test_offsets_make_sequences(path):
    np.savez(path, X=X, y=Y, offsets=np.array([0, 2, 3], np.uint8), fold=[4, 5])
    data = read_file(path)
    assert (data.kind, data.offsets.tolist()) == ("sequences", [0, 2, 3])
    assert data.per_example("fold").tolist() == [4, 5]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X}, "no array 'y'.*it has 'X'"),
        ({"vectors": X, "y": Y}, "no array 'X'.*data.features"),
        ({"X": X[:, 0], "y": Y}, r"\(rows, features\)"),
        ({"X": np.where(X == 4, np.nan, X), "y": Y}, "finite, but row 2, column 1"),
        ({"X": X, "y": Y[:2]}, "each of the 3 rows"),
        ({"X": X, "y": [1, np.nan, 2]}, "row 1: the label is missing"),
        ({"X": X, "y": Y.astype(object)}, "Python objects"),
        ({"X": scipy.sparse.csr_matrix(X), "y": Y}, "a sparse matrix.*save_npz.*data.train_labels"),
        ({"X": X, "y": Y, "offsets": [0, 2]}, "from 0 to 3"),
        ({"X": X, "y": Y, "offsets": [0, 2, 2, 3]}, "sequence 1 is empty"),
        ({"X": X, "y": Y, "offsets": [0, 2, 3], "fold": [0, 1, 1]}, "sequence 0 differ"),
        ({"X": X, "y": Y, "feature_names": ["a", "a"]}, "2 different names"),
    ],
)
def test_bad_arrays_are_refused(path, arrays, message):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=rf"rows\.npz: .*{message}"):
        read_file(path)


def test_a_cut_off_archive_is_refused(path):
    np.savez(path, X=X, y=Y)
    whole = path.read_bytes()
    for size in range(4, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut off"):
            read_file(path)


def test_missing_applies_to_features_and_labels(path):
    np.savez(path, X=np.where(X == 4, np.nan, X), y=["NA", "b", "c"])
    assert read_file(path, ReadOptions(missing="drop")).labels == ["b"]
    assert read_file(path, ReadOptions(missing=9.0)).x[2].tolist() == [3, 9]


@pytest.mark.parametrize(
    "content",
    [
        np.array(["New York", "Rome", "Rome"]),
        np.array([["New York"], ["Rome"], ["Rome"]]),
        "New York\nRome\nRome\n",
        "city\nNew York\nRome\nRome\n",
        ",0\n0,New York\n1,Rome\n2,Rome\n",
        "label;id\nNew York;a\nRome;b\nRome;c\n",
    ],
    ids=range(6),
)
@pytest.mark.parametrize("features", ["x.npy", "x.npz", "x.csv", "x.svm"])
def test_labels_come_from_a_file_of_their_own(tmp_path, monkeypatch, features, content):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(X))
    np.savetxt("x.csv", X, "%d", ",")
    Path("x.svm").write_text("1:1\n2:2\n1:3 2:4\n")
    with Path("labels").open("wb") as file:
        file.write(content.encode()) if isinstance(content, str) else np.save(file, content)
    for expected in [None, Expected(2)]:
        data = read_file(Path(features), None, expected, Path("labels"))
        assert (data.x @ np.eye(2)).tolist() == X.tolist()
        assert data.labels == ["New York", "Rome", "Rome"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n2\n", "2 labels for 3 rows"),
        ("label\n1\n2\n", "2 labels for 3 rows"),
        ("0\n1\n2\n1\n", "4 labels for 3 rows.*data.header"),
        ("1\nNA\n2\n", "row 1: the label is missing"),
        ("0,0,1\n0,1,0\n1,0,0\n", "3 columns"),
        ("id,y\nb,1\na,2\nc,1\n", "another order"),
    ],
)
def test_labels_that_do_not_match_the_rows_are_refused(path, content, message):
    np.savez(path, X=X, id=["a", "b", "c"])
    (labels := path.with_name("y.txt")).write_text(content)
    with pytest.raises(ValueError, match=rf"y\.txt.*{message}"):
        read_file(path, label_file=labels)
