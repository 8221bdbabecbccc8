"""Writing files so that a crash leaves all of one or none, and naming things by their content."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipelines.errors import InputError

WHOLE_HASH_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` once it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        for written in (*scratch.rglob("*"), scratch):
            _sync(written)
        if path.is_dir():
            # A rename cannot replace a folder, and deleting it in place could leave half of it.
            retired = path.rename(scratch.with_suffix(".old.partial"))
            scratch.rename(path)
            _remove(retired)
        else:
            scratch.replace(path)
        _sync(path.parent)
    finally:
        _remove(scratch)


def remove_partial(folder: Path) -> None:
    """Deletes what killed writers left in `folder`. Only for a folder that nobody is writing to."""
    for leftover in folder.glob(".*.partial"):
        _remove(leftover)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON object of ours, unless a later release wrote it."""
    try:
        stored = read_json(path)
        is_newer = stored["format"] > version
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged. Restore it, or choose another name.") from None
    if is_newer:
        raise InputError(f"{path} has format {stored['format']}. Upgrade Samestep to open it.")
    return stored


def digest(*values: Any) -> str:
    """A name for plain data, the same on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def content_digest(path: Path) -> str:
    """Hashes a file's size and bytes; above `WHOLE_HASH_BYTES`, evenly spaced samples of them."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        if size <= WHOLE_HASH_BYTES:
            return digest(size, hashlib.file_digest(stream, "sha256").hexdigest())
        hashed = hashlib.sha256()
        for sample in range(_SAMPLES):
            stream.seek(sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            hashed.update(stream.read(_SAMPLE_BYTES))
        return digest(size, hashed.hexdigest())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
