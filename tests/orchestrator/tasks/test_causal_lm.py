import json
import math

import pytest
import torch
import transformers

import orchestrator
from orchestrator.inference import evaluate_run, predict
from pipelines.errors import InputError
from tests.support import (
    assert_same_weights,
    batch_of,
    case,
    folder_of,
    hub,
    lines_of,
    run_until,
    shared,
    task_of,
    write_lines,
)


@torch.no_grad()
def stock_loss(model, documents, length, opening=0):
    """`opening` is the number of a document's first tokens that each of its pieces starts with."""
    room = length - opening
    pieces = [
        ids[:opening] + ids[at : at + room]
        for ids in documents
        for at in range(opening, len(ids), room)
    ]
    rows = [torch.tensor([piece]) for piece in pieces if len(piece) > 1]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    return total / sum(ids.shape[1] - 1 for ids in rows)


@pytest.mark.parametrize(
    ("overflow", "open_every_piece", "expected"),
    [
        ("split", True, ["[CLS] 1 [SEP]", "[CLS] 1 2 0", "[CLS] 2 1 [SEP]"]),
        ("keep_start", True, ["[CLS] 1 [SEP]", "[CLS] 1 2 0"]),
        ("keep_end", True, ["[CLS] 1 [SEP]", "[CLS] 2 1 [SEP]"]),
        ("split", False, ["[CLS] 1 [SEP]", "[CLS] 1 2 0", "2 1 [SEP]"]),
        ("keep_end", False, ["[CLS] 1 [SEP]", "0 2 1 [SEP]"]),
    ],
)
def test_only_a_document_s_real_end_has_the_end_token(
    causal, tmp_path, overflow, open_every_piece, expected
):
    path = write_lines(tmp_path / "a.txt", ["1", "", "1 2 0 2 1", " "])
    causal["data"] = {"train": path, "max_length": 4, "overflow": overflow}
    causal["task"]["open_every_piece"] = open_every_piece
    task, batch = task_of(causal), batch_of(causal, f"batch.examples={len(expected)}")
    assert sorted(task.show(example).plain for example in batch) == sorted(expected)
    assert all(one["labels"] == [-100, *one["input_ids"][1:]] for one in batch)


def test_every_piece_opens_as_the_model_expects_and_each_token_is_a_target_once(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(case("bos-on-pieces", tmp_path))
    stock = transformers.AutoTokenizer.from_pretrained("base")
    documents = stock(lines_of("train.txt"), add_special_tokens=False)["input_ids"]
    targets = [token for ids in documents for token in [*ids, stock.eos_token_id]]
    pieces = sum(math.ceil((len(ids) + 1) / 31) for ids in documents)
    assert pieces > len(documents)
    batch = batch_of("job.yaml", f"batch.examples={pieces}")
    assert {one["input_ids"][0] for one in batch} == {stock.bos_token_id}
    assert sorted(label for one in batch for label in one["labels"][1:]) == sorted(targets)


def test_distilgpt2_has_the_loss_and_the_completions_of_stock_transformers(causal, tmp_path):
    name = hub("distilbert/distilgpt2")
    lines = [*lines_of(shared("wikitext2/valid.txt"))[:12], "One <|endoftext|> too many."]
    path = write_lines(tmp_path / "valid.txt", lines)
    causal |= {"model": {"pretrained": name}, "tokenizer": None, "train": {"steps": 0}}
    causal["data"] = {"train": path, "valid": path, "max_length": 64}
    metrics = orchestrator.run(causal, ["task.max_new_tokens=6"])["metrics"]

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    documents = [[*tokenizer(line)["input_ids"], 50256] for line in lines if line.strip()]
    assert max(map(len, documents)) > 128
    assert metrics["valid/loss"] == pytest.approx(stock_loss(model, documents, 64), abs=1e-5)
    assert metrics["valid/perplexity"] == pytest.approx(math.exp(metrics["valid/loss"]))
    assert "gpt2 runs unpadded" in (folder_of(causal) / "metrics.jsonl").read_text()

    prompts = [
        "The capital of France is",
        "One, two,",
        "",
        "Rain falls on the plain",
        max(lines, key=len),
    ]
    results = predict(folder_of(causal), str(write_lines(tmp_path / "prompts.txt", prompts)))
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([tokenizer(prompt)["input_ids"] or [50256]])
        written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert result == {"completion": tokenizer.decode(written, skip_special_tokens=True)}


def test_a_fresh_model_resumes_bit_for_bit_and_stock_transformers_takes_it(causal, files, samestep):
    config = {"n_embd": 32, "n_layer": 2, "n_head": 2}  # with dropout
    causal |= {
        "model": {"architecture": "gpt2", "config": config},
        "task": {"type": "causal_lm", "max_new_tokens": 5},
    }
    causal["tokenizer"] = {"train": "bpe", "size": 400}
    calm = causal | {"name": causal["name"] + "-calm"}
    loss = orchestrator.run(calm)["metrics"]["valid/loss"]
    assert run_until(8, causal)["status"] == "stopped"
    orchestrator.run(causal)
    assert_same_weights(run := folder_of(causal), folder_of(calm))

    writer = transformers.pipeline("text-generation", str(run / "model"))
    tokenizer = writer.tokenizer
    documents = [
        [*tokenizer(line)["input_ids"], tokenizer.eos_token_id]
        for line in lines_of(files / "valid.txt")
    ]
    assert loss == pytest.approx(stock_loss(writer.model, documents, 32, opening=1), abs=1e-5)
    assert json.loads(samestep("evaluate", run))["valid/loss"] == pytest.approx(loss)

    (stock,) = writer("The value of", max_new_tokens=5, do_sample=False, return_full_text=False)
    printed = samestep("predict", run, "-", stdin=b"The value of\n" + b"a " * 40)
    short, long = map(json.loads, printed.splitlines())
    assert short == {"completion": stock["generated_text"]}
    assert long["truncated"]


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_an_export_keeps_the_tokenizer_that_it_was_trained_with(causal, architecture):
    causal["model"] |= {"architecture": architecture}
    metrics = orchestrator.run(causal, ["train.steps=2", "model.config.num_key_value_heads=1"])[
        "metrics"
    ]
    assert evaluate_run(folder_of(causal), None)["valid/loss"] == pytest.approx(
        metrics["valid/loss"]
    )


def test_an_architecture_whose_export_would_have_other_ids_is_refused(causal):
    with pytest.raises(InputError, match="would load it as a Qwen2Tokenizer"):
        task_of(causal, "model.architecture=qwen2")


def test_two_tokenizers_are_refused(causal, files):
    path = files / "tokenizer.json"
    with pytest.raises(InputError, match="one for each side, but causal_lm takes one"):
        task_of(causal, f"tokenizer={{source: {path}, target: {path}}}")
