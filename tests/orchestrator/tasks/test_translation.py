import json
import math
import random

import mlflow
import pytest
import sacrebleu
import torch
import transformers

import orchestrator
from orchestrator.inference import evaluate_run, predict
from orchestrator.job import check_job
from orchestrator.job_file import load_job
from pipelines.errors import InputError
from pipelines.sources.columns import SOURCE, TARGET
from tests.support import (
    ROOT,
    TINY_SEQ2SEQ,
    aligned,
    assert_same_weights,
    batch_of,
    case,
    folder_of,
    hub,
    lines_of,
    mlflow_client,
    records,
    run_until,
    shared,
    task_of,
    write_lines,
)

LSTM = {"architecture": "lstm", "config": {"hidden_size": 32, "initializer_range": 0.7}}
HALF_TRAINED = {"train": {"steps": 90, "lr": 8e-3, "warmup_steps": 10, "precision": "fp32"}}


@pytest.fixture(scope="module")
def runs(make_translator):
    """Models that are still unsure, so that searches differ."""
    jobs = {"mbart": make_translator("mbart"), "lstm": make_translator("lstm") | {"model": LSTM}}
    for job in jobs.values():
        orchestrator.run(job, HALF_TRAINED)
    return {name: folder_of(job) for name, job in jobs.items()}


def reopened(run, *overrides):
    task = task_of(run / "job.yaml", f"model={{pretrained: {run}}}", "tokenizer=null", *overrides)
    return task, task.load(torch.device("cpu")).eval()


@torch.no_grad()
def translate(task, model, lines):
    return task.translate(model, task.recipe(training=False).encode_sources(lines)[0])


def stock_of(run):
    folder, auto = run / "model", transformers.AutoTokenizer
    tokenizers = (
        auto.from_pretrained(folder),
        auto.from_pretrained(folder, subfolder="target_tokenizer"),
    )
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), *tokenizers


def pairs_in(folder, sources, targets):
    write_lines(folder / "a.src", sources)
    write_lines(folder / "a.tgt", targets)
    return aligned(folder, "a")


def test_each_side_has_its_own_ids_and_the_decoder_s_input_is_shifted(translator, tmp_path):
    translator["data"]["train"] = pairs_in(tmp_path, ["2 x 0"], ["zwei y null"])
    example = batch_of(translator, "batch.examples=1")[0]
    assert example["input_ids"] == [0, 6, 3, 4, 2]
    assert (example["decoder_input_ids"], example["labels"]) == ([13, 4, 1, 2], [4, 1, 2, 0])
    assert example["length"] == 9


def test_empty_and_long_pairs_are_skipped_and_counted_and_a_cut_target_does_not_end(
    translator, tmp_path
):
    sources = ["1 1 1", "", "2", "3 3 3 3", "4", " "]
    targets = ["eins eins eins", "null", " ", "drei", "vier vier vier vier", ""]
    pairs = pairs_in(tmp_path, sources, targets)
    translator["data"] = {"train": pairs, "valid": pairs, "max_length": 5}
    keys = ("records", "examples", "skipped", "too_long", "truncated")

    def counts(*overrides):
        return [
            [one[key] for key in keys]
            for one in check_job(load_job(translator, overrides)).values()
        ]

    assert counts() == [[6, 1, 5, 2, 0], [6, 6, 0, 0, 0]]
    assert counts("data.overflow=keep_start") == [[6, 3, 3, 0, 2], [6, 6, 0, 0, 0]]
    batch = batch_of(translator, "data.overflow=keep_start", "batch.examples=3")
    assert sorted((one["input_ids"], one["labels"]) for one in batch) == [
        ([0, 5, 5, 5, 2], [3, 3, 3, 0]),
        ([0, 7, 7, 7, 2], [5, 0]),
        ([0, 8, 2], [7, 7, 7, 7]),
    ]
    with pytest.raises(InputError, match=r"every record is over data\.max_length"):
        counts("data.max_length=3")


@torch.no_grad()
def test_the_metrics_are_those_of_stock_transformers_and_sacrebleu(runs, parallel, output):
    model, source, target = stock_of(runs["mbart"])
    sources, references = lines_of(parallel / "valid.src"), lines_of(parallel / "valid.tgt")
    inputs, ids = (
        source(sources, padding=True, return_tensors="pt"),
        target(references, padding=True, return_tensors="pt"),
    )
    labels = ids["input_ids"].masked_fill(ids["attention_mask"] == 0, -100)[:, 1:].contiguous()
    loss = model(**inputs, decoder_input_ids=ids["input_ids"][:, :-1], labels=labels).loss.item()
    translations = target.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    bleu, chrf = sacrebleu.BLEU(), sacrebleu.CHRF()
    expected = {
        "valid/loss": loss,
        "valid/perplexity": math.exp(loss),
        "valid/bleu": bleu.corpus_score(translations, [references]).score,
        "valid/chrf": chrf.corpus_score(translations, [references]).score,
    }
    summary = json.loads((runs["mbart"] / "summary.json").read_text())
    assert {key: summary["metrics"][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < expected["valid/bleu"] < 100
    assert summary["signatures"] == {
        "bleu": str(bleu.get_signature()),
        "chrf": str(chrf.get_signature()),
    }

    client = mlflow_client(output)
    entry = client.get_run(summary["mlflow_run_id"])
    assert entry.data.tags["signature.bleu"] == summary["signatures"]["bleu"]
    table = client.load_table(
        entry.info.experiment_id, "valid/translations.json", [entry.info.run_id]
    )
    assert sorted(map(tuple, table.values)) == sorted(
        zip(sources, references, translations, strict=True)
    )


@torch.no_grad()
def test_every_search_equals_that_of_stock_generate(runs, parallel):
    stock, source, target = stock_of(runs["mbart"])
    # Lines longer than any in training leave the model in doubt, however the processor rounds.
    draw, found = random.Random(0), set()
    unlike = [" ".join(draw.choices("0123456789", k=draw.randint(6, 9))) for _ in range(100)]
    lines = [*lines_of(parallel / "valid.src"), "1 1 1 1 1 1 1 1", "9 9 8 8 7 7 6", *unlike]
    inputs = source(lines, padding=True, return_tensors="pt")
    for beam, penalty in [(1, 1), (2, 0), (5, 1), (5, 3)]:
        ours = translate(
            *reopened(runs["mbart"], f"task.beam={beam}", f"task.length_penalty={penalty}"), lines
        )
        theirs = stock.generate(**inputs, num_beams=beam, length_penalty=penalty)
        assert ours == target.batch_decode(theirs, skip_special_tokens=True)
        found.add(tuple(ours))
    assert len(found) > 2


@torch.no_grad()
def test_the_lstm_s_beam_of_one_is_greedy(runs, parallel):
    task, model = reopened(runs["lstm"], "task.beam=1")
    lines, recipe = lines_of(parallel / "valid.src"), task.recipe(training=False)

    def greedy(line):
        decoding, ids = model.decoding(recipe.encode_sources([line])[0]), [13]
        while (word := decoding.step(torch.tensor(ids[-1:])).argmax().item()) != 0:
            ids.append(word)
        return recipe.target.decode(ids[1:])

    assert translate(task, model, lines) == list(map(greedy, lines))
    assert len(set(map(greedy, lines))) > 5


@pytest.mark.parametrize("architecture", ["mbart", "lstm"])
def test_a_translation_does_not_depend_on_its_batch(runs, parallel, architecture):
    task, model = reopened(runs[architecture], "task.beam=10")
    lines = lines_of(parallel / "valid.src")
    assert translate(task, model, lines) == [translate(task, model, [line])[0] for line in lines]


def test_a_model_that_never_ends_stops_at_each_sentence_s_own_limit(runs):
    task, model = reopened(runs["mbart"])
    model.stock.final_logits_bias[0, [0, 6, 13]] = torch.tensor([-1e4, 50, 50])  # </s>, <pad>, <s>
    words = [line.split() for line in translate(task, model, ["1 2 3 4", "1 2 3", "5 " * 40])]
    assert list(map(len, words)) == [3 * 6 + 16, 3 * 5 + 16, 63]
    assert not {"<pad>", "<s>"} & {word for line in words for word in line}


@pytest.mark.parametrize("architecture", ["mbart", "lstm"])
def test_predict_gives_a_line_for_every_line(runs, samestep, architecture):
    lines = ["3", "", "1\u2028\r2", " ", "4 " * 20, "5 " * 70 * (architecture == "mbart")]
    printed = samestep("predict", runs[architecture], "-", stdin="\n".join([*lines, ""]).encode())
    results = list(map(json.loads, printed.splitlines()))
    assert [bool(one["translation"]) for one in results] == [bool(line.strip()) for line in lines]
    assert ["truncated" in one for one in results] == [len(line) > 124 for line in lines]


def test_evaluation_scores_every_reference(runs, samestep, tmp_path):
    references = ["eins zwei drei vier", "fünf sechs acht neun", "", "vier " * 70]
    pairs = pairs_in(tmp_path, ["1 2 3 4", "", "7", "4 " * 70], references)
    translations = [result["translation"] for result in predict(runs["mbart"], pairs["source"])]
    metrics = json.loads(samestep("evaluate", runs["mbart"], json.dumps(pairs)))
    assert metrics["valid/chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(translations, [references]).score
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {
            "model": LSTM,
            "tokenizer": {side: {"train": "bpe", "size": 300} for side in ("source", "target")},
        },
    ],
    ids=["mbart", "lstm"],
)
def test_a_resumed_run_is_bit_identical(translator, change):
    job = translator | change
    job["data"]["valid"], calm = None, job | {"name": job["name"] + "-calm"}
    orchestrator.run(calm)
    assert run_until(8, job)["status"] == "stopped"
    orchestrator.run(job, {"data.cache": folder_of(calm) / "another-cache"})
    assert_same_weights(folder_of(job), folder_of(calm))


@pytest.mark.parametrize("architecture", ["mbart", "marian"])
def test_the_source_word_with_the_target_s_padding_id_is_learned(translator, architecture):
    task = task_of(translator, f"model.architecture={architecture}")
    model, (note,) = task.build(torch.device("cpu"))
    assert "runs unpadded" in note
    recipe = task.recipe(training=True)
    examples, _ = recipe.encode(records(**{SOURCE: ["2"], TARGET: ["zehn"]}))
    task.loss(model, recipe.collate(examples, None)).total.backward()
    stacks = model.stock.get_encoder(), model.stock.get_decoder()
    rows = [s.embed_tokens.weight.grad.abs().sum(1).nonzero().flatten().tolist() for s in stacks]
    assert model.stock.config.pad_token_id == 6
    assert rows[0] == [0, 2, 6]
    assert 14 in rows[1]


@pytest.mark.parametrize("architecture", ["marian", "pegasus", "t5"])
def test_other_fresh_architectures_come_back_from_their_export(translator, architecture):
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 3}
    config = t5 if architecture == "t5" else TINY_SEQ2SEQ
    translator["model"] = {"architecture": architecture, "config": config}
    metrics = orchestrator.run(translator, ["train.steps=3", "task.beam=1"])["metrics"]
    again = evaluate_run(folder_of(translator), None)
    assert again == pytest.approx({key: metrics[key] for key in again})
    _, source, target = stock_of(folder_of(translator))
    assert (source("2 0")["input_ids"], target("zwei")["input_ids"]) == ([0, 6, 4, 2], [13, 4, 0])


@torch.no_grad()
def test_a_pretrained_bart_starts_from_its_end_token_as_in_stock_transformers(translator, tmp_path):
    translator |= {"tokenizer": {"train": "bpe", "size": 300}, "train": {"steps": 0}}
    tokenizer = task_of(translator).tokenizer
    torch.manual_seed(0)
    config = transformers.BartConfig(vocab_size=len(tokenizer), init_std=0.3, **TINY_SEQ2SEQ)
    stock = transformers.BartForConditionalGeneration(config).eval()
    for part in (stock, tokenizer):
        part.save_pretrained(tmp_path / "bart")
    translator |= {"tokenizer": None, "model": {"pretrained": tmp_path / "bart"}}
    translator["data"]["valid"] = pairs = pairs_in(tmp_path, ["1 2"], ["eins zwei"])
    metrics = orchestrator.run(translator)["metrics"]

    ids, labels = (torch.tensor([tokenizer(text)["input_ids"]]) for text in ("1 2", "eins zwei"))
    assert metrics["valid/loss"] == pytest.approx(stock(ids, labels=labels).loss.item(), abs=1e-4)
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder_of(translator) / "model")
    written = exported.generate(ids, max_new_tokens=1 + 3 * ids.shape[1] + 16)[0]
    (ours,) = predict(folder_of(translator), pairs["source"])
    assert written[:2].tolist() == [2, 0]
    assert ours["translation"] == tokenizer.decode(written, skip_special_tokens=True).strip()


def test_a_wordpiece_trained_for_translation_keeps_case_and_accents(translator, tmp_path):
    translator["data"]["train"] = pairs_in(tmp_path, ["Green"], ["Grün"])
    task = task_of(translator, "tokenizer={train: wordpiece}")
    target = task.recipe(training=True).target
    assert target.decode(target.encode(["Grün"]).values.tolist()) == "Grün"
    assert "spaces round punctuation" in task.notes[0]


def test_a_vocabulary_that_misses_one_whole_side_is_refused(translator):
    translator["tokenizer"] = translator["tokenizer"]["source"]
    with pytest.raises(InputError, match="does not know 100% of its tokens"):
        check_job(load_job(translator))


def test_the_iwslt_job_keeps_both_vocabularies_and_fifty_words(tmp_path):
    folder = shared("iwslt15")
    pairs = aligned(folder, "tst2013", "en", "vi")
    vocabularies = aligned(folder, "vocab", "en", "vi")
    job = ROOT / "jobs" / "translation-iwslt15-lstm.yaml"
    overrides = [
        f"data.train={pairs}",
        f"data.valid={pairs}",
        f"tokenizer={vocabularies}",
        f"output={tmp_path}",
    ]
    numbers = [{word: n for n, word in enumerate(lines_of(path))} for path in vocabularies.values()]
    sides = [
        [
            [ids.get(word, ids["<unk>"]) for word in ["<s>", *line.split(), "</s>"]]
            for line in lines_of(path)
        ]
        for ids, path in zip(numbers, pairs.values(), strict=True)
    ]
    expected = [
        pair for pair in zip(*sides, strict=True) if all(2 < len(side) <= 52 for side in pair)
    ]
    batch = batch_of(job, *overrides, f"batch.examples={len(expected)}")
    assert sorted(
        (e["input_ids"], e["decoder_input_ids"][:1] + e["labels"]) for e in batch
    ) == sorted(expected)
    config = task_of(job, *overrides).blueprint.config
    assert (config.num_hidden_layers, config.hidden_size, len(expected) < 1268) == (2, 512, True)


@torch.no_grad()
def test_pretrained_t5_scores_and_translates_as_it_does_in_stock_transformers(translator, tmp_path):
    name, prefix = hub("google-t5/t5-small"), "translate English to German: "
    sources, references = (lines_of(shared(f"multi30k/valid.{side}"))[:4] for side in ("en", "de"))
    pairs = pairs_in(tmp_path, sources, references)
    translator |= {"model": {"pretrained": name}, "tokenizer": None, "train": {"steps": 0}}
    translator["data"] = {"train": pairs, "valid": pairs}
    metrics = orchestrator.run(translator, {"task.prefix": prefix})["metrics"]

    stock, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer([prefix + line for line in sources], padding=True, return_tensors="pt")
    labels = tokenizer(references, padding=True, return_tensors="pt")["input_ids"]
    loss = stock(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss.item()
    assert metrics["valid/loss"] == pytest.approx(loss, abs=1e-4)
    written = stock.generate(**inputs, num_beams=4, early_stopping=True, max_new_tokens=60)
    ours = [result["translation"] for result in predict(folder_of(translator), pairs["source"])]
    assert ours == tokenizer.batch_decode(
        written, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.overflow=split", "translation has no split. Choose from skip, keep_start"),
        ("data.train={source: a.en}", "data.train.target: this key is missing"),
        ("tokenizer={source: a.txt}", "tokenizer.target: this key is missing"),
        ("batch={tokens: 20}", "16 for each side, so an example would not fit"),
        ("model={architecture: bert}", "Choose a model that suits translation"),
        ("model={architecture: lstm, config: {layers: 2}}", "lstm has no such key"),
        ("model.config.decoder_start_token_id=1", "comes from the tokenizer"),
        ("model.config.decoder_attention_heads=5", "decoder_attention_heads: 5 heads .* d_model"),
        ("model.config.hidden_size=16", "another name for d_model"),
        ("model.architecture=transformer", "llama or mbart"),
    ],
)
def test_mistakes_are_named(translator, override, message):
    with pytest.raises(InputError, match=message):
        task_of(translator, override)


def test_subwords_are_joined_in_scores_and_translations(tmp_path, monkeypatch, output):
    monkeypatch.chdir(case("bpe-marks-bleu", tmp_path))
    summary = orchestrator.run("job.yaml", {"output": output, "name": tmp_path.name})
    words = [one["translation"] for one in predict(output / tmp_path.name, "valid.en")]
    assert "@@" not in "".join(words)
    references = [line.replace("@@ ", "") for line in lines_of("valid.xx")]
    expected = sacrebleu.corpus_bleu(words, [references], tokenize="none").score
    assert summary["metrics"]["valid/bleu"] == pytest.approx(expected)
    assert expected > 0
    model = mlflow.pyfunc.load_model(str(output / tmp_path.name / "model"))
    assert [one["translation"] for one in model.predict(lines_of("valid.en"))] == words
