"""Writing files so that a crash leaves all of one or none, and naming things by their content."""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from pipelines.errors import InputError
from pipelines.places import Place
from pipelines.remote import RemotePath

WHOLE_HASH_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def atomic(path: Place, marker: str = "") -> AbstractContextManager[Path]:
    """Yields a scratch path. The file or folder made there becomes `path` once it is stored.

    S3 cannot rename a folder. There its file `marker` is the first to go and the last to come.
    """
    return _renamed(path) if isinstance(path, Path) else _uploaded(path, marker)


@contextmanager
def _renamed(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        for written in (*scratch.rglob("*"), scratch):
            _follow_umask(written)
            sync(written)
        if path.is_dir():
            # A rename cannot replace a folder, and deleting it in place could leave half of it.
            retired = path.rename(scratch.with_suffix(".old.partial"))
            scratch.rename(path)
            remove(retired)
        else:
            scratch.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk does not say which it is.
            error.filename = str(path)
        raise
    finally:
        remove(scratch)


@contextmanager
def _uploaded(path: RemotePath, marker: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, "scratch"))
        if scratch.is_file():
            path.upload(scratch)
            return
        remove(path / marker)
        remove(path)
        for file in sorted(scratch.rglob("*"), key=lambda file: file == scratch / marker):
            if file.is_file():
                (path / file.relative_to(scratch).as_posix()).upload(file)


def current_umask() -> int:
    # Python reads it only by changing it, for all threads.
    with suppress(OSError):
        if found := re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _follow_umask(path: Path) -> None:
    """Libraries such as safetensors write by way of a temporary file, which is private."""
    mode = path.stat().st_mode
    if not mode & 0o077:
        with suppress(OSError):  # Some mounts have no modes.
            path.chmod((0o777 if path.is_dir() else 0o666) & ~current_umask() | mode & stat.S_ISGID)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Place) -> None:
    """A file or a folder, if it is there."""
    with suppress(FileNotFoundError):
        if isinstance(path, RemotePath):
            path.delete()
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_partial(folder: Place, idle_seconds: float = 0) -> None:
    """Deletes what killed writers left in `folder`, and have not touched for that long."""
    for leftover in folder.glob(".*.partial"):
        with suppress(OSError):
            if not idle_seconds or leftover.stat().st_mtime_ns / 1e9 < time.time() - idle_seconds:
                remove(leftover)


def write_bytes(path: Place, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Place, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Place, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Place) -> Any:
    return json.loads(path.read_bytes())


def read_versioned(path: Place, version: int) -> dict[str, Any]:
    """A JSON object of ours, unless a later release wrote it. Raises ValueError if it is not."""
    match read_json(path):
        case {"format": int(found)} if found > version:
            raise InputError(f"{path} has format {found}. Upgrade Samestep to open it.")
        case {"format": int()} as stored:
            return dict(stored)
    raise ValueError("it has no format")


def write_sealed(path: Place, content: Mapping[str, Any]) -> None:
    write_json(path, {**content, "seal": digest(content)})


def read_sealed(path: Place, version: int) -> dict[str, Any]:
    """Raises ValueError if any of it has changed."""
    content = read_versioned(path, version)
    if content.pop("seal", None) != digest(content):
        raise ValueError("it is not as it was written")
    return content


def digest(*values: Any) -> str:
    """A name for plain data, the same on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def content_digest(path: Place) -> str:
    """Hashes a file's size and bytes; above `WHOLE_HASH_BYTES`, evenly spaced samples of them."""
    size = path.stat().st_size
    if isinstance(path, RemotePath):
        return digest(size, path.etag())
    with path.open("rb") as stream:
        if size <= WHOLE_HASH_BYTES:
            return digest(size, hashlib.file_digest(stream, "sha256").hexdigest())
        hashed = hashlib.sha256()
        for sample in range(_SAMPLES):
            stream.seek(sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            hashed.update(stream.read(_SAMPLE_BYTES))
        return digest(size, hashed.hexdigest())
