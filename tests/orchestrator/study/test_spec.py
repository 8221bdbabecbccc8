"""From a study's file to each run's job. No data is read."""

import pytest

from orchestrator.spec import Job
from orchestrator.study.spec import load
from pipelines.errors import InputError

STUDY = """\
task: {type: masked_lm, mask_prob: 0.3}
data: {train: {path: corpus.jsonl, text: body}, max_length: 64}
tokenizer: {train: wordpiece}
model: {architecture: bert, config: {hidden_size: 64}}
train: {steps: 100, lr: 1e-3}
batch: {tokens: 512}
stages:
  - {name: pretrain, train: {schedule: constant}, model: {config: {num_hidden_layers: 1}}}
  - name: tune
    task: classification
    model: {pretrained: pretrain}
    data: {train: {path: train.tsv}}
    batch: {examples: 8}
    train: {epochs: 2}
    sweep: {seed: [1, 2], train: {lr: [1e-4, 3e-4]}}
  - {name: decay, branch: {run: pretrain, step: 70}, train: {schedule: wsd}}
"""


@pytest.fixture
def jobs(tmp_path):
    def jobs(*overrides):
        (path := tmp_path / "s.yaml").write_text(STUDY)
        study = load(path, [f"output={tmp_path}", *overrides])
        return {job.name.removeprefix("s/"): job for _, job in study.outlines}

    return jobs


def test_a_stage_inherits_deeply_what_its_own_keys_do_not_rule_out(jobs, tmp_path):
    runs = jobs()
    assert list(runs) == [
        "pretrain",
        *(f"tune/seed={seed},train.lr={lr}" for seed in (1, 2) for lr in (0.0001, 0.0003)),
        "decay",
    ]
    pretrain, tune = runs["pretrain"], runs["tune/seed=2,train.lr=0.0003"]
    assert pretrain.model.config == {"hidden_size": 64, "num_hidden_layers": 1}
    assert (pretrain.task.mask_prob, pretrain.train.lr) == (0.3, 1e-3)
    assert (tune.seed, tune.train.lr, tune.data.max_length) == (2, 3e-4, 64)
    assert (tune.train.steps, tune.train.epochs, tune.step_size) == (None, 2, (8, "examples"))
    assert (tune.tokenizer, tune.model.config, tune.data.train[0].text) == (None, {}, None)
    assert tune.model.pretrained == f"{tmp_path}/s/pretrain/model"


def test_a_stage_can_drop_what_it_would_inherit_of_a_model(jobs):
    unset = jobs("stages.pretrain.model.config={hidden_size: null}")["pretrain"]
    other = jobs("stages.pretrain.model.architecture=roberta")["pretrain"]
    assert (unset.model.config, other.model.config) == ({}, {"num_hidden_layers": 1})


def test_a_branch_has_its_parents_keys_and_makes_it_keep_the_step(jobs):
    runs = jobs()
    assert runs["decay"].model == runs["pretrain"].model
    assert runs["decay"].branch.run == runs["pretrain"].folder
    assert (runs["pretrain"].train.keep_steps, runs["decay"].train.keep_steps) == ((70,), ())


def test_an_override_holds_for_every_run_or_for_the_stage_that_it_names(jobs):
    runs = jobs(
        "train.steps=80", "train.lr=0.5", "stages.tune.sweep.seed=[7]", "stages.decay.seed=3"
    )
    assert {(job.train.steps, job.train.lr) for job in runs.values()} == {(80, 0.5)}
    assert {name: job.seed for name, job in runs.items()} == {
        "pretrain": 1,
        "tune/seed=7": 7,
        "decay": 3,
    }


def test_a_sweep_works_on_a_plain_job_and_over_any_key(job):
    assert isinstance(load(job | {"sweep": {"seed": [1, 2]}}, ["seed=5"]), Job)
    sources = ["a/x.txt", "b/x.txt", {"path": "../c d.csv", "text": "t"}]
    study = load(job, {"sweep.data.train": sources})
    assert [one.data.train[0].text for _, one in study.outlines] == [None, None, "t"]
    names = [point.name for point in study.points]
    assert len(set(names)) == 3
    assert all(name.startswith("data.train=") and "/" not in name for name in names)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.decay.trian.lr=1", "s.yaml, decay, trian: unknown key. Did you mean train?"),
        ("stages.tune.sweep.train.rl=[1]", "train.rl=1, train.rl: unknown key"),
        ("stages.tune.sweep.sede=[1]", "tune, sweep, sede: it is no key .* Did you mean seed"),
        ("stages.tune.sweep.seed=3", "sweep, seed: give a list"),
        ("stages.tune.sweep.seed=[]", "sweep, seed: give a list"),
        ("stages.tune.sweep.seed=[1, 1]", "1 is there twice"),
        ("stages.tune.sweep.seed=[1, -1]", "tune/seed=-1,train.lr=0.0001, seed: it must be"),
        (f"stages.tune.sweep.seed={list(range(600))}", "1,202 runs, of at most 1,000"),
        ("stages.tune.sweep=[1]", "tune, sweep: give keys with lists"),
        ("stages.tune.output=elsewhere", "tune, output: it is the whole study's"),
        ("sweep.tracking.uri=[a]", "tracking.uri: it is the whole study's"),
        ("stages.tune.model.pretrained=decay", "the stage decay must come before this one"),
        ("stages.tune.name=Pretrain", "stage 2, name: give it one of its own"),
        ("stages.tune.name=../up", "stage 2, name: give it one of its own"),
        ("stages.tuen.seed=1", "Did you mean tune?"),
        ("stages.decay.train.steps=70", "a branch counts on from branch.step, 70"),
        ("stages=[]", "stages: give a list"),
        ("stages={a: {}}", "stages: give a list"),
        ("name=a/b", "name: it names a folder"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named_by_its_stage_and_key(jobs, override, message):
    with pytest.raises(InputError, match=message):
        jobs(override)
