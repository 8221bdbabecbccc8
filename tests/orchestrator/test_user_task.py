import json
import re
import shutil
from contextlib import chdir

import pytest

import orchestrator
from pipelines.errors import InputError
from tests.support import batch_of, hub, lines_of, task_of


def test_the_docs_example_runs_from_beside_its_job(answers, parallel, output, tmp_path, samestep):
    tokenizer = task_of(answers).tokenizer
    names = dict(zip(*(lines_of(parallel / f"train.{s}") for s in ("src", "tgt")), strict=True))
    for example in batch_of(answers):
        asked = example["input_ids"][1 : example["labels"].count(-100)]
        told = tokenizer(names[tokenizer.decode(asked)])["input_ids"][1:]
        assert example["labels"][len(asked) + 1 :] == told

    summary, run = json.loads(samestep("run", answers)), output / tmp_path.name
    assert json.loads(samestep("evaluate", run))["valid/loss"] == summary["metrics"]["valid/loss"]
    assert json.loads(samestep("predict", run, "-", stdin=b"1 2")).keys() == {"completion"}

    moved = shutil.move(tmp_path / "answers.py", tmp_path / "moved.py")
    assert "answers.py does not exist" in samestep("evaluate", run, code=2)
    assert orchestrator.run(answers, {"task.file": moved}) == summary

    shutil.copy(moved, run / "answers.py")
    stored = (run / "job.yaml").read_text()
    (run / "job.yaml").write_text(stored.replace(f"file: {tmp_path}/answers.py", ""))
    assert "lies in a run" in samestep("predict", run, "-", code=2)
    (run / "job.yaml").write_text(stored.replace(str(tmp_path / "answers.py"), "moved.py"))
    with chdir(tmp_path):
        assert "its real, absolute path" in samestep("predict", run, "-", code=2)


def test_an_edit_meets_neither_the_old_shards_nor_the_old_run(answers):
    orchestrator.run(answers, ["train.steps=1"])
    code = answers.with_suffix(".py")
    code.write_text(code.read_text().replace("[-100] * len(asked)", "asked"))
    assert not any(-100 in example["labels"] for example in batch_of(answers))
    with pytest.raises(InputError, match=r"task\.file: its content is not what this run"):
        orchestrator.run(answers, ["train.steps=2"])


def test_an_installed_module_serves_too(causal):
    task = task_of(causal, "task.type=orchestrator.tasks.causal_lm:CausalLM")
    assert task.job.task.max_new_tokens == 64


@pytest.mark.parametrize(
    ("kind", "code", "message"),
    [
        ("answers:Answer", "", "has no task called Answer. Did you mean Answers"),
        ("answer:Answers", "", "Put answer.py beside the job"),
        ("answers.py:Answers", "", "is not module:Class"),
        ("answers:Answers", "1 / 0", r"answers.py, line \d+: ZeroDivisionError"),
        ("answers:Answers", "def (", r"SyntaxError: .*line \d+"),
        ("answers:Bare", "class Bare(CausalLM.__base__): ...", "Bare lacks Options, build, "),
    ],
)
def test_mistakes_are_named(answers, kind, code, message):
    with answers.with_suffix(".py").open("a") as stream:
        stream.write(code)
    with pytest.raises(InputError, match=message):
        task_of(answers, f"task.type={kind}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"length":', '"size":', "AnswerRecipe.encode must return .* `length`"),
        ("return examples", "return examples[1:]", "AnswerRecipe.collate must return"),
        ("[-100] * len(asked)", "[-100] * (len(asked) + 1)", "as many labels as input_ids"),
    ],
)
def test_a_recipe_that_breaks_its_promises_trains_no_step(answers, old, new, message):
    code = answers.with_suffix(".py")
    code.write_text(code.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        orchestrator.run(answers)


def test_gpt2_s_end_of_text_is_no_unknown_token_and_inspect_marks_the_question(answers, samestep):
    tokenizer = f"tokenizer={hub('distilbert/distilgpt2')}"
    assert json.loads(samestep("check", answers, tokenizer, "--json"))["train"]["unknown_rate"] == 0
    assert re.search(r"\(\d\) [a-z]", samestep("inspect", answers))
