"""What is settled before any cluster is asked. tests/end_to_end submits."""

import json
import shutil

import pytest

import orchestrator
from orchestrator.job_file import load_job
from orchestrator.submit import pack
from orchestrator.terminal import Terminal
from pipelines.errors import InputError
from tests.support import batch_of, folder_of, write_lines


@pytest.fixture
def submitted(tmp_path, monkeypatch):
    """As `ray job submit --working-dir` would leave this process."""
    (folder := tmp_path / "working_dir").mkdir()
    monkeypatch.chdir(folder)
    config = {"runtime_env": {"working_dir": "gcs://a.zip"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("output=runs", "output"),
        ("data.cache=cache", "data.cache"),
        ("tracking.uri=sqlite:///my.db", "tracking.uri"),
        ("output=s3://bucket/runs", "tracking.uri"),
    ],
)
def test_what_would_land_in_the_temporary_folder_is_refused(
    job, submitted, samestep, tmp_path, override, key
):
    with pytest.raises(InputError, match=f"^{key}: .*would be lost"):
        orchestrator.run(job, [override])
    if key != "tracking.uri":  # The cluster may have MLFLOW_TRACKING_URI.
        file, address = write_lines(tmp_path / "a.yaml", [json.dumps(job)]), "--address=unused"
        assert samestep("submit", file, override, address, code=2).startswith(f"{key}: ")


def test_a_run_outlives_the_temporary_folder_that_its_inputs_came_in(
    job, files, submitted, samestep, monkeypatch
):
    shutil.copytree(files, submitted, dirs_exist_ok=True)
    relative = {"data.train": "train.*", "data.valid": "valid.txt", "tokenizer": "tokenizer.json"}
    summary = orchestrator.run(job, relative)
    monkeypatch.undo()
    shutil.rmtree(submitted)
    assert orchestrator.run(folder_of(job) / "job.yaml") == orchestrator.run(job) == summary


def test_the_packed_job_gives_the_same_batches_from_its_own_folder(
    translator, tmp_path, monkeypatch
):
    translator["data"]["valid"] = {"near": translator["data"]["valid"]}
    translator["tracking"] = {"uri": "http://me:hunter2@host"}
    expected = batch_of(translator)
    command = pack(load_job(translator), tmp_path, Terminal())
    stored = (tmp_path / "job.yaml").read_text()
    assert "parallel" not in stored
    assert "hunter2" not in stored + command
    monkeypatch.chdir(tmp_path)
    assert batch_of("job.yaml") == expected


def test_large_inputs_and_those_of_the_cluster_keep_their_paths(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("orchestrator.submit.UPLOAD_BYTES", 100)
    pack(load_job(job, ["data.valid=/mnt/of-the-cluster/*.txt"]), tmp_path, Terminal())
    packed = load_job(tmp_path / "job.yaml").data
    assert [source.path for source in packed.sources] == [
        job["data"]["train"],
        "/mnt/of-the-cluster/*.txt",
    ]
    assert "data.train is too large to upload" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.config.hiden_size=8", "Did you mean hidden_size"),
        ("data.train=typo.txt", "typo.txt does not exist"),
        ("seed=1", "--address: give the job server"),
    ],
)
def test_a_mistake_is_found_before_the_cluster_is_asked(job, samestep, tmp_path, override, message):
    file = write_lines(tmp_path / "a.yaml", [json.dumps(job)])
    assert message in samestep("submit", file, override, "--address=127.0.0.1", code=2)
