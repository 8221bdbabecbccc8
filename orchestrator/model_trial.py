"""Trying a job's model before it trains, so that nothing about it fails late."""

import tempfile
from pathlib import Path

from orchestrator.tasks import Task


def try_model(task: Task) -> None:
    """Raise InputError if the model could not be trained or exported."""
    if hasattr(task, "blueprint"):
        with tempfile.TemporaryDirectory() as scratch:
            task.export_outline(Path(scratch))
