import json

import datasets
import pytest

import orchestrator
from orchestrator.job_file import read_mapping
from pipelines.errors import InputError
from pipelines.labels import find_labels, label_ids
from pipelines.recipes.classification import ClassificationOptions
from tests.support import case, dataset, labelled, task_of, write_csv

TASK = ClassificationOptions(type="classification")


def hub_table(labels, names):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)}
    columns = {"text": ["a"] * len(labels), "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def parquet(folder, labels, names=("yes", "no", "maybe")):
    hub_table(labels, list(names)).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def test_rows_with_no_label_are_skipped_and_the_export_has_the_names(tmp_path, monkeypatch, output):
    monkeypatch.chdir(case("unlabelled-minus-one", tmp_path))
    summary = orchestrator.run("job.yaml", {"output": output, "name": tmp_path.name})
    counts = {
        name: summary["data"]["train"][name] for name in ("examples", "skipped", "unlabelled")
    }
    assert counts == {"examples": 56, "skipped": 4, "unlabelled": 4}
    run = output / tmp_path.name
    names = ["entailment", "neutral", "contradiction"]
    assert list(json.loads((run / "model/config.json").read_text())["id2label"].values()) == names
    assert read_mapping(run / "job.yaml")["task"]["labels"] == names


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_the_labels_are_the_column_s_names_in_its_order(tmp_path, form):
    table = hub_table([1, -1, 0, None], ["yes", "no", "maybe"])
    path = tmp_path / f"a.{form}"
    table.to_parquet(path) if form == "parquet" else table.save_to_disk(path)
    assert labelled(path) == [("a", "no"), ("", ""), ("a", "yes"), ("", "")]
    assert find_labels(dataset(path, task=TASK)) == ("yes", "no", "maybe")
    assert find_labels(dataset(path, task=TASK, class_labels="numbers")) == ("-1", "0", "1")


def test_minus_one_in_a_plain_table_is_a_label(tmp_path):
    path = write_csv(tmp_path / "a.csv", [("text", "label"), ("a", 1), ("b", -1)])
    assert find_labels(dataset(path, task=TASK)) == ("-1", "1")


@pytest.mark.parametrize(
    ("names", "listed", "expected"),
    [
        (["no", "yes"], ["0", "1"], [1, 0]),
        (["no", "yes"], ["yes", "no"], [0, 1]),
        (["1", "2"], ["0", "1"], [1, 0]),
        (["1", "2"], ["2", "1"], [0, 1]),
    ],
)
def test_a_job_may_list_the_names_or_the_numbers(tmp_path, names, listed, expected):
    (records,) = dataset(parquet(tmp_path, [1, 0], names), task=TASK).records()
    assert label_ids(records, listed, "task.labels").tolist() == expected


def test_names_and_numbers_are_not_taken_for_different_classes(classifier, tmp_path):
    numbered = write_csv(tmp_path / "b.csv", [("text", "label"), ("a", 1), ("b", 0)])
    classifier["data"] = {"train": [parquet(tmp_path, [0, 1, 2, -1]), numbered]}
    with pytest.raises(InputError, match=r"List the numbers in task\.labels"):
        task_of(classifier)
    summary = orchestrator.run(classifier, {"task.labels": [0, 1, 2], "train.steps": 1})
    assert summary["data"]["train"]["examples"] == 5


def test_a_split_with_no_labels_is_refused_as_that(classifier, tmp_path):
    classifier["data"] = {"train": parquet(tmp_path, [-1, -1])}
    with pytest.raises(InputError, match="its ClassLabel column has -1"):
        orchestrator.run(classifier)
