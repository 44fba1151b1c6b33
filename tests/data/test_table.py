import functools
import gzip
import io
import re
import zipfile

import numpy as np
import pytest
import scipy.sparse

from jaxmc.data.options import Expected
from jaxmc.data.tables import delimited

BODY = "1.5,-20,café\n2.25,1300,tea\n3,0.125,café\n"
CLEAN = "sepal_length,mass,kind\n" + BODY
X = [[1.5, -20], [2.25, 1300], [3, 0.125]]
LABELS = ["café", "tea", "café"]
NAMES = ("sepal_length", "mass")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
MODEL = Expected(2, NAMES, classes=("café", "tea"), needs_labels=False)


@pytest.fixture
def read(read_as):
    return functools.partial(read_as, name="rows.csv")


def dense(data):
    return (data.x.toarray() if scipy.sparse.issparse(data.x) else data.x).tolist()


def zipped(text):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows.csv", text)
    return file.getvalue()


def with_index(first):
    lines = CLEAN.splitlines()
    return "\n".join([first + lines[0], *(f"{n},{line}" for n, line in enumerate(lines[1:]))])


SPELLINGS = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in [";", "\t", "|", "  ", ", "]},
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1300", "1.300"),
    "thousands commas": CLEAN.replace("1300", '"1,300"'),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "padding": CLEAN.replace(",", " , "),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "separate accent": CLEAN.replace("é", "e\u0301", 1),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gz": gzip.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
    "title": "Harvest report,,\n,,\n" + CLEAN,
    "comments": "# made: today\n# by: me\n" + CLEAN + "# end\n",
    "hint for excel": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("tea\n", "tea\n\n  \n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": CLEAN.replace(BODY, BODY.replace("\n", ",\n")),
    "index of pandas": with_index(","),
    "index of pandas, saved again": with_index("Unnamed: 0,"),
    "index of R": with_index(""),
    "header of NumPy": "# " + CLEAN,
    "header of NumPy, with spaces": "# " + CLEAN.replace(",", " "),
}


@pytest.mark.parametrize("name", ["rows.CSV", "rows.txt"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(read, spelling, name):
    data = read(SPELLINGS[spelling], name=name)
    assert (dense(data), data.labels, data.feature_names) == (X, LABELS, NAMES)
    assert "'kind' is taken for data.label" in data.notes


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("", ("column 1", "column 2")),
        ("A title\n", ("column 1", "column 2")),
        ("mass,2020,kind\n", ("mass", "2020")),
    ],
)
def test_the_header_is_recognised(read, header, names):
    data = read(header + BODY)
    assert (dense(data), data.feature_names) == (X, names)


def test_the_numbered_header_of_a_data_frame_is_no_row(read):
    data = read("0,1,2,y\n.5,.5,.5,1\n.1,.2,.3,2\n", ignore=[0])
    assert (dense(data), data.labels) == ([[0.5, 0.5], [0.2, 0.3]], [1, 2])


@pytest.mark.parametrize("shape", [(4000, 20), (200, 400)])
def test_numbers_keep_every_digit_over_several_blocks(read, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape) * 10.0 ** rng.integers(-300, 300, shape)
    data = read("\n".join(",".join(map(repr, [*row, n % 3])) for n, row in enumerate(x.tolist())))
    np.testing.assert_array_equal(data.x, x)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [("1.0 1 -1", [1, 1, -1]), ("NA EU =1+1", ["NA", "EU", "=1+1"]), ("3 7 100", [3, 7, 100])],
)
def test_labels(read, cells, labels):
    data = read("x,y\n" + "".join(f"0,{cell}\n" for cell in cells.split()))
    assert repr(data.labels) == repr(labels)


def test_labels_that_look_alike_are_noted(read):
    assert "'tea' and 'Tea' are two classes" in read(CLEAN + "1,1,Tea\n").notes


def test_columns_take_the_roles_that_the_config_gives_them(read):
    text = "Kind,name,w,a,b,note\nx,007,2,1,True,so\ny,=7,0.5,3,False,so\n"
    for options in [{"ignore": ["note"]}, {"features": ["a", 5]}]:
        data = read(text, label="kind ", id="NAME", weight=3, **options)
        assert (dense(data), data.labels) == ([[1, 1], [3, 0]], ["x", "y"])
        assert data.columns["id"].tolist() == ["007", "=7"]
        assert data.columns["weight"].tolist() == [2, 0.5]


def test_text_becomes_indicators_that_a_further_file_shares(read):
    train = read("colour,size,y\nred,1,a\nblue,2,b\n", categorical=["colour"])
    assert train.feature_names == ("colour=blue", "colour=red", "size")
    assert dense(train) == [[0, 1, 1], [1, 0, 2]]
    expected = Expected(3, train.feature_names, needs_labels=False)
    further = read("size,Colour\n5,Blue\n6,red\n", expected)
    assert dense(further) == [[0, 0, 5], [0, 1, 6]]
    assert "'blue' and 'Blue' are two values of 'Colour'" in further.notes
    assert further.notes[-1].startswith("1 line(s) have a value")


def test_missing_values_are_dropped_or_filled_on_request_and_counted(read):
    text = CLEAN.replace("2.25", "NA")
    dropped, filled = read(text + "1,1,\n", missing="drop"), read(text, missing=-1.0)
    assert (dense(dropped), dropped.rows.tolist()) == ([X[0], X[2]], [0, 2])
    assert "2 of 4 rows have a missing value" in dropped.notes[-1]
    assert dense(filled)[1] == [-1, 1300]
    assert "1 missing value(s)" in filled.notes[-1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("2.25", ""), {}, "line 3, column 'sepal_length': .*empty.*data.missing"),
        (CLEAN.replace("1300", "n/a"), {}, "line 3, column 'mass': 'n/a' is a missing value"),
        (CLEAN.replace("1300", "big"), {"missing": 0.0}, "line 3, column 'mass': 'big' is not a"),
        (CLEAN.replace("1300", "2020_01"), {}, "'2020_01' is not a number"),
        (CLEAN.replace("1300", "inf"), {}, "'inf' is not finite"),
        (CLEAN.replace("tea", ""), {"missing": 0.0}, "line 3, column 'kind': the value is missing"),
        ("x,y\n1,1\n2,NA\n", {}, "line 3, column 'y': the value is missing"),
        ('x,y\n1,"two\nlines"\n\nbad,b\n', {}, "line 5, column 'x'"),
        (CLEAN, {"label": "mass"}, "column 'kind': .*data.categorical"),
        (CLEAN, {"label": "knid"}, "no column 'knid' for data.label; the nearest is 'kind'"),
        (BODY, {"label": "kind"}, r"no header \(data.header\)"),
        (CLEAN, {"label": 4}, "numbered 1 to 3"),
        (CLEAN, {"weight": "mass"}, "line 2, column 'mass': a weight cannot be negative"),
        (CLEAN, {"label": "kind", "features": ["kind"]}, "also a feature"),
        (CLEAN, {"features": ["mass=7"]}, "'mass=7', but no line has"),
        (CLEAN + "4,5\n", {"missing": 0.0}, "line 5: it has 2 cell.*cut off"),
        (CLEAN + "4,5,6,tea\n", {}, "line 5: it has 4 cell.*outside quotes"),
        (CLEAN.replace("tea", '"tea'), {}, "line 3: a quoted cell is not closed"),
        (CLEAN.replace("mass", "sepal_length"), {}, "two features are named"),
        ("id,x,y\na,1,1\nb,2,2\nTotal,3,3\n", {}, "line 4, .*row of totals"),
        ("id,x,y\na,1,1\nb,2,2\nTotal,,3\n", {}, "line 4, .*row of totals"),
        ("x;y\n1,234;a\n5;b\n", {}, "line 2: '1,234' may have decimals or thousands.*data.decimal"),
        ("x;y\n1.234;a\n5;b\n", {}, "data.decimal"),
        (GERMAN.replace("2,25", "2.25"), {}, "'2.25' is not a number with data.decimal"),
        (BODY.replace("1.5", "about 1.5"), {}, "line 1: .*set data.header"),
        ("0,1,2\n5,5,1\n6,6,2\n", {}, "line 1: .*set data.header"),
        ("400.5,401.5,class\n" + BODY * 4, {}, "line 1, .*set data.header"),
        ("y,x\n" + "".join(f"{n % 2},{n}.5\n" for n in range(9)), {}, "set data.label"),
        ("a,b,c\n", {}, "a header and no rows"),
        ("\n", {}, "no rows"),
        (CLEAN.replace("tea", "t" * 200_000), {}, "line 3: a cell is longer than 131,072"),
        (CLEAN.replace("1300", "7" * 100_000 + "x"), {}, "line 3, .*not a number"),
        (CLEAN.replace("1300", "7" * 100_000), {}, "line 3, .*not finite"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", value)[-20:] if isinstance(value, str) else "",
)
def test_a_bad_or_ambiguous_table_is_refused_with_the_place_and_the_key(
    read, content, options, message
):
    with pytest.raises(ValueError, match=rf"rows\.csv.*{message}"):
        read(content, **options)


@pytest.mark.parametrize(
    ("content", "options", "x"),
    [
        ("x;y\n1,234;a\n", {"decimal": ","}, [[1.234]]),
        ("x;y\n1,234;a\n", {"decimal": "."}, [[1234]]),
        ("0,1,2\n5,5,1\n", {"header": False}, [[0, 1], [5, 5]]),
        ("0,1,2\n5,5,1\n", {"header": True}, [[5, 5]]),
        ("made,today\nx,y\n1,a\n", {"skip_lines": 1}, [[1]]),
        ("1,a;b\n2,c;d\n", {"separator": ","}, [[1], [2]]),
    ],
)
def test_the_keys_settle_it(read, content, options, x):
    assert dense(read(content, **options)) == x


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("Kind,MASS,note, Sepal Length\ntea,2,x,1\n", ["tea"]),
        ("mass,sepal_length,name\n2,1,bob\n", None),
        ("1,2,tea\n", ["tea"]),
        ("1,2\n", None),
    ],
)
def test_a_further_file_is_matched_by_name_or_else_by_position(read, content, labels):
    data = read(content, MODEL)
    assert (dense(data), data.labels) == ([[1, 2]], labels)


def test_a_column_number_does_not_point_at_a_feature_of_a_further_file(read):
    expected = Expected(2, NAMES, header=("kind", "name", *NAMES), label="kind")
    data = read("mass,sepal_length,name,kind\n2,1,bob,7\n", expected, label=1, id=2)
    assert (dense(data), data.labels, data.columns["id"].tolist()) == ([[1, 2]], [7], ["bob"])
    assert read("mass,sepal_length\n2,1\n", MODEL, label=1).labels is None


def test_a_further_file_without_a_header_has_the_layout_of_training(read):
    expected = Expected(2, NAMES, header=("kind", "mass", "sepal_length"), label="kind")
    assert dense(read("7,2,1\n", expected)) == [[1, 2]]
    numbered = Expected(2, ("column 4", "column 2"), needs_labels=False)
    assert dense(read("7,2,0,1\n", numbered, label=1, features=[4, 2])) == [[1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mass,sepal_lenght\n1,2\n", "no column 'sepal_length'.*'sepal_lenght'"),
        ("1,2,3,4\n", "has 4"),
    ],
)
def test_a_further_file_that_lacks_a_feature_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, MODEL)


def test_libsvm_is_recognised_whatever_its_name(read):
    assert read("1 2:5\n2\n").index_base == 1


@pytest.mark.parametrize("missing", [None, "drop"])
def test_pandas_and_the_careful_splitter_agree(read, monkeypatch, missing):
    """On rows with odd cells, read in blocks of a few lines."""
    odd = ["", " ", "1_0", "TRUE", "inf", "NA", "1e400", "-0", " 2 ", '"3"', '"1,5"', "0x1", "#"]
    odd += ['"a\nb"', '"a""b"', '"a"b', 'a"b', '"', ' "a"', "1,2", "\n", "1e", "1d2", "+.5", "\t"]
    rng = np.random.default_rng(0)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 20)
    monkeypatch.setattr(delimited.Delimited, "hint", lambda self, line: "")

    def outcome(text):
        try:
            data = read(text, header=True, separator=",", decimal=".", missing=missing)
        except ValueError as error:
            return str(error)
        return data.x.tobytes(), data.labels, data.rows.tolist()

    for cell in odd:
        for column in range(3):
            rows = [[f"{rng.normal():.2f}", "1", rng.choice(["a", '"b,c"'])] for _ in range(6)]
            rows[rng.integers(1, 6)][column] = cell
            text = "\n".join(["u,v,y", *map(",".join, rows)])
            with monkeypatch.context() as patch:
                patch.setattr(delimited, "_LONGEST_PLAIN_LINE", 0)
                careful = outcome(text)
            assert outcome(text) == careful, text


def test_a_fault_in_a_late_block_is_named_by_its_line(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 30)
    text = "x,y\n" + '1.5,a\n2.5,"b\n\nc"\n\n' * 20 + "3.5,a\n" * 20
    for row, cause in [("bad,a", "not a number"), ("1,", "missing"), ("1", "cut off")]:
        with pytest.raises(ValueError, match=f"line 122.*{cause}"):
            read(text + row)
