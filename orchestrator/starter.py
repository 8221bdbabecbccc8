"""`samestep init`: a commented job for a task and its data."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from orchestrator import SCHEMA
from orchestrator.data_notes import NO_PARAGRAPHS
from orchestrator.job_file import describe, source_keys
from orchestrator.sizing import USUAL_INTERVAL, held_out_share
from orchestrator.starter_sizes import SIZES, TRANSLATION_SIZES, CorpusSize, Size, choose_size
from orchestrator.tasks import task_types
from orchestrator.terminal import Terminal
from pipelines.dataset import Dataset
from pipelines.errors import InputError, suggest
from pipelines.labels import find_labels
from pipelines.recipes import TaskOptions
from pipelines.recipes.classification import ClassificationOptions
from pipelines.recipes.translation import TranslationOptions
from pipelines.sources.source import Source, names_of
from pipelines.sources.wrapping import is_hard_wrapped, lacks_paragraphs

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
tokenizer: {{train: {kind}, size: {vocabulary}}}  # trained on the data; or a hub name or dict.txt
model:  # To adapt a model, replace this and the tokenizer with: model: {{pretrained: {other}}}
  architecture: {architecture}
  config:  # any keys of its transformers config; this is `samestep init --size {size}`
{config}
"""
_FRESH_MODELS = {
    "masked_lm": ("wordpiece", "modernbert", "google-bert/bert-base-uncased"),
    "causal_lm": ("bpe", "llama", "distilbert/distilgpt2"),
    "translation": ("bpe", "mbart", "google-t5/t5-small"),
}
_EXAMPLES_TO_ADAPT = 32  # in a step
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
  valid: {valid}  # a share that is held out; or a file of its own
  max_length: {max_length}  # tokens in an example
{model}batch:
  {batch}  # in a step, over all workers
train:
  epochs: {epochs}  # or steps: 1000
  {lr}
  evaluate_every: {interval}
# cluster: {{workers: 2}}  # The default is one for each GPU, or else one.
# sweep: {{seed: [1, 2, 3]}}  # a run for each value, and a table of their results
"""


def write_starter(task: str, data: Sequence[str], to: Path | None, size: str | None = None) -> Path:
    if (task := task.lower()) not in task_types():
        raise InputError(f"TASK: there is no task {task}. {suggest(task, task_types())}")
    if size and task in _PRETRAINED:
        raise InputError(f"--size: {task} starts from a pretrained model. Remove the option.")
    if len(data) > 1 + (task == "translation"):
        raise InputError("DATA: give one file, folder or quoted glob; for translation, up to two.")
    given = {"source": data[0], "target": data[1]} if data[1:] else source_keys(data[0], "DATA")
    try:
        source = TypeAdapter(Source).validate_python(given)
    except ValidationError as error:
        raise InputError(describe("DATA", error)) from None

    reader = {"translation": TranslationOptions} | dict.fromkeys(_PRETRAINED, ClassificationOptions)
    options = reader.get(task, TaskOptions)(type=task)
    dataset = Dataset.of("DATA", [source], options.fields)
    written = _yaml(given["path"] if given.keys() == {"path"} else given)
    if not source.format and is_hard_wrapped(dataset.files):
        source = source.model_copy(update={"format": "paragraphs"})
        dataset = Dataset.of("DATA", [source], options.fields)
        keys = ", ".join(
            f"{key}: {_yaml(value)}" for key, value in given.items() if key != "format"
        )
        written = f"{{{keys}, format: paragraphs}}  # as its lines are hard-wrapped"
        if file_of_lines := lacks_paragraphs(dataset.files):
            Terminal().say(f"{file_of_lines.path} {NO_PARAGRAPHS}")
    for note in dataset.passed_over():
        Terminal().say(note)
    labels = find_labels(dataset) if task in _PRETRAINED else ()
    is_binary = labels == ("0", "1")
    words = ["terrible", "great"] if is_binary else [label.lower() for label in labels]
    corpus = CorpusSize.of(dataset)
    if task in _PRETRAINED:
        sizes = _adapting(task, corpus, options.evaluation_cost)
    else:
        sizes = _pretraining(task, corpus, options.evaluation_cost, size)
    text = _JOB.format(
        schema=SCHEMA.as_uri(),
        task=task,
        options=_TASK[task].format(
            labels=_yaml(labels), verbalizer=_yaml(dict(zip(labels, words, strict=True)))
        ),
        source=written,
        interval=USUAL_INTERVAL,
        **sizes,
    )

    path = to or Path(f"{names_of((source,))[0]}-{task}.yaml".replace("_", "-"))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file with --to.") from None
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"--to: there is no folder {path.parent}. Create it first.") from None
    return path


def _adapting(task: str, corpus: CorpusSize, evaluation_cost: float) -> dict[str, Any]:
    step_tokens = _EXAMPLES_TO_ADAPT * corpus.tokens_per_record
    return {
        "valid": _share(held_out_share(corpus.tokens, step_tokens, evaluation_cost)),
        "max_length": 128,
        "model": f"model:\n  pretrained: {_PRETRAINED[task]}  # or a folder, or your own run\n",
        "batch": f"examples: {_EXAMPLES_TO_ADAPT}",
        "epochs": 3,
        "lr": "# lr: 1e-4  # The default suits the model.",
    }


def _pretraining(
    task: str, corpus: CorpusSize, evaluation_cost: float, size_name: str | None
) -> dict[str, Any]:
    sizes = TRANSLATION_SIZES if task == "translation" else SIZES
    size_name = choose_size(sizes, size_name, corpus.tokens)
    size = sizes[size_name]
    batch_tokens = size.batch_for(corpus.tokens)
    kind, architecture, other = _FRESH_MODELS[task]
    model = _FRESH.format(
        kind=kind,
        vocabulary=size.vocabulary,
        architecture=architecture,
        other=other,
        size=size_name,
        config="\n".join(f"    {key}: {value}" for key, value in _config(task, size).items()),
    )
    return {
        "valid": _share(held_out_share(corpus.tokens, batch_tokens, evaluation_cost)),
        "max_length": size.max_length,
        "model": model,
        "batch": f"tokens: {batch_tokens}",
        "epochs": 1,
        "lr": f"lr: {size.lr_for(batch_tokens):.1e}  # for this model and this batch",
    }


def _config(task: str, size: Size) -> dict[str, int]:
    heads = size.width // 64
    if task != "translation":
        return {
            "hidden_size": size.width,
            "num_hidden_layers": size.layers,
            "num_attention_heads": heads,
            "intermediate_size": 3 * size.width,
        }
    each = {"layers": size.layers, "attention_heads": heads, "ffn_dim": 4 * size.width}
    sides = {
        f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in each.items()
    }
    return {"d_model": size.width} | sides


def _share(share: float) -> str:
    """Two digits, and no exponent."""
    return np.format_float_positional(share, precision=2, fractional=False)


def _yaml(value: Any) -> str:
    """JSON is YAML, and keeps users' text to one line. YAML takes only printable characters."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(
        r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", text
    )
