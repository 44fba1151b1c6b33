"""Which column is the id and which the label, and what the labels are."""

import io

import numpy as np
import pandas as pd
import pytest

from jaxmc.data.options import Expected

N = 60
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(N, 2)).round(3), np.arange(N) // 20
COUNTER = np.arange(1, N + 1)
GAPPED = np.sort(RNG.choice(2 * N, N, replace=False))
SCATTERED = RNG.choice(10**7, N, replace=False)
FEATURES = {"u": X[:, 0], "v": X[:, 1]}


def csv(columns, **options):
    return pd.DataFrame(columns).to_csv(index=False, **options)


def warnings(data):
    return " ".join(note for note in data.notes if note.startswith("warning"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[(name, COUNTER) for name in ["index", "row", "No.", "Unnamed: 0", "X", "lfd", "番号"]],
        *[(name, SCATTERED) for name in ["sample_id", "PassengerId", "ID_REF", "Sample number"]],
        ("tag", COUNTER + 1000),
        ("tag", COUNTER[::-1]),
        ("tag", GAPPED),
        ("tag", RNG.permutation(GAPPED)),
        ("index", COUNTER % 20),
        ("patient_id", COUNTER // 2),
        ("uuid", [f"a{n:03}" for n in COUNTER]),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_column_that_names_the_rows_is_their_id(read_as, name, values, place):
    columns = [*FEATURES.items(), ("y", Y)]
    columns.insert(place, (name, values))
    data = read_as(csv(dict(columns)))
    assert (data.x.tolist(), data.feature_names, data.labels) == (X.tolist(), ("u", "v"), list(Y))
    assert data.columns["id"].tolist() == list(map(str, values))
    assert any("not for a feature (data.features)" in note for note in data.notes)


def test_features_keeps_a_counter_and_a_last_id_is_no_label(read_as):
    text = csv({"index": COUNTER, **FEATURES, "y": Y, "sample_id": SCATTERED})
    assert read_as(text).labels == list(Y)
    data = read_as(text, features=["index", "u"], label="y")
    assert (data.x[:, 0].tolist(), data.columns) == (COUNTER.tolist(), {})
    with pytest.raises(ValueError, match=r"as with ids; set data\.label"):
        read_as(csv({**FEATURES, "y": Y, "tag": COUNTER}))
    assert "set data.label" in warnings(read_as(csv({**FEATURES, "y": Y, "tag": SCATTERED})))


@pytest.mark.parametrize(
    ("name", "values", "warns"),
    [
        ("index", X[:, 0] + 5, False),
        ("income", SCATTERED, False),
        ("acid", COUNTER % 7, False),
        ("income", np.sort(SCATTERED), True),
        ("year", COUNTER + 1950, True),
        ("store_id", COUNTER % 3, True),
    ],
)
def test_a_true_feature_stays_with_a_warning_if_in_doubt(read_as, name, values, warns):
    data = read_as(csv({name: values, **FEATURES, "y": Y}))
    assert data.feature_names == (name, "u", "v")
    assert (name in warnings(data)) == warns


@pytest.mark.parametrize("rows", [1, N])
@pytest.mark.parametrize("labels", [{}, {"y": Y}])
@pytest.mark.parametrize("counter", [{}, {"n": COUNTER}])
def test_a_model_without_a_header_finds_its_features_beside_a_counter(
    read_as, counter, labels, rows
):
    train = read_as(csv({"n": COUNTER, **FEATURES, "y": Y}, header=False))
    assert train.feature_names == ("column 2", "column 3")
    model = Expected(2, train.feature_names, classes=(0, 1, 2), needs_labels=False)
    lines = csv(counter | FEATURES | labels, header=False).splitlines()[:rows]
    data = read_as("\n".join(lines), model, header=False)
    assert (data.x.tolist(), data.labels) == (X[:rows].tolist(), list(Y[:rows]) if labels else None)


def test_a_model_without_names_finds_its_features_beside_an_id_and_a_label(read_as):
    model = Expected(2, classes=(0, 1, 2), needs_labels=False)
    for columns in [{"sample_id": SCATTERED}, {"label": Y}, {"row": COUNTER, "target": Y}]:
        assert read_as(csv(columns | FEATURES), model).x.tolist() == X.tolist()


def test_a_counter_in_a_matrix_gets_a_warning(read_as):
    np.savez(file := io.BytesIO(), X=np.column_stack([X, COUNTER]), y=Y)
    assert "column 2 (from 0) is a feature" in warnings(read_as(file.getvalue()))
    text = "".join(f"{n // 20} 1:0.5 2:{n}\n" for n in range(N))
    assert "index 2 is a feature" in warnings(read_as(text))


@pytest.mark.parametrize("name", ["label", "Class", "TARGET", "class_id"])
def test_the_column_that_is_named_as_the_label_is_it(read_as, name):
    data = read_as(csv({name: Y, "u": X[:, 0], "count": COUNTER % 4}))
    assert (data.labels, data.feature_names) == (list(Y), ("u", "count"))


def test_a_name_does_not_make_a_label_of_what_cannot_be_one(read_as):
    assert read_as(csv({"target": X[:, 0], "kind": Y})).label_name == "kind"
    lists = {"trip": COUNTER // 2, "class": Y, "took": COUNTER % 2}
    assert read_as(csv({k: v[1:-1] for k, v in lists.items()}), group="trip").label_name == "took"


@pytest.mark.parametrize("last", [{"label": Y}, {"y": Y}, {"species": ["a", "b"] * 30}])
def test_two_columns_that_could_be_the_label_are_refused(read_as, last):
    with pytest.raises(ValueError, match=rf"'class' or in '{next(iter(last))}'; set data\.label"):
        read_as(csv({"class": Y, **FEATURES, **last}))


@pytest.fixture(params=["CSV", "LIBSVM", "npz", "Parquet", "Excel"])
def read_labels(request, read_as):
    def read_labels(labels, expected=None, **options):
        frame, file = pd.DataFrame({"u": 0.5, "y": labels}), io.BytesIO()
        {
            "CSV": lambda: frame.to_csv(file, index=False),
            "LIBSVM": lambda: file.write("".join(f"{y} 1:0.5\n" for y in labels).encode()),
            "npz": lambda: np.savez(file, X=frame[["u"]].to_numpy(), y=labels),
            "Parquet": lambda: frame.to_parquet(file),
            "Excel": lambda: frame.to_excel(file, index=False),
        }[request.param]()
        return read_as(file.getvalue(), expected, **options)

    return read_labels


@pytest.mark.parametrize(("one", "other", "number"), [("1.1", "1.10", 1.1), ("001", "01", 1)])
def test_two_spellings_of_a_number(read_labels, one, other, number):
    labels = [one, other, "2"]
    data = read_labels(labels)
    assert data.labels == [number, number, 2]
    assert all(part in warnings(data) for part in [f"'{one}' and '{other}'", "data.text_labels"])
    for kept in [
        read_labels(labels, text_labels=True),
        read_labels(labels, Expected(1, classes=tuple(labels))),
    ]:
        assert (kept.labels, warnings(kept)) == (labels, "")


@pytest.mark.parametrize("word", ["NA", "N/A", "?"])
def test_a_missing_value_among_words(read_labels, word):
    labels = ["EU", word, "none"]
    plain = read_labels(labels)
    assert plain.labels == labels
    assert all(part in warnings(plain) for part in [repr(word), "data.missing", "data.not_missing"])
    assert read_labels(labels, missing="drop").labels == ["EU", "none"]
    for kept in [
        read_labels(labels, missing="drop", not_missing=[word]),
        read_labels(labels, Expected(1, classes=tuple(labels)), missing="drop"),
    ]:
        assert (kept.labels, warnings(kept)) == (labels, "")


def test_categories_are_read_as_labels_are(read_as):
    text = "zip,y\n01,a\n001,b\nNA,a\nW1,b\n"
    assert "'01' and '001' in column 'zip'" in warnings(read_as(text, categorical=["zip"]))
    train = read_as(text, categorical=["zip"], text_labels=True, missing="drop")
    assert train.feature_names == ("zip=001", "zip=01", "zip=W1")
    further = read_as("zip,y\n01,a\n", Expected(3, train.feature_names, label="y"))
    assert further.x.toarray().tolist() == [[0, 1, 0]]
