import pytest

from jaxmc.data import side_files
from jaxmc.data.files import read_file
from jaxmc.data.options import Expected, ReadOptions

BIG = 2**53
QID = f"0 qid:{BIG + 1} 1:1\n1 qid:{BIG} 1:2\n1 qid:{BIG + 1} 1:3 # bus\n0 qid:{BIG}\n"
TABLE = "trip,mode,price,w,took\nb,car,1,2,no\na,car,2,1,yes\nb,bus,3,2,TRUE\na,air,0,1,0\n"
KEYS = {"group": "trip", "alternative": "mode", "weight": "w"}
NEW = Expected(1, index_base=1, needs_labels=False)


@pytest.fixture
def file(tmp_path):
    def file(content, name="lists"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return file


@pytest.mark.parametrize(
    ("content", "options", "groups"), [(QID, {}, [BIG + 1, BIG]), (TABLE, KEYS, ["b", "a"])]
)
def test_lines_apart_are_grouped_in_order_of_appearance(file, content, options, groups):
    data = read_file(file(content), ReadOptions(**options))
    assert (data.kind, data.offsets.tolist(), data.labels) == ("lists", [0, 2, 4], [0, 1, 1, 0])
    assert (data.x @ [1]).tolist() == [1, 3, 2, 0]
    assert data.per_example("group").tolist() == groups
    assert data.positions("line").tolist() == [0, 2, 1, 3]


def test_a_categorical_column_of_lists_has_a_reference_value(file):
    data = read_file(file(TABLE), ReadOptions(**KEYS, categorical=["mode"]))
    assert data.feature_names == ("mode=bus", "mode=car", "price")


def test_a_list_with_a_missing_value_is_dropped_whole(file):
    data = read_file(file(TABLE.replace("3,2", ",2")), ReadOptions(**KEYS, missing="drop"))
    assert (data.rows.tolist(), data.x.tolist()) == ([1], [[2], [0]])


def test_a_table_holds_sequences(file):
    data = read_file(file("word,x,y\na,1,p\nb,2,q\na,3,q\n"), ReadOptions(sequence="word"))
    assert (data.kind, data.lengths.tolist(), data.labels) == ("sequences", [2, 1], list("pqq"))


@pytest.mark.parametrize("content", ["qid:1 1:1\nqid:1 1:2\n", "0 qid:1 1:1\n0 qid:1 1:2\n"])
def test_lists_to_predict_need_no_choice(file, content):
    data = read_file(file(content), expected=NEW)
    assert (data.labels, data.x.toarray().tolist()) == (None, [[1], [2]])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (QID + "0 qid:5 1:1\n", {}, "qid 5 has no chosen"),
        (QID + f"1 qid:{BIG} 1:1\n", {}, f"qid {BIG} has 2 chosen"),
        (QID + "2 qid:5 1:1\n", {}, "qid 5 has the label 2"),
        (QID + "1 1:1\n", {}, "line 5: it has no qid"),
        (TABLE.replace("no", "1"), KEYS, "group 'b' has 2 chosen"),
        (TABLE.replace("3,2", "3,5"), KEYS, "group 'b' differ in their weight"),
        (TABLE.replace("a,air", ",air"), KEYS, "line 5, column 'trip': the cell is empty"),
    ],
    ids=range(7),
)
def test_bad_lists_are_refused_by_name(file, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_file(file(content), ReadOptions(**options))


def test_weights_and_names_come_from_files_of_their_own(file):
    data = side_files.with_weights(read_file(file(QID)), file("2\n\n0.5\n", "weights"))
    assert data.columns["weight"].tolist() == [2, 2, 0.5, 0.5]
    for text in ["1\tprice\n2\tin vehicle\n", '"1","price"\n"2","in vehicle"', "price\nin vehicle"]:
        named = side_files.with_names(data, side_files.read_names(file(text, "names"), 1)[0])
        assert (named.feature_names, named.x.shape) == (("price", "in vehicle"), (4, 2))
    with pytest.raises(ValueError, match="line 2: '-1' is not a number from 0"):
        side_files.with_weights(read_file(file(QID)), file("2\n-1\n", "weights"))
    with pytest.raises(ValueError, match="line 1: index 1 is due, not '0 price'"):
        side_files.read_names(file("0 price\n", "names"), 1)


GRADED = "1 qid:a 1:1\n3 qid:a 1:2\n0.5 qid:a 1:3\n2 qid:b 1:4\n0 qid:b 1:5\n2 qid:b 1:6\n"
LEVEL = "1 qid:c 1:7\n1 qid:c 1:8\n"


@pytest.mark.parametrize(
    ("best", "chosen", "cost"),
    [
        ("highest", [0, 1, 0, 1, 0, 0], [2, 0, 2.5, 0, 2, 0]),
        ("lowest", [0, 0, 1, 0, 1, 0], [0.5, 2.5, 0, 2, 0, 2]),
    ],
)
@pytest.mark.parametrize("group", [None, 2])
def test_the_best_grade_is_chosen_and_differences_are_costs(file, group, best, chosen, cost):
    text = LEVEL + GRADED
    keys = {"group": group, "chosen": 1} if group else {}
    path = file(text.replace(" qid:", ",").replace(" 1:", ",") if group else text)
    data = read_file(path, ReadOptions(best_grade=best, **keys))
    assert (data.labels, data.columns["cost"].tolist()) == (chosen, cost)
    assert data.rows.tolist() == [1, 2]
    assert "1 list(s) have one grade throughout, and are left out" in data.notes
    assert any("several candidates" in note for note in data.notes) == (best == "highest")
    weighted = side_files.with_weights(data, file("5\n6\n7\n", "weights"))
    assert weighted.per_example("weight").tolist() == [6, 7]


def test_a_list_of_one_grade_is_predicted_but_not_judged(file):
    options = ReadOptions(best_grade="highest")
    assert read_file(file(LEVEL + GRADED), options, NEW).labels[:5] == [1, None, 0, 1, 0]
    assert read_file(file(LEVEL), options, NEW).labels is None


def test_grades_need_their_key_and_the_key_needs_lists(file):
    with pytest.raises(ValueError, match=r"set data\.best_grade"):
        read_file(file(GRADED))
    with pytest.raises(ValueError, match="best_grade is for lists"):
        read_file(file("1 1:1\n2 1:2\n"), ReadOptions(best_grade="highest"))


def test_the_cost_of_svmlight_is_a_weight(file):
    rows = read_file(file("1 cost:2.5 1:1\n2 1:2\n1 1:3 cost:0 # cost:9\n"))
    assert (rows.columns["weight"].tolist(), (rows.x @ [1]).tolist()) == ([2.5, 1, 0], [1, 2, 3])
    lists = read_file(file("1 qid:1 cost:2 1:1\n0 cost:2 qid:1 1:2\n"))
    assert (lists.kind, lists.per_example("weight").tolist()) == ("lists", [2])
    with pytest.raises(ValueError, match="keep one"):
        side_files.with_weights(rows, file("1\n1\n1\n", "weights"))
