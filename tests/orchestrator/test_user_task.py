import json
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest

import orchestrator
from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.submit import pack
from orchestrator.terminal import Terminal
from orchestrator.user_task import code_digest, imports_digest
from pipelines.errors import InputError
from tests.support import batch_of, hub, lines_of, task_of, write_lines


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


def with_helpers(answers, imports, use):
    """Makes the docs' task mask its questions with what the expression `use` gives."""
    code = answers.with_suffix(".py")
    text = code.read_text().replace("[-100] * len(asked)", f"[{use}] * len(asked)")
    code.write_text(f"{imports}\n{text}")


@pytest.mark.parametrize(
    ("file", "imports", "use"),
    [
        ("helpers.py", "from helpers import IGNORED", "IGNORED"),
        ("kit/deep/values.py", "import kit.deep.values", "kit.deep.values.IGNORED"),
        ("pack/values.py", "import pack", "pack.IGNORED"),
        ("helpers.py", "def late():\n    import helpers\n    return helpers", "late().IGNORED"),
        ("kit/a.py", "import importlib", "importlib.import_module(f'kit.{chr(97)}').IGNORED"),
    ],
)
def test_a_module_beside_the_task_is_imported_and_an_edit_of_it_is_seen(
    answers, tmp_path, file, imports, use
):
    write_lines(tmp_path / "pack" / "__init__.py", ["from .values import IGNORED"])
    write_lines(tmp_path / file, ["IGNORED = -100"])
    with_helpers(answers, imports, use)
    before = task_of(answers)
    digest = imports_digest(before)
    assert all(-100 in example["labels"] for example in batch_of(answers))

    write_lines(tmp_path / "unused.py", ["IGNORED = 1"])
    assert imports_digest(task_of(answers)) == digest
    write_lines(tmp_path / file, ["IGNORED = 0x07"])  # of the same size, and maybe the same time
    assert not any(-100 in example["labels"] for example in batch_of(answers))
    assert imports_digest(task_of(answers)) not in (digest, None)
    assert code_digest(task_of(answers)) == code_digest(before)


def test_a_module_on_python_s_path_is_the_user_s_own_too(answers, tmp_path, monkeypatch):
    library = write_lines(tmp_path / "lib" / "elsewhere.py", ["IGNORED = -100"])
    monkeypatch.syspath_prepend(library.parent)
    with_helpers(answers, "import elsewhere", "elsewhere.IGNORED")
    assert all(-100 in example["labels"] for example in batch_of(answers))
    write_lines(library, ["IGNORED = 7"])
    assert not any(-100 in example["labels"] for example in batch_of(answers))


def test_files_named_after_libraries_shadow_none_and_change_no_key(answers, tmp_path):
    for name in ("random.py", "tokenizers/__init__.py", "pipelines/__init__.py", "wandb/log.txt"):
        write_lines(tmp_path / name, ["raise SystemExit"])
    optional = "try:\n    import wandb\nexcept ImportError:\n    pass"
    with_helpers(answers, f"import random, tokenizers\n{optional}", "-100")
    task = task_of(answers)
    recipe = task.recipe(training=True)
    assert imports_digest(task) is None
    assert recipe.key == recipe.encoding | {"code": [code_digest(task)]}


def test_a_recipe_and_a_packed_job_take_their_modules_along(answers, tmp_path, monkeypatch):
    write_lines(tmp_path / "kit" / "values.py", ["IGNORED = -100"])
    imports = ["from .values import IGNORED", "from answers import Answers"]
    write_lines(tmp_path / "kit" / "task.py", imports)
    job = load_job(answers, ["task.type=kit.task:Answers"])
    task = Inputs.sampled(job).task
    recipe = task.recipe(training=True)
    opened = subprocess.run(
        [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer))"],
        input=pickle.dumps(recipe),
        capture_output=True,
    )
    assert opened.stdout.startswith(b"AnswerRecipe("), opened.stderr

    expected = (recipe.key, imports_digest(task))
    pack(job, tmp_path / "packed", Terminal())
    shutil.rmtree(tmp_path / "kit")
    answers.with_suffix(".py").unlink()
    monkeypatch.chdir(tmp_path / "packed")
    there = task_of("job.yaml")
    assert (there.recipe(training=True).key, imports_digest(there)) == expected


def test_a_mistake_in_a_module_is_placed_and_one_in_a_run_is_not_executed(answers, tmp_path):
    write_lines(tmp_path / "old" / "helpers.py", ["", "1 / 0"])
    with_helpers(answers, "import old.helpers", "-100")
    with pytest.raises(InputError, match=r"old/helpers\.py, line 2: ZeroDivisionError"):
        task_of(answers)
    write_lines(tmp_path / "old" / "run.json", ["{}"])
    with pytest.raises(InputError, match="lies in a run"):
        task_of(answers)
