import json
import shutil

import pytest
import sentencepiece

import orchestrator
from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.terminal import Terminal
from orchestrator.tokenizer import for_data, open_tokenizer
from pipelines.errors import InputError
from tests.support import case, folder_of, lines_of, run_until, write_lines


def trained(job):
    return Inputs.of(load_job(job), Terminal()).trained_tokenizers["tokenizer"]


def test_the_weights_of_a_mixture_decide_what_a_tokenizer_learns(job, tmp_path):
    paths = [write_lines(tmp_path / f"{word}.txt", [word] * 50) for word in ("ab", "xy")]
    job["tokenizer"] = {"train": "bpe", "size": 262}
    for weights, word in (((9, 1), "ab"), ((1, 9), "xy")):
        job["data"]["train"] = [
            {"path": str(p), "weight": w} for p, w in zip(paths, weights, strict=True)
        ]
        assert json.loads(trained(job))["model"]["merges"] == [list(word)]


def test_a_damaged_tokenizer_in_the_cache_is_trained_again(job, tmp_path):
    job["tokenizer"] = {"train": "wordpiece", "size": 300}
    job["data"]["cache"] = tmp_path / "cache"
    definition = trained(job)
    (cached,) = (tmp_path / "cache" / "tokenizers").iterdir()
    for damage in (b"", b"{}", b"\xff", definition[:99].encode()):
        cached.write_bytes(damage)
        assert trained(job) == cached.read_text("utf-8") == definition


def test_a_damaged_tokenizer_in_a_run_is_named_with_advice_that_works(job, samestep):
    job["tokenizer"] = {"train": "wordpiece", "size": 300}
    run_until(7, job)
    path = folder_of(job) / "tokenizer.json"
    path.write_text("{")
    with pytest.raises(InputError, match=f"{path} is damaged.* or delete it"):
        orchestrator.run(job)
    path.unlink()
    assert orchestrator.run(job)["status"] == "finished"

    exported = folder_of(job) / "model" / "tokenizer.json"
    exported.write_text("{")
    said = samestep("predict", folder_of(job), "-", code=2)
    assert f"{exported} is damaged" in said
    samestep(*said.rpartition("samestep ")[2].split())
    assert "fills" in samestep("predict", folder_of(job), "-", stdin=b"a")


def test_a_model_with_only_a_sentencepiece_file_trains_on_its_ids(tmp_path, monkeypatch, output):
    monkeypatch.chdir(case("sentencepiece-only", tmp_path))
    orchestrator.run("job.yaml", {"output": output, "name": tmp_path.name})
    texts = lines_of("a.en")
    expected = sentencepiece.SentencePieceProcessor("base/spiece.model").encode(texts)
    lone = tmp_path / "lone"
    lone.mkdir()
    shutil.copyfile("base/spiece.model", lone / "spiece.model")
    for location in (output / tmp_path.name / "model", lone, lone / "spiece.model"):
        ids = for_data(open_tokenizer(str(location))).encode(texts)
        assert ids.to_arrow().to_pylist() == expected


def test_a_sentencepiece_file_that_is_cut_short_is_named(tmp_path):
    base = case("sentencepiece-only", tmp_path) / "base"
    path = base / "spiece.model"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"spiece\.model is not a whole SentencePiece model"):
        open_tokenizer(str(base))
