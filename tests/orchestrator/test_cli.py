import json
import re

import pyarrow as pa
import pytest
import transformers

import orchestrator
from pipelines.feed import checksum
from tests.support import steps_of, write_lines


@pytest.fixture
def job_file(job, tmp_path):
    return write_lines(tmp_path / "job.yaml", [json.dumps(job)])


@pytest.fixture(scope="module")
def run(make_job, output):
    orchestrator.run(make_job("for-commands"))
    return output / "for-commands"


def test_check_writes_nothing_and_agrees_with_prepare(samestep, job_file, tmp_path):
    overrides = [f"output={tmp_path}/runs", "tokenizer={train: wordpiece, size: 300}"]
    sampled = json.loads(samestep("check", job_file, *overrides, "--json"))
    assert list(tmp_path.iterdir()) == [job_file]
    assert json.loads(samestep("prepare", job_file, *overrides, "--json")) == sampled
    table = samestep("prepare", job_file, *overrides).splitlines()
    assert table[1].split() == ["records", "70", "40"]


@pytest.mark.parametrize("command", ["check", "run", "prepare", "inspect"])
@pytest.mark.parametrize(
    "override",
    ["train.stpes=1", "model.config.hiden_size=8", "data.valid=/no/such.txt", "batch.tokens=8"],
)
def test_a_mistake_is_one_line_with_exit_code_2(samestep, job_file, job, output, command, override):
    (line,) = samestep(command, job_file, override, "cluster.workers=1", code=2).splitlines()
    assert override.split("=")[0] in line
    assert not (output / job["name"]).exists()


def test_inspect_shows_the_batch_that_the_run_trained_on(samestep, run):
    for step, result in steps_of(run)[::5]:
        examples = json.loads(samestep("inspect", run / "job.yaml", "--step", step, "--json"))[
            "examples"
        ]
        assert examples[0].keys() == {"input_ids", "labels"}
        rows = [{"length": len(example["input_ids"])} | example for example in examples]
        assert checksum(pa.RecordBatch.from_pylist(rows)) == result["checksum"]


def test_inspect_needs_no_earlier_command_and_keeps_text_from_driving_the_terminal(
    samestep, job_file, tmp_path
):
    text = write_lines(tmp_path / "a.txt", ["\x1b[31m red [bold] " * 5])
    words = write_lines(tmp_path / "dict.txt", ["\x1b[31m", "red", "[bold]"])
    shown = samestep(
        "inspect", job_file, f"data.train={text}", f"tokenizer={words}", "--step", 9_000_000
    )
    assert shown.startswith("Step 9000000: ")
    assert r"\x1b[31m red [bold]" in shown
    assert "{<mask> → red}" in shown


def test_evaluate_reproduces_the_runs_metrics_and_takes_other_data(samestep, run, files, tmp_path):
    summary = json.loads((run / "summary.json").read_text())["metrics"]
    metrics = json.loads(samestep("evaluate", run))
    assert metrics == pytest.approx(
        {name: summary[name] for name in ("valid/loss", "valid/accuracy")}
    )
    rows = [
        json.dumps({"body": line}) for line in (files / "valid.txt").read_text("utf-8").splitlines()
    ]
    source = f"{{path: {write_lines(tmp_path / 'a.jsonl', rows)}, text: body}}"
    assert json.loads(samestep("evaluate", run, source)) == metrics
    assert json.loads(samestep("evaluate", run, files / "train.txt")) != metrics
    assert "is not a run" in samestep("evaluate", tmp_path, code=2)


def test_predict_gives_a_line_for_each_record_and_the_stock_pipelines_fills(samestep, run):
    lines = ["The [MASK] of a [MASK].", "", "No mask.", "word " * 100 + "[MASK]"]
    printed = samestep("predict", run, "-", stdin="\r\n".join(lines).encode("utf-8-sig"))
    fills = [json.loads(line)["fills"] for line in printed.splitlines()]
    assert list(map(len, fills)) == [2, 0, 0, 1]
    stock = transformers.pipeline("fill-mask", str(run / "model"), device="cpu")(lines[0])
    for ours, theirs in zip(fills[0], stock, strict=True):
        assert [fill["token"] for fill in ours] == [fill["token_str"] for fill in theirs]
        assert [fill["score"] for fill in ours] == pytest.approx(
            [fill["score"] for fill in theirs], rel=1e-4
        )


def test_ui_without_runs_says_so(samestep, tmp_path):
    assert "holds no mlflow.db" in samestep("ui", tmp_path, code=2)


def test_inspect_marks_masks_and_targets_in_colour_on_a_terminal(samestep, job_file, monkeypatch):
    plain = samestep("inspect", job_file)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = samestep("inspect", job_file)
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == plain
    assert coloured.count("{\x1b[1;35m") == coloured.count("→ \x1b[1;32m") == plain.count("→") > 0
