import json

import pytest
from jsonschema import Draft7Validator

from orchestrator import SCHEMA, reference
from orchestrator.job_file import load_job, overridden, read_mapping
from orchestrator.yaml_text import parse_yaml
from pipelines.errors import InputError
from tests.support import ROOT, aligned

EDITOR = Draft7Validator(json.loads(SCHEMA.read_text("utf-8")))


def as_an_editor_sees(tree):
    return json.loads(json.dumps(tree))


def test_the_reference_and_the_schema_are_current():
    """If not, run `make reference`."""
    assert reference.PAGE.read_text("utf-8") == reference.page()
    assert SCHEMA.read_text("utf-8") == reference.schema()
    Draft7Validator.check_schema(EDITOR.schema)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_the_schema_takes_every_shipped_job(path):
    EDITOR.validate(as_an_editor_sees(read_mapping(path)))


@pytest.mark.parametrize(
    ("override", "is_valid"),
    [
        ("task=causal_lm", True),
        ("task={type: classification, labels: [0, 1]}", True),
        ("data.train=[a.txt, {path: b.csv, text: [x, y], columns: [x, y]}]", True),
        ("data.valid={near: a.txt, far: [{path: b.txt}]}", True),
        ("data.valid=0.1", True),
        ("tokenizer={train: bpe}", True),
        ("cluster.workers=[1, 4]", True),
        ("tracking.register=best", True),
        ("train.lr=null", True),
        ("trian.lr=1", False),
        ("train.optimizer=sgd", False),
        ("train.steps=-1", False),
        ("task.beam=4", False),
        ("task.type=masked", False),
        ("data.train={path: a.txt, wieght: 1}", False),
        ("data.valid=2", False),
        ("tokenizer={size: 100}", False),
        ("cluster.workers=[1, 2, 3]", False),
    ],
)
def test_the_schema_agrees_with_the_spec(job, override, is_valid):
    key, _, value = override.partition("=")
    tree = overridden(job, {key: parse_yaml(value, key)})
    assert EDITOR.is_valid(tree) == is_valid
    if is_valid:
        EDITOR.validate(load_job(tree).to_plain())
    else:
        with pytest.raises(InputError):
            load_job(tree)


@pytest.mark.parametrize(
    "task", ["masked_lm", "causal_lm", "classification", "prompt", "translation"]
)
def test_init_writes_a_job_that_passes_check(
    samestep, task, files, reviews, parallel, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = {"translation": aligned(parallel, "train").values()}.get(task, [reviews / "train.csv"])
    path = tmp_path / samestep("init", task, *data).strip()
    EDITOR.validate(as_an_editor_sees(read_mapping(path)))
    assert SCHEMA.as_uri() in path.read_text().splitlines()[0]
    # These two would start from a model on the hub.
    tiny = ["model={architecture: bert}", f"tokenizer={files / 'tokenizer.json'}"]
    words = "task.verbalizer={bad: a, good: b, $so_so$: c}"
    samestep("check", path, *{"classification": tiny, "prompt": [*tiny, words]}.get(task, []))
    assert "exists already" in samestep("init", task, *data, code=2)


def test_init_keeps_a_strange_name_as_text_and_refuses_bad_data(samestep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / (name := 'a: "{b}" #é\n.txt')).write_text("text\n")
    job = load_job(samestep("init", "masked_lm", name).strip())
    assert job.data.train[0].path == str(tmp_path / name)
    assert "has no labels" in samestep("init", "classification", name, code=2)
    assert "Did you mean masked_lm" in samestep("init", "maskedlm", name, code=2)
