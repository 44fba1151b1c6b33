import pytest

from jaxmc.data import precomputed
from jaxmc.data.options import Expected, ReadOptions

TRAIN = "a 0:1 1:5 2:2 3:0\nb 0:2 1:2 2:7 3:-1\na 0:3 1:0 2:-1 3:9\n"


def read_training(path):
    return precomputed.read_training(path, ReadOptions())


def read_test(path, columns):
    return precomputed.read_test(path, columns, ReadOptions(), Expected(columns.width))


@pytest.fixture
def file(tmp_path):
    def file(content):
        (tmp_path / "kernel.svm").write_text(content)
        return tmp_path / "kernel.svm"

    return file


@pytest.mark.parametrize(
    "content",
    [TRAIN, TRAIN.replace("0:2 1:2", "1:2\t0:2.0e0"), "# 0:1\n" + TRAIN.replace("\n", " # 0:9\n")],
)
def test_the_serial_number_is_not_a_value(file, content):
    data, _ = read_training(file(content))
    assert data.x.toarray().tolist() == [[5, 2, 0], [2, 7, -1], [0, -1, 9]]
    assert (data.labels, data.index_base) == (["a", "b", "a"], 1)


@pytest.mark.parametrize("serial", ["?", "0", "17"])
def test_training_rows_may_be_any_subset_in_any_order(file, serial):
    first, _, third = TRAIN.splitlines()
    data, columns = read_training(file(f"{third}\n{first}\n"))
    assert data.x.toarray().tolist() == [[9, 0], [0, 5]]
    test = read_test(file(f"b 0:{serial} 1:10 2:20 3:30\n"), columns)
    assert test.x.toarray().tolist() == [[30, 10]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0:2 ", "", "line 2: index 0 is missing"),
        ("0:2 ", "0:2 0:2 ", "line 2: index 0 is repeated"),
        *[("0:2 ", f"0:{bad} ", "line 2: the serial number") for bad in ["0", "4", "1.5", "?", ""]],
        (" 3:0", "", "line 1: it has 2 of 3 kernel values"),
        (" 3:9\n", "", "line 3: it has 2 of 3 kernel values"),
        ("2:7", "2:nan", "line 2: '2:nan' has a value that is not finite"),
        (TRAIN, "a 0:1\nb 0:2\n", "line 1: it has 0 of 1"),
    ],
)
def test_bad_lines_are_refused(file, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_training(file(TRAIN.replace(old, new)))


def test_a_test_file_has_the_columns_of_training(file):
    _, columns = read_training(file(TRAIN))
    with pytest.raises(ValueError, match="2 kernel values, and those of the training file have 3"):
        read_test(file("a 0:1 1:1 2:1\n"), columns)
