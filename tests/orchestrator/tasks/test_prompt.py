import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator.inference import evaluate_run, predict
from pipelines.errors import InputError
from tests.support import (
    assert_same_weights,
    folder_of,
    labelled,
    mlflow_client,
    run_until,
    task_of,
    write_lines,
)


def soft_tokens(job):
    return load_file(folder_of(job) / "model" / "soft_tokens.safetensors")["soft"]


def test_a_moved_run_holds_all_that_predict_needs(prompt, reviews, output, tmp_path):
    summary = orchestrator.run(prompt, ["train.steps=120"])
    params = mlflow_client(output).get_run(summary["mlflow_run_id"]).data.params
    assert json.loads(params["task.verbalizer"])["good"] == ["b", "c"]
    run = shutil.move(folder_of(prompt), tmp_path / "moved")
    rows = labelled(reviews / "valid.csv")
    results = predict(run, str(write_lines(tmp_path / "lines.txt", [text for text, _ in rows])))
    right = [result["label"] == label for result, (_, label) in zip(results, rows, strict=True)]
    assert sum(right) / len(right) == summary["metrics"]["valid/accuracy"] > 0.7
    assert evaluate_run(run, None)["valid/loss"] == pytest.approx(summary["metrics"]["valid/loss"])

    (run / "model" / "soft_tokens.safetensors").unlink()
    with pytest.raises(InputError, match=r"soft_tokens\.safetensors is damaged or missing"):
        evaluate_run(run, None)


def test_with_a_frozen_backbone_only_soft_tokens_learn_and_they_resume_bit_for_bit(prompt):
    prompt["task"]["freeze_backbone"] = True
    orchestrator.run(untrained := prompt | {"name": "untrained"}, ["train.steps=0"])
    orchestrator.run(calm := prompt | {"name": "calm-frozen"})
    run_until(8, prompt)
    orchestrator.run(prompt)
    assert_same_weights(folder_of(prompt), folder_of(untrained))
    assert torch.equal(soft_tokens(prompt), soft_tokens(calm))
    assert (soft_tokens(prompt) != soft_tokens(untrained)).any(1).tolist() == [True] * 3


def test_inspect_shows_soft_tokens_and_the_label(prompt, samestep, tmp_path):
    table = write_lines(tmp_path / "a.csv", ["review,label", "x y,bad"])
    job = write_lines(tmp_path / "job.yaml", [json.dumps(prompt)])
    shown = samestep("inspect", job, f"data.train={table}", "batch.examples=1")
    assert shown.endswith("[CLS] {soft 1} {soft 2} x y it is [MASK] {soft 3} . [SEP] → bad\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.verbalizer.bad=dreadful", r'"dreadful" is \d tokens \(d \+ '),
        ("task.verbalizer.bad=字", '"字" is not in the tokenizer'),
        ("task.verbalizer.bad=B", '"b" is the same token as a word for "bad"'),
        ("task.verbalizer.bad=[]", 'give the label "bad" a word'),
        ("task.verbalizer={0: a, '0': b}", 'the label "0" is there twice'),
        ("task.template='{soft:30} {text} {mask}'", "its fixed parts take 33 tokens"),
        ("task.template='{txet} {mask}'", 'no column is called "txet"; it has id, text, label'),
        ("task.template={text}", "give text in quotes"),
        (
            "task={type: prompt, template: '{text}{mask}', verbalizer: {0: a, 1: b}, "
            "freeze_backbone: true}",
            "nothing would learn",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(prompt, override, message):
    with pytest.raises(InputError, match=message):
        task_of(prompt, override)


def test_a_label_without_a_word_is_refused(prompt):
    with pytest.raises(InputError, match=r"train\.csv, row 302: .* add it to task\.verbalizer"):
        orchestrator.run(prompt, ["task.verbalizer={bad: a, good: b}"])


def test_zero_shot_with_a_random_head_is_refused(prompt, classifier):
    orchestrator.run(headless := classifier | {"name": "headless"})
    prompt |= {"model": {"pretrained": folder_of(headless)}, "tokenizer": None}
    with pytest.raises(InputError, match="its answers would be random"):
        orchestrator.run(prompt, ["train.steps=0"])
    assert orchestrator.run(prompt)["status"] == "finished"


def test_an_override_replaces_the_word_of_a_label_that_yaml_read_as_a_number(prompt):
    task = task_of(prompt, "task.verbalizer={0: a, 1: b}", "task.verbalizer.0=c")
    assert task.options.verbalizer == {"0": ("c",), "1": ("b",)}


def test_a_number_can_fill_a_field(prompt, tmp_path, samestep):
    rows = write_lines(tmp_path / "a.jsonl", ['{"text": "x", "stars": 5, "label": "bad"}'])
    job = write_lines(tmp_path / "job.yaml", [json.dumps(prompt)])
    changes = f"data={{train: {rows}}}", "task.template='{text} {stars} {mask}'"
    assert "[CLS] x 5 [MASK] [SEP]" in samestep("inspect", job, *changes)
