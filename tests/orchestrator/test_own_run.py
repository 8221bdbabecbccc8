"""A run's settings, inputs and identity are its own, wherever it lies and whatever else changes."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.inference import evaluate_run
from orchestrator.run_folder import RunFolder
from orchestrator.training.options import Training
from pipelines.errors import InputError
from tests.support import (
    assert_same_weights,
    contents_of,
    flip_a_bit,
    folder_of,
    hub,
    mlflow_client,
    run_until,
    steps_of,
    write_lines,
)


@pytest.fixture(scope="module")
def calm(make_job):
    orchestrator.run(job := make_job("calm-own"))
    return folder_of(job)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [("seed: 1", "seed: 2", "seed"), ("mask_prob: 0.15", "mask_prob: 0.2", "task.mask_prob")],
)
def test_an_edit_of_the_runs_own_job_is_refused_by_key(job, old, new, key):
    run_until(8, job)
    edit(file := folder_of(job) / "job.yaml", old, new)
    with pytest.raises(InputError, match=f"{key}: it is"):
        orchestrator.run(file)
    edit(file, new, old)
    edit(file, "steps: 12", "steps: 14")
    assert orchestrator.run(file)["steps"] == 14


def test_an_edit_of_a_finished_runs_job_does_not_change_its_evaluation(job):
    loss = orchestrator.run(job)["metrics"]["valid/loss"]
    edit(folder_of(job) / "job.yaml", "mask_prob: 0.15", "mask_prob: 0.5")
    assert evaluate_run(folder_of(job), None)["valid/loss"] == pytest.approx(loss)


def test_a_later_default_does_not_change_a_run_but_a_removed_key_is_refused(calm, job, monkeypatch):
    run_until(8, job)
    with monkeypatch.context() as later_release:
        later_release.setattr(Training.model_fields["weight_decay"], "default", 0.5)
        later_release.setattr("orchestrator.models.blueprint.Blueprint.default_lr", 1e-5)
        rebuild_the_spec()
        orchestrator.run(job)
        orchestrator.run(fresh := job | {"name": f"{job['name']}-fresh"}, ["train.steps=1"])
    rebuild_the_spec()
    assert RunFolder(folder_of(fresh)).settings()["train.weight_decay"] == 0.5
    assert_same_weights(folder_of(job), calm)

    run_until(8, job := job | {"name": f"{job['name']}-given"}, ["train.clip=2"])
    with pytest.raises(InputError, match=r"train\.clip: it is 1\.0, but this run has 2"):
        orchestrator.run(job)


def rebuild_the_spec():
    from orchestrator.spec import Job

    Training.model_rebuild(force=True)
    Job.model_rebuild(force=True)


@pytest.mark.parametrize("step", [8, 13], ids=["stopped", "finished"])
def test_a_copy_leaves_the_original_alone_and_has_its_own_mlflow_run(job, output, step):
    first = run_until(step, job) if step < 13 else orchestrator.run(job)
    original = contents_of(folder_of(job))
    copy = shutil.copytree(folder_of(job), output / f"{job['name']}-copy")
    summary = orchestrator.run(copy / "job.yaml", ["train.steps=20"])
    assert contents_of(folder_of(job)) == original
    assert [step for step, _ in steps_of(copy)] == list(range(1, 21))
    client = mlflow_client(output)
    for run, last in ((first, min(step - 1, 12)), (summary, 20)):
        history = client.get_metric_history(run["mlflow_run_id"], "train/loss")
        assert history[0].step == 1 and history[-1].step <= last
    assert orchestrator.run(job)["mlflow_run_id"] == first["mlflow_run_id"]


def test_a_moved_run_keeps_its_mlflow_run_and_a_copy_made_before_does_not_share_it(
    calm, job, output
):
    first = run_until(8, job)
    copy = shutil.copytree(folder_of(job), output / f"{job['name']}-copy")
    moved = folder_of(job).rename(output / f"{job['name']}-moved")
    assert orchestrator.run(moved / "job.yaml")["mlflow_run_id"] == first["mlflow_run_id"]
    assert orchestrator.run(copy / "job.yaml")["mlflow_run_id"] != first["mlflow_run_id"]
    assert not folder_of(job).exists()
    assert_same_weights(moved, calm)
    assert_same_weights(copy, calm)


def test_a_whole_project_can_move(calm, job, files, tmp_path, monkeypatch):
    shutil.copytree(files, project := tmp_path / "project")
    job = json.loads(json.dumps(job).replace(str(files), str(project)))
    first = run_until(8, job | {"output": project / "runs"})
    moved = project.rename(tmp_path / "moved")
    run = moved / "runs" / job["name"]
    monkeypatch.chdir(run)
    assert orchestrator.run("job.yaml")["mlflow_run_id"] == first["mlflow_run_id"]
    assert not project.exists()
    assert_same_weights(run, calm)


def test_a_copy_of_a_study_has_its_own_mlflow_runs(study, output):
    study["stages"] = study["stages"][:1]
    first = orchestrator.run(study)
    shutil.copytree(folder_of(study), folder_of(copy := study | {"name": "study-copy"}))
    second = orchestrator.run(copy, ["train.steps=14"])
    assert first["mlflow_run_id"] != second["mlflow_run_id"]
    assert first["runs"]["pretrain"]["mlflow_run_id"] != second["runs"]["pretrain"]["mlflow_run_id"]
    assert orchestrator.run(study) == first


def test_kept_checkpoints_stay_until_the_job_says_otherwise(job):
    checkpoints = RunFolder(folder_of(job)).checkpoints
    orchestrator.run(job, ["train.keep_steps=[3]", "train.keep_checkpoints=4"])
    orchestrator.run(job, ["train.steps=25"])
    assert checkpoints.steps() == [3, 12, 15, 20, 25]
    orchestrator.run(job, ["train.steps=26", "train.keep_steps=[]", "train.keep_checkpoints=1"])
    assert checkpoints.steps() == [26]


@pytest.mark.parametrize("key", ["model.pretrained", "tokenizer"])
@pytest.mark.parametrize("change", ["extended", "deleted"])
def test_a_child_needs_its_parent_no_longer(job, monkeypatch, output, key, change):
    monkeypatch.chdir(output.parent)
    orchestrator.run(parent := job | {"name": f"{job['name']}-parent"})
    child = {key: f"{output.name}/{parent['name']}"}
    if key == "model.pretrained":
        child |= {"tokenizer": None}
    orchestrator.run(calm := job | {"name": f"{job['name']}-calm"}, child)
    run_until(8, job, child)
    if change == "extended":
        orchestrator.run(parent, ["train.steps=20"])
    else:
        shutil.rmtree(folder_of(parent))
    orchestrator.run(job, child)
    assert (
        contents_of(folder_of(job) / "model").keys()
        == contents_of(folder_of(calm) / "model").keys()
    )
    assert_same_weights(folder_of(job), folder_of(calm))

    branch = {"name": f"{job['name']}-branch", "branch": {"run": str(folder_of(job)), "step": 5}}
    orchestrator.run(folder_of(job) / "job.yaml", branch)
    assert_same_weights(output / branch["name"], folder_of(calm))


def test_a_run_pins_its_hub_commit_and_then_needs_no_hub(classifier, monkeypatch):
    from huggingface_hub import snapshot_download

    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    commit = Path(snapshot_download(name, allow_patterns="config.json")).name
    classifier |= {"model": {"pretrained": name}, "tokenizer": None, "batch": {"examples": 2}}
    classifier["train"] = {"steps": 2, "checkpoint_every": 1, "keep_checkpoints": 1}
    classifier["data"] = classifier["data"] | {"valid": None}
    run_until(2, classifier, ["model.revision=main"])
    assert RunFolder(folder_of(classifier)).settings()["model.revision"] == commit

    def no_hub(*arguments, **keywords):
        raise AssertionError("The hub was asked.")

    monkeypatch.setattr("orchestrator.hub.snapshot", no_hub)
    for overrides in ([], ["model.revision=main"], [f"model.revision='{commit}'"]):
        assert orchestrator.run(classifier, overrides)["status"] == "finished"


def test_a_revision_of_a_folder_is_refused(job, calm):
    with pytest.raises(InputError, match=r"model\.revision: only a model on the hub"):
        orchestrator.run(job, {"model": {"pretrained": calm, "revision": "main"}})


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (".", shutil.rmtree),
        ("model.safetensors", flip_a_bit),
        ("model.safetensors", Path.unlink),
        ("tokenizer.json", lambda path: path.write_text('{"ver')),
        ("MLmodel", Path.unlink),
    ],
)
def test_a_damaged_model_is_exported_again(job, capsys, name, damage):
    first = orchestrator.run(job)
    exported = contents_of(model := folder_of(job) / "model")
    damage(model / name)
    assert orchestrator.run(job)["metrics"]["valid/loss"] == first["metrics"]["valid/loss"]
    assert "the model is exported again" in capsys.readouterr().err
    assert contents_of(model) == exported


def test_an_edited_model_card_and_config_are_left_alone(job):
    orchestrator.run(job)
    write_lines(folder_of(job) / "model" / "README.md", ["Mine."])
    edit(folder_of(job) / "model" / "config.json", '"use_cache": true', '"use_cache": false')
    edited = contents_of(folder_of(job))
    orchestrator.run(job)
    assert contents_of(folder_of(job)) == edited


@pytest.mark.parametrize("schedule", ["wsd", "cosine", "constant"])
def test_a_run_may_be_shortened_while_its_rates_stay_the_same(job, schedule):
    job["train"] |= {"schedule": schedule, "warmup_steps": 20 if schedule == "cosine" else 2}
    orchestrator.run(straight := job | {"name": f"{job['name']}-straight"}, ["train.steps=25"])
    run_until(12, job, ["train.steps=40000"])
    with pytest.raises(
        InputError, match=r"train\.steps: .* at step 10.* Give (\d+) or more"
    ) as error:
        orchestrator.run(job, ["train.steps=9"])
    fewest = int(error.value.args[0].split("Give ")[1].split()[0])
    copy = shutil.copytree(folder_of(job), folder_of(job).with_name(f"{job['name']}-copy"))
    with pytest.raises(InputError, match=r"train\.steps"):
        orchestrator.run(copy / "job.yaml", {"train.steps": fewest - 1})
    assert orchestrator.run(copy / "job.yaml", {"train.steps": fewest})["steps"] == fewest
    assert [row["lr"] for _, row in steps_of(copy)[:10]] == [
        row["lr"] for _, row in steps_of(folder_of(job))[:10]
    ]

    orchestrator.run(job, ["train.steps=25"])
    assert_same_weights(folder_of(job), folder_of(straight))


def test_a_mistyped_extension_can_be_taken_back(job):
    first = orchestrator.run(job)
    run_until(14, job, ["train.steps=40000"])
    assert orchestrator.run(job)["metrics"]["valid/loss"] == first["metrics"]["valid/loss"]


def test_an_edit_of_a_module_that_the_task_imports_is_refused(answers):
    task = answers.with_suffix(".py")
    task.write_text(f"import own_settings_of_answers\n{task.read_text()}")
    module = write_lines(task.with_name("own_settings_of_answers.py"), ["SIZE = 1"])
    orchestrator.run(answers, ["train.steps=1"])
    write_lines(module, ["SIZE = 2"])
    with pytest.raises(InputError, match="the modules that it imports are not"):
        orchestrator.run(answers, ["train.steps=2"])
    write_lines(module, ["SIZE = 1"])
    assert orchestrator.run(answers, ["train.steps=2"])["steps"] == 2


def test_a_stage_runs_anew_when_its_parent_has_been_replaced(study):
    study["stages"][1].pop("sweep")
    assert list(orchestrator.run(study)["runs"]) == ["pretrain", "tune"]
    shutil.rmtree(folder_of(study) / "pretrain" / "model")
    assert list(orchestrator.run(study)["runs"]) == ["pretrain", "tune"]
    shutil.rmtree(folder_of(study) / "pretrain")
    summary = orchestrator.run(study, ["stages.pretrain.model.config.hidden_size=16"])
    assert list(summary["runs"]) == ["pretrain", "tune~2"]
    config = json.loads((folder_of(study) / "tune~2" / "model" / "config.json").read_text())
    assert config["hidden_size"] == 16


def test_a_checkpoint_whose_folder_is_gone_is_named_and_a_finished_run_not_retrained(job, capsys):
    run_until(12, job)
    shutil.rmtree(folder_of(job) / "checkpoints" / "step-00000010")
    orchestrator.run(job)
    assert "the checkpoint of step 10 is passed over" in capsys.readouterr().err
    shutil.rmtree(folder_of(job) / "checkpoints" / "step-00000012")
    with pytest.raises(InputError, match="cannot be extended") as refused:
        orchestrator.run(job, ["train.steps=20"])
    advice = str(refused.value).removesuffix(".").rpartition("name=NEW ")[2]
    assert orchestrator.run(job, [f"name={job['name']}-new", advice])["status"] == "finished"


def test_a_warm_up_that_outlasts_the_run_and_kept_steps_that_cannot_be_are_pointed_out(job, capsys):
    run_until(12, job, ["train.steps=40000", "train.keep_steps=[2]"])
    orchestrator.run(job, ["train.steps=20", "train.keep_steps=[3, 900]"])
    said = capsys.readouterr().err
    assert "the warm-up of 2,000 steps outlasts the run's 20" in said
    for note in ("before 900", "has passed 3,", "no longer lists 2,"):
        assert note in said


def test_evaluating_with_edited_code_says_so(answers, output, capsys):
    orchestrator.run(answers, ["train.steps=1"])
    run = output / answers.parent.name
    evaluate_run(run, None)
    assert "has changed" not in capsys.readouterr().err
    task = answers.with_suffix(".py")
    task.write_text(f"{task.read_text()}\n# edited\n")
    evaluate_run(run, None)
    assert "The code of answers:Answers has changed" in capsys.readouterr().err
