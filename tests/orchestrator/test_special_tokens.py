"""Special tokens that a text spells, against the ids that stock transformers gives."""

import json
from dataclasses import replace

import mlflow
import pytest
import transformers

import orchestrator
from orchestrator.inference import evaluate_run, predict
from orchestrator.job_file import read_mapping
from orchestrator.tasks.causal_lm import CausalLM
from orchestrator.tokenizer import for_data, open_tokenizer
from orchestrator.yaml_text import dump_yaml
from pipelines.errors import InputError
from tests.support import batch_of, case, hub, lines_of, task_of, write_csv, write_lines

CHAT = [{"role": "user", "content": "Who ?"}, {"role": "assistant", "content": "My aunt."}]
PROMPT = "<|im_start|>user who ?<|im_end|>"


@pytest.fixture
def stock(tmp_path, monkeypatch):
    monkeypatch.chdir(case("chat-markers", tmp_path))
    return transformers.AutoTokenizer.from_pretrained("base")


def ids_of(tokenizer, texts):
    return tokenizer.encode(texts).to_arrow().to_pylist()


def examples(*overrides, count):
    batch = batch_of("job.yaml", f"batch.examples={count}", *overrides)
    return sorted(example["input_ids"] for example in batch)


@pytest.mark.parametrize(
    ("name", "marked"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "a<|im_start|>b <|im_end|>\n <repo_name> c"),
        ("google-t5/t5-small", "The <extra_id_0> walks in<extra_id_1>"),
        ("FacebookAI/roberta-base", ""),
        ("google-bert/bert-base-uncased", ""),
        ("distilbert/distilgpt2", ""),
    ],
)
def test_a_hub_tokenizer_gives_its_stock_ids_under_each_choice(name, marked, prose):
    stock = transformers.AutoTokenizer.from_pretrained(hub(name))
    ours = for_data(stock)
    texts = [marked, *prose[:20]]
    assert ids_of(ours, texts) == stock(texts, add_special_tokens=False)["input_ids"]
    assert bool(ours.markers) == bool(marked)

    every = stock.all_special_tokens[:8]
    texts += [" ".join(every), "x".join(every), "a,  " + "  b. ".join(every)]
    expected = stock(texts, add_special_tokens=False)["input_ids"]
    assert ids_of(replace(ours, special_tokens="all"), texts) == expected
    spelled = replace(ours, special_tokens="none").encode(texts).values
    assert set(spelled.tolist()) & set(ours.special_ids) <= {stock.unk_token_id}


def test_a_chat_has_the_ids_of_the_stock_template():
    stock = open_tokenizer(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    text = stock.apply_chat_template(CHAT, tokenize=False)
    assert ids_of(for_data(stock), [text]) == [stock.apply_chat_template(CHAT)["input_ids"]]


def test_a_template_s_own_opening_token_is_kept_once(tmp_path, monkeypatch):
    monkeypatch.chdir(case("bos-on-pieces", tmp_path))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    write_lines(tmp_path / "bos-on-pieces/base/chat_template.jinja", [template])
    stock = transformers.AutoTokenizer.from_pretrained("base")
    write_lines(tmp_path / "a.txt", [stock.apply_chat_template(CHAT, tokenize=False)])
    expected = [*stock.apply_chat_template(CHAT)["input_ids"], stock.eos_token_id]
    assert examples(f"data.train={tmp_path}/a.txt", count=1) == [expected]


def test_each_source_has_its_own_choice_and_its_own_shards(stock, tmp_path):
    text = f"{PROMPT} </s>"
    path = write_lines(tmp_path / "a.txt", [text])
    as_text = stock(" </s>", split_special_tokens=True)["input_ids"]
    expected = {
        "markers": stock(PROMPT)["input_ids"] + as_text,
        "all": stock(text)["input_ids"],
        "none": stock(text, split_special_tokens=True)["input_ids"],
    }
    expected = {choice: [*ids, stock.eos_token_id] for choice, ids in expected.items()}
    assert examples(f"data.train={path}", count=1) == [expected["markers"]]
    sources = [f"{{path: {path}, special_tokens: {choice}}}" for choice in expected]
    for source, ids in zip(sources, expected.values(), strict=True):
        assert examples(f"data.train={source}", count=1) == [ids]
    assert examples(f"data.train=[{', '.join(sources)}]", count=3) == sorted(expected.values())


def test_a_user_s_own_recipe_follows_its_source(stock, answers, tmp_path):
    table = write_csv(tmp_path / "a.csv", [("text", "answer"), (PROMPT, "yes")])
    job = [f"tokenizer={tmp_path}/chat-markers/base", "data.valid=null", "data.max_length=64"]
    marker = stock.convert_tokens_to_ids("<|im_start|>")
    for choice, count in (("markers", 1), ("none", 0)):
        source = f"data.train={{path: {table}, special_tokens: {choice}}}"
        (example,) = batch_of(answers, *job, source, "batch={examples: 1}")
        assert example["input_ids"].count(marker) == count


@pytest.mark.parametrize("choice", ["markers", "none"])
def test_evaluation_and_predictions_read_text_as_training_did(
    stock, tmp_path, output, monkeypatch, choice
):
    source = {"path": "train.jsonl", "special_tokens": choice}
    settings = {"output": output, "name": tmp_path.name, "task.max_new_tokens": 1}
    summary = orchestrator.run("job.yaml", settings | {"data": {"train": source, "valid": source}})
    run = output / tmp_path.name
    copy = write_lines(tmp_path / "copy.jsonl", lines_of("train.jsonl"))
    loss = evaluate_run(run, str(copy))["valid/loss"]
    assert loss == pytest.approx(summary["metrics"]["valid/loss"])

    prompts = []
    make_prompt = CausalLM._prompt

    def watched(task, ids, room):
        prompts.append(ids)
        return make_prompt(task, ids, room)

    monkeypatch.setattr(CausalLM, "_prompt", watched)
    list(predict(run, str(write_lines(tmp_path / "a.txt", [PROMPT]))))
    mlflow.pyfunc.load_model(str(run / "model")).predict([PROMPT])
    assert prompts == [stock(PROMPT, split_special_tokens=choice == "none")["input_ids"]] * 2

    manifest = read_mapping(run / "model" / "MLmodel")
    del manifest["flavors"]["samestep"]["job"]["data"]["train"]["special_tokens"]
    (run / "model" / "MLmodel").write_text(dump_yaml(manifest))
    mlflow.pyfunc.load_model(str(run / "model")).predict([PROMPT])
    assert prompts[-1] == stock(PROMPT, split_special_tokens=True)["input_ids"]


def test_an_export_that_no_longer_closes_a_text_keeps_its_markers(causal, tmp_path):
    stock = open_tokenizer(causal["tokenizer"])
    stock.add_special_tokens({"extra_special_tokens": ["<|user|>"]})
    stock.chat_template = "<|user|>{{ messages[0].content }}{{ sep_token }}"
    stock.save_pretrained(tmp_path / "tokenizer")
    task = task_of(causal | {"tokenizer": str(tmp_path / "tokenizer")})
    task.export_outline(tmp_path / "model")
    exported = open_tokenizer(str(tmp_path / "model"))
    assert exported.chat_template == stock.chat_template
    expected = tuple(stock.convert_tokens_to_ids(["[SEP]", "<|user|>"]))
    assert for_data(exported).markers == task.vocabulary.markers == expected


def test_a_prompt_refuses_a_record_that_spells_a_second_mask(prompt, tmp_path):
    rows = [json.dumps({"text": text, "label": "bad"}) for text in ("a", "a [MASK]")]
    source = {"path": str(write_lines(tmp_path / "a.jsonl", rows)), "special_tokens": "all"}
    with pytest.raises(InputError, match="line 2: it holds the mask token"):
        batch_of(prompt | {"data": {"train": source}})
    assert batch_of(prompt | {"data": {"train": source | {"special_tokens": "none"}}})
