"""`samestep init`: a commented job for a task and its data."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator import SCHEMA
from orchestrator.job_file import describe
from orchestrator.tasks import task_types
from pipelines.dataset import Dataset
from pipelines.errors import InputError, suggest
from pipelines.labels import find_labels
from pipelines.recipes import TaskOptions
from pipelines.recipes.classification import ClassificationOptions
from pipelines.recipes.translation import TranslationOptions
from pipelines.sources.source import Source, names_of

_TASK = {
    "masked_lm": """\
  mask_prob: 0.15  # the share of tokens to predict
""",
    "classification": """\
  labels: {labels}  # as found in the data
""",
    "prompt": """\
  template: "{{text}} It was {{mask}}."  # A word at the mask should tell the label.
  verbalizer: {verbalizer}  # Choose that word for each label. It must be one token.
""",
    "translation": """\
  beam: 4  # 1 is greedy
""",
    "causal_lm": """\
  max_new_tokens: 64  # the longest completion
""",
}
_FRESH = """\
tokenizer: {{train: {kind}, size: 8192}}  # trained on the data; or a hub name, or a dict.txt
model:  # To adapt a model, replace this and the tokenizer with: model: {{pretrained: {other}}}
  architecture: {architecture}
  config:  # any keys of its transformers config; this size suits a CPU
{config}
"""
_STACK = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIDES = {"layers": 3, "attention_heads": 4, "ffn_dim": 512}
_FRESH_MODELS: dict[str, tuple[str, str, str, dict[str, int]]] = {
    "masked_lm": ("wordpiece", "modernbert", "google-bert/bert-base-uncased", _STACK),
    "causal_lm": ("bpe", "llama", "distilbert/distilgpt2", _STACK),
    "translation": (
        *("bpe", "mbart", "google-t5/t5-small"),
        {"d_model": 256} | {f"{s}coder_{k}": v for s in ("en", "de") for k, v in _SIDES.items()},
    ),
}
_PRETRAINED = {
    "classification": "sentence-transformers/all-MiniLM-L6-v2",
    "prompt": "FacebookAI/roberta-base",
}
_JOB = """\
# yaml-language-server: $schema={schema}
# `samestep check` finds mistakes in this file, `samestep inspect` shows a batch, and `samestep run`
# trains. Paths start at the folder that you run them in.
task:
  type: {task}
{options}data:
  train: {source}
  valid: 0.05  # a share that is held out; or a file of its own
  max_length: 128  # tokens in an example
{model}batch:
  {batch}  # in a step, over all workers
train:
  epochs: {epochs}  # or steps: 1000
  # lr: 1e-3  # The default suits the model.
  evaluate_every: 500
# cluster: {{workers: 2}}  # The default is one for each GPU, or else one.
# sweep: {{seed: [1, 2, 3]}}  # a run for each value, and a table of their results
"""


def write_starter(task: str, data: Sequence[str], to: Path | None) -> Path:
    if (task := task.lower()) not in task_types():
        raise InputError(f"TASK: there is no task {task}. {suggest(task, task_types())}")
    if len(data) > 1 + (task == "translation"):
        raise InputError("DATA: give one file, folder or quoted glob; for translation, up to two.")
    given = dict(zip(("source", "target") if data[1:] else ("path",), data, strict=True))
    try:
        source = TypeAdapter(Source).validate_python(given)
    except ValidationError as error:
        raise InputError(describe("DATA", error)) from None

    reader = {"translation": TranslationOptions} | dict.fromkeys(_PRETRAINED, ClassificationOptions)
    dataset = Dataset.of("DATA", [source], reader.get(task, TaskOptions)(type=task).fields)
    labels = find_labels(dataset) if task in _PRETRAINED else ()
    is_binary = labels == ("0", "1")
    words = ["terrible", "great"] if is_binary else [label.lower() for label in labels]
    text = _JOB.format(
        schema=SCHEMA.as_uri(),
        task=task,
        options=_TASK[task].format(
            labels=_yaml(labels), verbalizer=_yaml(dict(zip(labels, words, strict=True)))
        ),
        source=_yaml(given.get("path", given)),
        model=_model(task),
        batch="tokens: 4096" if task.endswith("_lm") else "examples: 32",
        epochs=3 if labels else 1,
    )

    path = to or Path(f"{names_of((source,))[0]}-{task}.yaml".replace("_", "-"))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file with --to.") from None
    return path


def _model(task: str) -> str:
    if task in _PRETRAINED:
        return f"model:\n  pretrained: {_PRETRAINED[task]}  # or a folder, or a run of your own\n"
    kind, architecture, other, config = _FRESH_MODELS[task]
    config = config | ({"intermediate_size": 384} if config is _STACK else {})
    keys = "\n".join(f"    {key}: {value}" for key, value in config.items())
    return _FRESH.format(kind=kind, architecture=architecture, other=other, config=keys)


def _yaml(value: Any) -> str:
    """JSON is YAML, and keeps users' text to one line. YAML takes only printable characters."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(
        r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", text
    )
