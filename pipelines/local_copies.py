"""Files on this machine, for what a store cannot do: be mapped to memory, or be appended to."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipelines.places import Place
from pipelines.remote import RemotePath, WebPath
from pipelines.storage import atomic, digest, sync


def on_disk(place: Place, cache: Path | None = None) -> Path:
    """A file or folder as it is. A remote one is downloaded, once for each machine and content."""
    if not isinstance(place, RemotePath):
        return place
    files = [place] if place.is_file() else sorted(p for p in place.glob("**") if p.is_file())
    if not files:
        raise FileNotFoundError(f"{place} does not exist. Check the path.")
    names = [str(file.relative_to(place.parent)) for file in files]
    cache = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samestep")
    copy = cache / digest(names, [file.etag() for file in files])
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            with atomic(copy) as scratch:
                for file, name in zip(files, names, strict=True):
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    file.download(scratch / name)
    return copy / place.relative_to(place.parent)


def readable_in_parts(file: Place) -> Place:
    """Many web servers give only whole files."""
    return on_disk(file) if isinstance(file, WebPath) else file


@dataclass(frozen=True)
class Growing:
    """A file that is appended to at `path`, and that `store` keeps at `place`."""

    place: Place
    path: Path

    def store(self) -> None:
        if isinstance(self.place, RemotePath):
            self.place.upload(self.path)
        else:
            sync(self.path)


@contextmanager
def growing(place: Place) -> Iterator[Growing]:
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(place, RemotePath):
            file = Growing(place, Path(scratch, place.name))
            if place.exists():
                place.download(file.path)
        else:
            file = Growing(place, place)
            place.parent.mkdir(parents=True, exist_ok=True)
        file.path.touch()
        yield file
