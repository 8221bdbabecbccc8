"""Copying a job's inputs elsewhere, under the same names, so that they give the same cache."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.spec import Job
from pipelines.places import Place
from pipelines.sources.discovery import match_files, relative_name
from pipelines.storage import atomic, content_digest, digest

Choice = Callable[[str, Sequence[Place]], bool]
"""From an input's key and its files, whether to copy it."""


def relocated(job: Job, choose: Choice, folder: Place) -> Job:
    tree = job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    copy_inputs(tree, choose, folder, str)
    return Job.model_validate(tree).model_copy(update={"tracking": job.tracking})


def copy_inputs(
    tree: dict[str, Any], choose: Choice, folder: Place, spell: Callable[[Place], str]
) -> None:
    """Changes the job `tree` to name the copies, each as `spell` writes it."""
    for key, section, name in locations(tree):
        if not (given := Path(section[name])).is_absolute():
            continue  # It is on S3, or on the hub.
        root, files = match_files(given)
        if not (files and choose(key, files)):
            continue
        names = [relative_name(file, root) for file in files]
        copy = folder / digest(names, list(map(content_digest, files)))
        for file, target in zip(files, (copy / name for name in names), strict=True):
            if not target.exists():
                with atomic(target) as scratch:
                    shutil.copy2(str(file), scratch)  # A large file is known by its time too.
        section[name] = spell(copy / relative_name(given, root))


def locations(tree: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each input that a job names: its key, the mapping that holds it, and its name there."""
    if "pretrained" in tree["model"]:
        yield "model.pretrained", tree["model"], "pretrained"
    if isinstance(tokenizer := tree.get("tokenizer", {}), str):
        yield "tokenizer", tree, "tokenizer"
    else:
        sides = (side for side in ("source", "target") if isinstance(tokenizer.get(side), str))
        yield from ((f"tokenizer.{side}", tokenizer, side) for side in sides)
    valid = tree["data"].get("valid")
    sets = (
        {f"valid.{n}": s for n, s in valid.items()} if isinstance(valid, dict) else {"valid": valid}
    )
    for split, sources in (sets | {"train": tree["data"]["train"]}).items():
        for source in sources if isinstance(sources, list) else ():
            names = ["path"] if "path" in source else sorted(source.keys() & {"source", "target"})
            yield from ((f"data.{split}", source, name) for name in names)
