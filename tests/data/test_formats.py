"""Encodings, Parquet and Excel, and the formats that are not read."""

import io
import pickle
import sys

import numpy as np
import pandas as pd
import pytest

from jaxmc.data.options import ReadOptions

FRAME = pd.DataFrame(
    {"u": [0.1, 1.234, -1e-30], "v": [1, 2000, 3], "w": [True, False, True], "kind": list("aba")}
)
X = [[0.1, 1, 1], [1.234, 2000, 0], [-1e-30, 3, 1]]
ARFF = "% iris\n@RELATION iris\n@ATTRIBUTE u REAL\n@ATTRIBUTE class {a,b}\n@DATA\n1.5,a\n2.5,b\n"


def saved(frame, form, **options):
    getattr(frame, f"to_{form}")(file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("layout", ["x,y\n1,{}\n2,b\n", "{} 1:1\nb 1:2\n"])
@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1251", "кошка"), ("shift_jis", "猫"), ("cp1252", "thé"), ("utf-16", "猫")],
)
def test_an_encoding_is_noted_and_can_be_set(read_as, layout, encoding, word):
    content = layout.format(word).encode(encoding)
    assert "(data.encoding)" in read_as(content).notes[0]
    data = read_as(content, encoding=encoding)
    assert data.labels == [word, "b"]
    assert "encoding" not in str(data.notes + read_as(layout.format(word)).notes)


def test_a_wrong_encoding_is_refused(read_as):
    with pytest.raises(ValueError, match=r'not in data\.encoding = "utf-8"'):
        read_as("x,y\n1,é\n".encode("cp1252"), encoding="utf-8")
    with pytest.raises(ValueError, match=r"no column 'вид'.*data\.encoding"):
        read_as("x,вид\n1,a\n".encode("cp1251"), label="вид")
    with pytest.raises(ValueError, match="no encoding that Python knows"):
        ReadOptions(encoding="ansi-ish")


@pytest.mark.parametrize("form", ["parquet", "excel"])
def test_a_frame_reads_with_its_index_as_the_id(read_as, form):
    data = read_as(saved(FRAME.set_axis([7, 3, 4]), form))
    assert (data.x.tolist(), data.labels, data.feature_names) == (X, list("aba"), tuple("uvw"))
    assert data.columns["id"].tolist() == ["7", "3", "4"]


@pytest.mark.parametrize(("form", "place"), [("parquet", "row 2"), ("excel", "line 3")])
def test_a_frame_takes_the_keys_of_a_table(read_as, form, place):
    frame = FRAME.assign(v=pd.array([1, None, 3], "Int64"), w=pd.Categorical(list("ppq")))
    content = saved(frame, form, index=False)
    with pytest.raises(ValueError, match=rf"{place}, column 'v': the cell is empty"):
        read_as(content, categorical=["w"])
    data = read_as(content, categorical=["w"], missing=5.0, decimal=",")
    assert data.x.toarray().tolist() == [[0.1, 1, 1, 0], [1.234, 5, 1, 0], [-1e-30, 3, 0, 1]]


def test_float32_in_parquet_keeps_its_value(read_as):
    x = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
    assert (
        read_as(saved(pd.DataFrame(x).assign(y=1).rename(columns=str), "parquet")).x.tolist()
        == x.tolist()
    )


def test_a_workbook_has_sheets_and_titles(read_as):
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        FRAME[:2].to_excel(writer, sheet_name="few", index=False)
        FRAME.to_excel(writer, sheet_name="all", index=False, startrow=2)
        writer.sheets["all"]["A1"] = "A title\nof two lines"
    assert "the sheet 'few' is read, of 2 (data.sheet)" in read_as(file.getvalue()).notes
    for sheet in ["all", 2]:
        assert read_as(file.getvalue(), sheet=sheet).x.tolist() == X
    with pytest.raises(ValueError, match=r"no sheet 3 for data\.sheet; it has 'few', 'all'"):
        read_as(file.getvalue(), sheet=3)


@pytest.mark.parametrize(("form", "package"), [("parquet", "pyarrow"), ("excel", "openpyxl")])
def test_a_frame_that_is_cut_off_or_needs_an_extra(read_as, monkeypatch, form, package):
    content = saved(FRAME, form)
    with pytest.raises(ValueError, match="cut off or damaged"):
        read_as(content[:-20])
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=rf"need {package}; run pip install 'jaxmc\[{form}\]'"):
        read_as(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ARFF, "ARFF files are not read.*data.skip_lines = 5"),
        (ARFF.replace("1.5,a\n2.5,b", "{0 1.5, 1 a}"), r"ARFF files are not read; [^;]*npz\.$"),
        *[(FRAME.to_json(orient=form), "JSON files") for form in ["columns", "records", "values"]],
        (FRAME.to_json(orient="records", lines=True), "JSON files"),
        (FRAME.to_json(indent=2), "JSON files"),
        (FRAME.to_html(), "HTML files"),
        (pickle.dumps(FRAME), "pickle files"),
        (b"\xd0\xcf\x11\xe0\0", r"Excel \.xls"),
        ("x,y\n1,a\n2,\0b\n", "line 3 has a NUL byte"),
        ("x,y\n1,a\n".encode("utf-16-le"), 'data.encoding = "utf-16-le"'),
        ("x,y\n1,、\n".encode("shift_jis"), "name its encoding"),
    ],
    ids=range(13),
)
def test_a_refusal_names_the_true_cause(read_as, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_as(content)


def test_the_advice_for_arff_works(read_as):
    assert read_as(ARFF, skip_lines=5).x.tolist() == [[1.5], [2.5]]
