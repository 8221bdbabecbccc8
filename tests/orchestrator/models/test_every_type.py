"""Every model type that transformers lists for a task trains and exports, or is refused early."""

import inspect
import re
from importlib.util import find_spec

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from benchmarks.product import feed_of
from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.model_trial import try_model
from orchestrator.models.experts import Balancing
from orchestrator.terminal import Terminal
from orchestrator.training.learner import Learner
from orchestrator.training.options import Schedule
from pipelines.errors import InputError
from pipelines.sources.columns import SOURCE, TEXT
from tests.orchestrator.models.tiny import tiny_settings
from tests.orchestrator.training.learning import CPU, EXACT
from tests.support import records

pytestmark = pytest.mark.slow

LISTED = {
    "masked_lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal_lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "translation": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
SPEECH = (
    "audioflamingo3", "glmasr", "granite_speech", "granite_speech_plus", "moss_transcribe_diarize",
    "musicflamingo", "nemo_speechlm", "omniasr", "qwen2_audio", "qwen3_asr", "vibevoice_asr",
    "voxtral", "voxtral_realtime",
)  # fmt: skip
# By task, the types that do not train, and what their messages must say.
REFUSED = {
    "causal_lm": {
        "cpmant": "sees the tokens that it must predict",
        "gemma4_assistant": "cannot make a default",
        "gemma4_unified_assistant": "fails on token ids",
        "musicgen": "has no attribute 'dropout'",
        "musicgen_melody": "has no attribute 'dropout'",
        "xlnet": "sees the tokens that it must predict",
    },
    "translation": dict.fromkeys(SPEECH, "has no encoder for a source text"),
}
NEEDS = {"gemma3n": "timm", "layoutlmv2": "detectron2"}


@pytest.fixture
def jobs(job, causal, classifier, translator, files):
    small = {"batch": {"examples": 6}}
    causal["task"]["max_new_tokens"] = 3
    translator["task"]["beam"] = 2
    translator["task"]["label_smoothing"] = 0
    translator["tokenizer"] = str(files / "tokenizer.json")
    return {one["task"]["type"]: one | small for one in (job, causal, classifier, translator)}


def byte_tokenizer(class_name, folder):
    """A tokenizer of that stock class, whose tokens are the bytes."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    getattr(transformers, class_name)(vocab=vocabulary, merges=[]).save_pretrained(folder / "bytes")
    return folder / "bytes"


def stock_loss(kind, stock, examples):
    """The summed cross-entropy of the stock logits, for each example alone."""
    total = 0.0
    for example in examples.to_pylist():
        given = {key: torch.tensor([example[key]]) for key in example if key.endswith("input_ids")}
        mask = torch.ones_like(given["input_ids"])
        options = {"use_cache": False} if hasattr(stock.config, "use_cache") else {}
        logits = stock(**given, attention_mask=mask, **options).logits
        labels = torch.tensor(example["labels"])
        if kind == "causal_lm":
            labels = labels[1:]
        logits = logits if kind == "classification" else logits[0, : len(labels)]
        total += cross_entropy(logits, labels, reduction="sum").item()
    return total


def assert_stock_balancing(stock, model, task, examples):
    """Where stock transformers adds a balancing loss to a padded batch's, ours is the same."""
    if "aux_loss" not in inspect.getsource(type(stock).forward):
        return
    if not getattr(stock.config, "is_moe", True):
        return
    rows = [torch.tensor(ids) for ids in examples["input_ids"].to_pylist()]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    batch = {"input_ids": labels.clamp(min=1), "attention_mask": mask, "labels": labels}
    balanced = stock(**batch, use_cache=False, output_router_logits=True)
    if not torch.is_tensor(balanced.aux_loss):
        return
    balancing = Balancing.of(model)
    with balancing.recording():
        task.loss(model, examples)
        ours = balancing.loss()
    added = balanced.loss - stock(**batch, use_cache=False).loss
    assert ours.balancing.item() == pytest.approx(balanced.aux_loss.item(), rel=1e-4)
    assert ours.weighted.item() == pytest.approx(added.item(), abs=1e-5)


def checked(job, model_type, folder):
    """Return the job's inputs, after following any advice to add or to remove a key."""
    settings = tiny_settings(model_type)
    if (job["task"]["type"], model_type) == ("causal_lm", "reformer"):
        settings["is_decoder"] = True
    precision = "train.precision=" + (
        "auto" if model_type in ("dbrx", "deberta", "xmod") else "bf16"
    )
    for _ in range(20):
        job["model"] = {"architecture": model_type, "config": settings}
        try:
            inputs = Inputs.of(load_job(job, [EXACT, precision]), Terminal())
            try_model(inputs.task)
            return inputs
        except InputError as refusal:
            if switch := re.search(r"Set model\.config\.(\w+) to true", str(refusal)):
                settings[switch[1]] = True
            elif idle := re.match(r"model\.config\.(\S+): it would have no effect", str(refusal)):
                *parts, key = idle[1].split(".")
                section = settings
                for part in parts:
                    section = section[part]
                del section[key]
            elif own := re.search(r"would load it as a (Qwen\w+)", str(refusal)):
                job["tokenizer"] = str(byte_tokenizer(own[1], folder))
            else:
                raise
    pytest.fail("The advice goes round in circles.")


@pytest.mark.parametrize(
    ("kind", "model_type"), [(kind, name) for kind, names in LISTED.items() for name in names]
)
def test_it_trains_and_stock_transformers_loads_the_export(kind, model_type, jobs, tmp_path):
    needed = NEEDS.get(model_type)
    reason = "needs a package" if needed and not find_spec(needed) else None
    if reason := reason or REFUSED.get(kind, {}).get(model_type):
        with pytest.raises(InputError, match=reason):
            checked(jobs[kind], model_type, tmp_path)
        return
    inputs = checked(jobs[kind], model_type, tmp_path)
    task = inputs.task
    learner = Learner(task, Schedule.of(inputs.job.train), CPU)
    batches = iter(feed_of(inputs).local())
    for _ in range(2):
        batch = next(batches)
        assert learner.step(batch).grad_norm > 0
    learner.snapshot(2)

    model = learner.model.eval()
    with torch.no_grad():
        loss = task.loss(model, batch.examples).total.item()
        field = SOURCE if kind == "translation" else TEXT
        assert len(list(task.predict(model, records(**{field: ["the [MASK] of", "1"]})))) == 2
    task.export(model, tmp_path / "model")

    auto = getattr(transformers, task.blueprint.auto_class)
    stock, loading = auto.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())
    if model_type not in ("funnel", "youtu"):  # whose loading zeroes the padding token's row
        torch.testing.assert_close(stock.state_dict(), model.stock.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert loss == pytest.approx(stock_loss(kind, stock, batch.examples), rel=1e-4)

    if kind == "causal_lm":
        assert_stock_balancing(stock, model, task, batch.examples)

    from_export = jobs[kind] | {"model": {"pretrained": str(tmp_path / "model")}, "tokenizer": None}
    again = Inputs.sampled(load_job(from_export)).task
    assert not again.blueprint.fresh_tensors()
    with torch.no_grad():
        reloaded = again.loss(again.load(CPU.device).eval(), batch.examples).total.item()
    assert reloaded == pytest.approx(loss, rel=1e-4)
