"""Reading a run folder of format 1, whose settings are in its job.yaml alone.

Where a default has changed since, such a run gets the value that does what it did then.
"""

from copy import deepcopy
from typing import Any

from orchestrator.job_file import Tree
from orchestrator.run_record import Record
from orchestrator.settings_tree import leaves, set_leaf
from pipelines.errors import InputError

_VALUES_THEN = {
    "data.split_by": "exact",
    "train.aux_loss": False,
    "train.evaluate_examples": "all",
    "train.stop_on_divergence": True,
}
_OF_EACH_SOURCE = {"special_tokens": "none", "class_labels": "numbers", "detect_conventions": False}
# By a key that shows the kind of task, since a user's own may build on a built-in one.
_OF_TASKS_WITH: dict[str, dict[str, Any]] = {
    "task.max_new_tokens": {"task.open_every_piece": False},
    "task.bleu_tokenize": {"task.subword_marks": "none"},
}
# Format 1 did not note which keys were defaults. These may have other defaults now.
_MAY_HAVE_BEEN_DEFAULTS = ("train.lr", "task.labels")


def from_format_1(stored: dict[str, Any], job: Tree) -> Record:
    """Return the record of a run from its run.json and its job.yaml."""
    written = leaves(job)
    added = {key: value for key, value in _values_then(written).items() if key not in written}
    migrated = deepcopy(job)
    for key, value in added.items():
        set_leaf(migrated, key, value)
    return Record(
        **stored,
        job=migrated,
        birth=stored["id"],
        defaults=[*added, *_MAY_HAVE_BEEN_DEFAULTS],
        place=f"{job['output']}/{job['name']}",
    )


def _values_then(written: dict[str, Any]) -> dict[str, Any]:
    values = dict(_VALUES_THEN)
    for key in written:
        values |= _OF_TASKS_WITH.get(key, {})
        section, _, name = key.rpartition(".")
        if section.startswith("data.") and name == "encoding":  # which every source has
            values |= {f"{section}.{inner}": value for inner, value in _OF_EACH_SOURCE.items()}
    if architecture := written.get("model.architecture"):
        values |= _vocabulary_then(architecture, written)
    return values


def _vocabulary_then(architecture: str, written: dict[str, Any]) -> dict[str, Any]:
    """A nested text config kept its default vocabulary, whatever the tokenizer's size."""
    from orchestrator.models.configs import default_config, text_config

    if architecture.startswith("inkling2"):
        return {"model.config.unpadded_vocab_size": 200058}
    nested = [value for key, value in written.items() if key.startswith("model.config.")]
    if architecture in ("fuyu", "lstm") or "vocab_size" in str(nested):
        return {}
    try:
        config = default_config(architecture)
    except InputError:  # A task of the user's own may have any name there.
        return {}
    text = text_config(config)
    return {} if text is config else {"model.config.vocab_size": text.vocab_size}
