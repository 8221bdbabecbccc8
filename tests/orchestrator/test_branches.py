import json
import shutil

import pytest

import orchestrator
from orchestrator.run_folder import RunFolder
from pipelines.errors import InputError
from tests.support import TINY, assert_same_weights, folder_of, run_until, steps_of, write_lines

TRUNK = {"steps": 30, "schedule": "constant", "warmup_steps": 4, "checkpoint_every": 5}


def decisive(run):
    return [(step, row["checksum"], row["loss"], row["lr"]) for step, row in steps_of(run)]


@pytest.fixture(scope="module")
def trunk(make_job):
    job = make_job("trunk") | {"train": TRUNK | {"keep_steps": [13]}}
    job["tokenizer"] = {"train": "wordpiece", "size": 300}
    orchestrator.run(job)
    return job


@pytest.fixture
def branch(trunk, tmp_path):
    return trunk | {"name": tmp_path.name, "branch": {"run": str(folder_of(trunk)), "step": 13}}


@pytest.fixture
def examples(samestep, tmp_path):
    def examples(job, steps, *overrides):
        file = write_lines(tmp_path / "inspected.yaml", [json.dumps(job)])
        batches = (samestep("inspect", file, *overrides, "--step", s, "--json") for s in steps)
        return [example for batch in batches for example in json.loads(batch)["examples"]]

    return examples


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_branched_decay_has_the_bits_of_a_straight_run(job, files, optimizer):
    """With dropout and a mixture, and from a step in a later epoch that is no usual checkpoint."""
    sources = [
        {"path": str(files / f"{n}.txt"), "weight": w} for n, w in (("train", 2), ("valid", 1))
    ]
    job["data"] |= {"train": sources, "valid": None}
    job["train"] = TRUNK | {"optimizer": optimizer}
    decay = {"steps": 27, "schedule": "wsd"}
    branched = {"name": "decay", "branch": {"run": "trunk", "step": 18}, "train": decay}
    orchestrator.run(job | {"stages": [{"name": "trunk"}, branched]})
    straight = job | {"name": f"straight-{optimizer}", "train": job["train"] | decay}
    orchestrator.run(straight)
    assert_same_weights(folder_of(job) / "decay", folder_of(straight))
    assert decisive(folder_of(job) / "decay") == decisive(folder_of(straight))
    assert RunFolder(folder_of(job) / "trunk").checkpoints.steps() == [18, 20, 25, 30]


def test_a_short_branch_decays_from_the_peak_and_outlives_its_parent(branch, trunk, tmp_path):
    parent = shutil.copytree(folder_of(trunk), tmp_path / "parent")
    branch |= {"branch": {"run": str(parent), "step": 25}}
    branch["train"] = TRUNK | {"steps": 29, "schedule": "wsd"}
    run_until(27, branch)
    shutil.rmtree(parent)
    orchestrator.run(branch)
    steps = decisive(folder_of(branch))
    assert [lr / 3e-3 for *_, lr in steps[24:]] == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert [row[:2] for row in steps] == [row[:2] for row in decisive(folder_of(trunk))[:29]]


def test_with_another_batch_size_no_example_is_lost_or_repeated(branch, trunk, examples):
    assert examples(branch, [14, 15], "batch.tokens=1024") == examples(trunk, range(14, 18))


def test_in_a_new_mixture_a_known_source_goes_on_and_a_new_one_starts(
    branch, trunk, files, examples, samestep, tmp_path
):
    new = write_lines(tmp_path / "new.txt", ["z z z z z z"] * 50)
    sources = [{"path": str(path), "weight": 1} for path in (new, files / "train.txt")]
    branch["data"] = trunk["data"] | {"train": sources}
    mixed, expected = examples(branch, [14, 15]), examples(trunk, [14])
    assert [example for example in mixed if example in expected] == expected
    summary = orchestrator.run(branch)
    assert summary["metrics"]["train/tokens/new"] == pytest.approx(17 * 256, abs=8)


def test_with_another_length_a_branch_goes_on_at_the_same_share_of_its_epoch(branch, trunk):
    orchestrator.run(branch, ["data.max_length=64", "train.steps=14"])
    old, new = (RunFolder(folder_of(job)).record().order for job in (trunk, branch))
    reached = [(13 * 512 + one["shifts"][0]) / one["streams"][0]["round"] for one in (old, new)]
    assert old["streams"][0]["round"] != new["streams"][0]["round"]
    assert reached[1] == pytest.approx(reached[0], abs=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("branch.step=12", "has no checkpoint of step 12; it has 13, 20, 25, 30"),
        ("branch.run=/no/run", "branch.run: /no/run is not a run"),
        ("model.config.hidden_size=64", "model.config.hidden_size: a branch keeps that"),
        ("train.optimizer=muon", "train.optimizer: a branch keeps that"),
        ("tokenizer.size=200", "tokenizer: a branch keeps that"),
        ("train.epochs=0.1", "train.epochs: they end at step"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(branch, override, message):
    with pytest.raises(InputError, match=message):
        orchestrator.run(branch, [override])


@pytest.mark.parametrize("positions", [None, 32, 64])
def test_a_rotary_model_grows_to_a_branchs_length(causal, positions):
    causal["model"]["config"]["max_position_embeddings"] = 32
    orchestrator.run(causal)
    branch = {"name": f"{causal['name']}-long", "branch": {"run": folder_of(causal), "step": 10}}
    branch |= {"data.max_length": 64}
    config = TINY | ({"max_position_embeddings": positions} if positions else {})
    summary = orchestrator.run(causal, branch | {"model.config": config})
    exported = json.loads((folder_of(causal | branch) / "model" / "config.json").read_text())
    assert summary["data"]["train"]["length_max"] == 64 <= exported["max_position_embeddings"]


def test_learned_positions_that_were_sized_to_fit_stay_in_a_branch(job):
    job["batch"] = {"tokens": 1024}
    orchestrator.run(job, ["data.max_length=600"])
    branch = {"branch": {"run": folder_of(job), "step": 10}}
    for length in (600, 32):
        name = f"{job['name']}-{length}"
        assert orchestrator.run(job, branch | {"name": name, "data.max_length": length})["steps"]
    longer = branch | {"name": f"{job['name']}-longer", "data.max_length": 700}
    with pytest.raises(InputError, match="beyond the model's 600 positions"):
        orchestrator.run(job, longer)
    with pytest.raises(InputError, match="max_position_embeddings: a branch keeps"):
        orchestrator.run(job, longer | {"model.config.max_position_embeddings": 700})


def test_a_branch_in_a_study_takes_the_positions_of_a_trunk_that_is_yet_to_run(job):
    trunk = {"name": "trunk", "data": {"max_length": 600}, "batch": {"tokens": 1024}}
    short = {"name": "short", "branch": {"run": "trunk", "step": 10}, "data": {"max_length": 32}}
    assert orchestrator.run(job | {"stages": [trunk, short]})["status"] == "finished"
