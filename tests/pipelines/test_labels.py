import json

import pytest

from pipelines.errors import InputError
from pipelines.labels import find_labels, label_ids
from pipelines.recipes.classification import ClassificationOptions
from tests.support import dataset, records, write_lines


def found(tmp_path, labels):
    rows = [json.dumps({"text": "a", "label": label}) for label in labels]
    task = ClassificationOptions(type="classification")
    return find_labels(dataset(write_lines(tmp_path / "a.jsonl", rows), task=task))


def test_labels_are_text_in_an_order_that_is_not_the_files(tmp_path):
    labels = ["b", 10, "0", 2, 0, " b ", "A", "007", True, None]
    expected = ("0", "2", "007", "10", "A", "b", "true")
    assert found(tmp_path, labels) == found(tmp_path, labels[::-1]) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["pos", "neg", "Pos"], 'line 3: the label "Pos" is "pos" elsewhere'),
        ([0, 1, 1.0], 'line 3: the label "1.0" is "1" elsewhere'),
        (["é", "e\u0301."], 'line 2: the label ".*" is "é" elsewhere'),
        (["a", "a"], "needs two labels, and its records with text have only a"),
        ([n / 7 for n in range(20)], "look like scores"),
        (range(500), '"label" has 500 values in 500 records'),
    ],
)
def test_labels_that_look_like_a_mistake_are_refused(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        found(tmp_path, labels)


def test_another_spelling_counts_unless_the_job_lists_both():
    given = records(label=["POS", "1.0", " a", "A"])
    assert label_ids(given, ["1", "pos", "a", "A"], "task.labels").tolist() == [1, 0, 2, 3]


@pytest.mark.parametrize(
    ("label", "message"),
    [("Positve", '"Positve" is not one of neg, pos. .* task.labels'), (None, "it has no label")],
)
def test_a_label_that_is_not_listed_is_named_with_its_row(label, message):
    with pytest.raises(InputError, match=f"a.csv, row 3: .*{message}"):
        label_ids(records(label=["pos", label]), ["neg", "pos"], "task.labels")


def test_ten_thousand_labels_in_rotation_are_no_column_of_ids(tmp_path):
    assert len(found(tmp_path, [*range(10_000)] * 2)) == 10_000
