from pathlib import Path

import pytest

from orchestrator.job_file import load_job, to_yaml
from pipelines.errors import InputError

JOB = """\
task: {type: masked_lm}
data: {train: corpus.txt}
tokenizer: {train: wordpiece}
model: {architecture: bert}
train: {steps: 5, lr: 1e-3}
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "wiki.yaml").write_text(JOB)
    return path


def test_a_job_is_yaml_1_2_and_its_paths_start_at_the_current_folder(path):
    job = load_job(path, ["tracking.experiment=no"])
    assert (job.name, job.train.lr, job.tracking.experiment) == ("wiki", 0.001, "no")
    assert job.data.train[0].path == str(Path.cwd() / "corpus.txt")
    assert job.cache == Path.cwd() / "runs" / ".cache"


def test_a_job_saved_on_windows_is_the_same_job(path):
    clean = load_job(path)
    path.write_bytes(b"\xef\xbb\xbf" + JOB.replace("\n", "\r\n").encode())
    assert load_job(path) == clean


def test_keywords_in_any_case_and_numbers_in_quotes_are_understood(path):
    typed = [
        "task=Masked_LM",
        "model.architecture=BERT",
        "train.optimizer=AdamW",
        "data.overflow=Split",
        "data.valid='0.1'",
        "train.steps='5'",
    ]
    assert load_job(path, typed) == load_job(path, ["data.overflow=split", "data.valid=0.1"])


def test_an_overrides_value_is_yaml(path):
    job = load_job(
        path,
        [
            "data.train=[a.txt, {path: b.jsonl, text: body}]",
            "train.betas=[0.8, 0.9]",
            "data.valid=0.1",
            "train.lr=null",
        ],
    )
    assert [source.text for source in job.data.train] == [None, "body"]
    assert (job.train.betas, job.data.valid, job.train.lr) == ((0.8, 0.9), 0.1, None)
    assert load_job(path, {"train.steps": 7}) == load_job(path, ["train.steps=7"])


def test_an_override_takes_the_place_of_its_alternative(path):
    assert load_job(path, ["train.epochs=2"]).train.steps is None


def test_a_written_job_reads_back_the_same_but_for_a_password(path):
    job = load_job(path, ["data.valid=0.1", "name='007'", "task.whole_word=true"])
    path.write_text(to_yaml(job))
    assert load_job(path) == job
    written = to_yaml(load_job(path, ["tracking.uri=postgresql://me:s3c@ret@db/mlflow"]))
    assert "postgresql://me:***@db/mlflow" in written


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trian.steps=1", "wiki.yaml, trian: unknown key. Did you mean train?"),
        ("train.step=1", "train.step: unknown key. Did you mean steps?"),
        ("task.mask_porb=0.1", "task.mask_porb: unknown key. Did you mean mask_prob?"),
        ("data.train={path: a, txt: b}", "data.train.txt: unknown key. Did you mean text?"),
        ("task.type=maskedlm", "task.type: there is no task maskedlm. Did you mean masked_lm?"),
        ("task.mask_prob=15", "task.mask_prob: it must be less than or equal to 1, not 15."),
        ("task.random_token_prob=0.95", "task.random_token_prob: with leave_unmasked_prob"),
        ("data.valid=2", "data.valid: it must be less than 1"),
        ("tokenizer.size=3", "tokenizer.size: it must be greater"),
        ("train.steps=-1", "train.steps: it must be greater"),
        ("train.steps=true", "train.steps: this key is not a switch"),
        ("train.lr=.nan", "train.lr: it must be a finite number"),
        ("train={steps: 1, epochs: 1}", "train.epochs: give either"),
        ("train=5", "train: expected keys and values"),
        ("batch.tokens=64", "batch.tokens: 64 is below data.max_length, 128"),
        ("batch.micro_tokens=64", "batch.micro_tokens: 64 is below"),
        ("tokenizer=null", "tokenizer: a fresh model needs one"),
        ("model=null", "model: this key is missing"),
        ("name=../up", "name: it names a folder"),
        ("output=gs://bucket", "output: gs:// cannot be used"),
        ("output=s3://key:secret@bucket", "output: give s3://BUCKET/PATH alone"),
        ("output=s3:/bucket", "output: it names no bucket"),
        ("tracking.uri=htp://host", "tracking.uri: give a server"),
        ("cluster.workers=[3, 2]", "cluster.workers: give a number from 0"),
        ("cluster.workers=[0, 2]", "cluster.workers: give a number from 0"),
        ("tracking.uri=localhost:5000", "tracking.uri: give a server"),
        ("steps", "'steps' is not an override"),
        ("data.train=*.txt", "text with {, * or : in it needs quotes"),
        ("data.train.text=body", "data.train has no keys here"),
    ],
)
def test_a_mistake_is_named_by_its_key(path, override, message):
    with pytest.raises(InputError) as refusal:
        load_job(path, [override])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train: {steps: 6}", 'line 6: found duplicate key "train"'),
        ("seed: !!python/object/apply:os.getpid []", "line 6: could not determine a constructor"),
        ("\tseed: 1", "line 6: found character"),
    ],
)
def test_bad_yaml_is_named_by_its_line(path, line, message):
    path.write_text(JOB + line)
    with pytest.raises(InputError, match=message):
        load_job(path)
