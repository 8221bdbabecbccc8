import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator.inference import predict
from tests.support import (
    TINY,
    assert_same_weights,
    case,
    folder_of,
    run_until,
    task_of,
    write_lines,
)

CPU = torch.device("cpu")
TEXTS = ["the cat", "a much longer text than that one was", "so"]


def run_case(name, tmp_path, output):
    folder = case(name, tmp_path)
    with chdir(folder):
        orchestrator.run("job.yaml", {"output": str(output), "name": name})
    return output / name


def assert_stock_classifies_a_batch_as_we_do(run, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    expected = stock(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1)
    rows = predict(run, str(write_lines(tmp_path / "texts.txt", TEXTS)))
    ours = torch.tensor([list(row["scores"].values()) for row in rows])
    torch.testing.assert_close(ours, expected.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["output-attentions-export", "ner-checkpoint", "decoder-classifier-no-pad"]
)
def test_a_published_model_becomes_a_classifier_that_stock_transformers_runs(
    name, tmp_path, output
):
    run = run_case(name, tmp_path, output)
    assert_stock_classifies_a_batch_as_we_do(run, tmp_path)


@pytest.mark.parametrize("pad", [None, -1, 3, 57])
def test_a_decoder_classifies_by_the_padding_token_of_its_tokenizer(
    classifier, published, tmp_path, pad
):
    small = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    job = classifier | published("GPT2LMHeadModel", small, pad_token_id=pad)
    orchestrator.run(job, ["train.steps=1"])
    assert_stock_classifies_a_batch_as_we_do(Path(str(folder_of(job))), tmp_path)


def test_a_model_that_reads_its_padding_is_given_none(classifier):
    config = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32}
    task = task_of(classifier | {"model": {"architecture": "xlnet", "config": config}})
    model, notes = task.build(CPU)
    assert "reads its padding" in notes[0]
    assert model.padding_in(torch.tensor([9, 8, 8, 7]).numpy()) == 0


@pytest.mark.parametrize("labels", [3, 9])  # as many as the task has, and not
def test_a_tagger_s_head_is_replaced_and_its_encoder_kept(classifier, published, labels):
    start = published("BertForTokenClassification", TINY | {"num_labels": labels})
    stored = load_file(Path(start["model"]["pretrained"]) / "model.safetensors")
    torch.manual_seed(1)
    model, notes = task_of(classifier | start).build(CPU)
    assert "a BertForTokenClassification, is replaced" in notes[0]
    ours = model.stock.state_dict()
    assert not torch.equal(ours["classifier.weight"], stored["classifier.weight"][:3])
    assert all(torch.equal(ours[name], stored[name]) for name in stored if "bert." in name)


def test_a_tokenizer_with_added_tokens_trains(tmp_path, output):
    run = run_case("tokenizer-over-embedding", tmp_path, output)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    stock = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert stock(torch.tensor([[len(tokenizer) - 1]])).logits.shape[2] == len(tokenizer)


@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_new_embeddings_leave_the_logits_of_the_old_tokens(job, causal, published, class_name):
    start = published(class_name, TINY | {"vocab_size": 397})
    before = getattr(transformers, class_name).from_pretrained(start["model"]["pretrained"])
    blueprint = task_of((causal if "Causal" in class_name else job) | start).blueprint
    grown, notes = blueprint.build()
    ids = torch.tensor([[5, 6, 396]])
    logits = grown(ids).logits
    torch.testing.assert_close(logits[:, :, :397], before(ids).logits)
    torch.testing.assert_close(logits[:, :, 399], before(ids).logits.mean(2))
    assert len(list(grown.parameters())) == len(list(blueprint.meta_model().parameters()))
    assert "397 embeddings grow" in notes[0]


@pytest.mark.parametrize(
    "stored",
    [
        {"return_dict": False},
        {"output_hidden_states": True, "output_attentions": True},
        {"chunk_size_feed_forward": 7},
        {"attn_implementation": "flash_attention_2", "gradient_checkpointing": True},
        {"dtype": "float16", "max_length": 20, "num_beams": 4},
    ],
    ids=lambda stored: next(iter(stored)),
)
def test_stored_keys_that_change_no_weight_do_not_matter(job, published, stored):
    plain = job | published("BertForMaskedLM") | {"name": job["name"] + "-plain"}
    orchestrator.run(plain, ["train.steps=1"])
    orchestrator.run(job | published("BertForMaskedLM", **stored), ["train.steps=1"])
    assert_same_weights(folder_of(job), folder_of(plain))


def test_a_resumed_run_exports_the_same_without_the_first_weights(causal, published):
    """The head differs from the embeddings, though the config ties them, as in T5 v1.1."""
    start = published("LlamaForCausalLM", TINY | {"vocab_size": 398}, tie_word_embeddings=True)
    base = Path(start["model"]["pretrained"])
    generation = {"do_sample": False, "temperature": 0.6, "eos_token_id": [3, 7]}
    (base / "generation_config.json").write_text(json.dumps(generation))
    whole = causal | start | {"name": causal["name"] + "-whole"}
    orchestrator.run(whole)
    run_until(7, causal | start)
    shutil.rmtree(base)
    orchestrator.run(causal | start)

    exports = [Path(str(folder_of(one))) / "model" for one in (causal, whole)]
    assert_same_weights(*(export.parent for export in exports))
    assert "lm_head.weight" in load_file(exports[0] / "model.safetensors")
    for name in ("config.json", "generation_config.json"):
        assert (exports[0] / name).read_text() == (exports[1] / name).read_text()
    stock = transformers.AutoModelForCausalLM.from_pretrained(exports[0])
    assert generation.items() <= stock.generation_config.to_dict().items()


def test_weights_under_old_names_in_a_pickle_load(job, published):
    start = published("BertForMaskedLM")
    file = Path(start["model"]["pretrained"]) / "model.safetensors"
    stored = {
        name.replace("Norm.weight", "Norm.gamma"): one for name, one in load_file(file).items()
    }
    torch.save(stored, file.with_name("pytorch_model.bin"))
    file.unlink()
    blueprint = task_of(job | start).blueprint
    assert blueprint.fresh_tensors() == blueprint.build()[1] == []


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


def resize(file):
    save_file(load_file(file) | {"bert.embeddings.LayerNorm.bias": torch.zeros(5)}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "has no model.safetensors"),
        (truncate, "could not be loaded"),
        (resize, "LayerNorm.bias is [5], and the config makes it [32]"),
        (lambda file: save_file({"other": torch.zeros(1)}, file), "hold no tensor of a BertFor"),
    ],
)
def test_check_finds_weights_that_cannot_be_loaded(
    job, published, samestep, tmp_path, damage, message
):
    start = published("BertForMaskedLM")
    damage(Path(start["model"]["pretrained"]) / "model.safetensors")
    file = write_lines(tmp_path / "job.yaml", [json.dumps(job | start)])
    assert message in " ".join(samestep("check", file, code=2).split())
