"""Reading a run folder of format 1, whose settings are in its job.yaml alone.

Where a default has changed since, such a run gets the value that does what it did then.
"""

from copy import deepcopy
from typing import Any

from orchestrator.job_file import Tree
from orchestrator.run_record import Record
from orchestrator.settings_tree import leaves, set_leaf

_VALUES_THEN = {
    "data.split_by": "exact",
    "train.aux_loss": False,
    "train.evaluate_examples": "all",
    "train.stop_on_divergence": True,
}
# Format 1 did not note which keys were defaults. These may have other defaults now.
_MAY_HAVE_BEEN_DEFAULTS = ("train.lr", "task.labels")


def from_format_1(stored: dict[str, Any], job: Tree) -> Record:
    """Return the record of a run from its run.json and its job.yaml."""
    written = leaves(job)
    added = {key: value for key, value in _VALUES_THEN.items() if key not in written}
    migrated = deepcopy(job)
    for key, value in added.items():
        set_leaf(migrated, key, value)
    return Record(
        **stored,
        job=migrated,
        defaults=[*added, *_MAY_HAVE_BEEN_DEFAULTS],
        place=f"{job['output']}/{job['name']}",
    )
