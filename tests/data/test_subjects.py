"""The column, array or file that says which rows are held out together."""

import io

import numpy as np
import pytest

from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.side_files import with_subjects

TABLE = "who,u,v,y\n{},0.5,1,a\n{},1.5,0,b\n{},2.5,1,a\n{},3.5,0,b\n"
X, Y = np.arange(8.0).reshape(4, 2) ** 0.5, np.array([0, 1, 0, 1])


def saved(save=np.savez, *values, **arrays):
    save(file := io.BytesIO(), *values, **arrays)
    return file.getvalue()


@pytest.mark.parametrize("names", [["007", "8", "007", "9"], ["Åsa", "=1", "Åsa", "1-11"]])
@pytest.mark.parametrize("key", ["who", 1])
def test_a_column_stays_text_and_is_no_feature(read_as, names, key):
    data = read_as(TABLE.format(*names), subject=key)
    assert (data.columns["subject"].tolist(), data.feature_names) == (names, ("u", "v"))
    assert (data.numbered("subject").tolist(), data.kind) == ([0, 1, 0, 2], "rows")
    assert not any("warning" in note for note in data.notes)


@pytest.mark.parametrize("names", [["7", "8", "7.0", "9"], ["ann", "bo", "Ann", "cy"]])
def test_two_spellings_stay_apart_with_a_warning(read_as, names):
    data = read_as(TABLE.format(*names), subject="who")
    assert data.numbered("subject").tolist() == [0, 1, 2, 3]
    assert any(f"'{names[2]}' in column 'who' count as two" in note for note in data.notes)


@pytest.mark.parametrize(
    "content",
    [TABLE.format(1, 2, "", 2), saved(X=X, y=Y, who=[1, 2, np.nan, 2])],
    ids=["csv", "npz"],
)
def test_only_a_training_row_needs_its_subject(read_as, content):
    with pytest.raises(ValueError, match=r"data\.subject is missing"):
        read_as(content, subject="who")
    assert read_as(content, subject="who", missing="drop").rows.tolist() == [0, 1, 3]
    assert len(read_as(content, Expected(2), subject="who").rows) == 4


def test_an_array_is_read_only_if_it_is_named(read_as):
    content = saved(X=X, y=Y, subject=["p", "q", "q", "p"])
    assert read_as(content, subject="subject").numbered("subject").tolist() == [0, 1, 1, 0]
    assert not read_as(content).columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["u", "who"]}, "'who' is data.subject, and also a feature"),
        ({"categorical": ["who"]}, "'who' is data.subject, and also a feature"),
        ({"subject": "y", "label": "y"}, "'y' is data.subject, and also data.label"),
        ({"subject": "whom"}, "no column 'whom' for data.subject; the nearest is 'who'"),
        ({"subject": None, "group": "who"}, "name their column in data.subject"),
        ({"sequence": "v"}, "differ in their subject"),
    ],
)
def test_refusals_name_the_key(read_as, options, message):
    with pytest.raises(ValueError, match=message):
        read_as(TABLE.format(1, 1, 2, 2), **{"subject": "who"} | options)


@pytest.mark.parametrize(
    "content",
    [
        b"p\nq r\ns\np\n",
        b"patient\r\np\r\nq r\r\ns\r\np\r\n",
        b",patient\n0,p\n1,q r\n2,s\n3,p\n",
        saved(np.save, ["p", "q r", "s", "p"]),
    ],
    ids=["lines", "header", "index", "npy"],
)
def test_a_file_of_subjects_also_covers_the_rows_left_out(read_as, tmp_path, content):
    (path := tmp_path / "who").write_bytes(content)
    data = read_as("u,y\n1.5,a\n2.5,b\n,a\n3.5,b\n", missing="drop")
    assert with_subjects(data, path, ReadOptions()).columns["subject"].tolist() == ["p", "q r", "p"]
    with pytest.raises(ValueError, match=r"data\.subject_file: .* subjects for 2 rows"):
        with_subjects(read_as("u,y\n1.5,a\n2.5,b\n"), path, ReadOptions())


def test_a_header_does_not_pass_for_a_missing_subject(read_as, tmp_path):
    (path := tmp_path / "who").write_text("patient_id\np\n")
    with pytest.raises(ValueError, match="1 subjects for 2 rows"):
        with_subjects(read_as("u,y\n1.5,a\n2.5,b\n"), path, ReadOptions())
