"""A run's folder may be moved or copied. Its stored job then follows it."""

import glob
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from pipelines.places import Place

# A task's file is not among them: code that came along with a run is never executed.
_SECTIONS = ("data", "model", "tokenizer")
_PATHS = ("path", "source", "target", "pretrained", "tokenizer")


def output_and_name(folder: Place) -> tuple[Place, str]:
    """Return the `output` and the `name` that lead to a run's folder. A study's runs lie deeper."""
    folder = Path(os.path.abspath(folder)) if isinstance(folder, Path) else folder  # noqa: PTH100
    studies = (above for above in folder.parents[:2] if (above / "study.json").is_file())
    output = next(studies, folder).parent
    return output, str(folder.relative_to(output))  # type: ignore[arg-type]


def at_its_place(stored: dict[str, Any], folder: Place) -> dict[str, Any]:
    """Return a run's stored job as that of the run in `folder`."""
    output, name = output_and_name(folder)
    tree: dict[str, Any] = deepcopy(stored) | {"output": str(output), "name": name}
    old_output = stored.get("output")
    if old_output == str(output) or not isinstance(tree.get("data"), dict):
        return tree
    if tree["data"].get("cache") == f"{old_output}/.cache":
        del tree["data"]["cache"]
    if isinstance(output, Path) and str(old_output).startswith("/"):
        inputs = {key: tree[key] for key in _SECTIONS if key in tree}
        _find_moved_inputs(inputs, str(old_output), output)
        tree |= inputs
    return tree


def _find_moved_inputs(part: Any, old_output: str, output: Path) -> None:
    """An input that is gone from its path is looked for where it would be had it moved along."""
    if isinstance(part, list):
        for source in part:
            _find_moved_inputs(source, old_output, output)
    if not isinstance(part, dict):
        return
    for key, value in part.items():
        _find_moved_inputs(value, old_output, output)
        if key in _PATHS and str(value).startswith("/") and not _matches(value):
            moved = os.path.normpath(output / os.path.relpath(value, old_output))
            if _matches(moved):
                part[key] = moved


def _matches(pattern: str) -> bool:
    return Path(pattern).exists() or any(glob.iglob(pattern, recursive=True))  # noqa: PTH207
