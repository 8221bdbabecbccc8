"""Files in a store or on the web, behind the part of pathlib that Samestep uses."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, cached_property
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, ClassVar, Literal, NamedTuple, Self
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.fs
from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo, FileSelector, FileType

from pipelines.errors import one_line

_READ_BYTES, _ANSWER_SECONDS = 1 << 20, 30


class Unreachable(OSError):
    """A server has failed, whatever its client raised."""


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class RemotePath:
    key: PurePosixPath  # with the bucket
    listed: Status | None = field(default=None, compare=False)  # which saves asking again

    scheme: ClassVar[str]
    root_parts: ClassVar[int] = 1  # of the key, which name the bucket

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return type(self)(self.key / name)

    @property
    def system(self) -> pyarrow.fs.FileSystem:
        raise NotImplementedError

    @property
    def bucket(self) -> Self:
        return type(self)(PurePosixPath(*self.key.parts[: self.root_parts]))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parents(self) -> list[Self]:
        return [type(self)(parent) for parent in self.key.parents[: -self.root_parts]]

    @property
    def parent(self) -> Self:
        return next(iter(self.parents), self)

    def relative_to(self, other: Any) -> PurePosixPath:
        return self.key.relative_to(other.key)

    def as_uri(self) -> str:
        return str(self)

    def exists(self) -> bool:
        return bool(self.listed) or self._info().type != FileType.NotFound

    def is_file(self) -> bool:
        return bool(self.listed) or self._info().type == FileType.File

    def is_dir(self) -> bool:
        return not self.listed and self._info().type == FileType.Directory

    def why_missing(self) -> str | None:
        """Where that is more than a wrong name of a file."""
        return (
            None if self.bucket.exists() else f"there is no bucket {self.bucket}. Check its name."
        )

    def look_anew(self) -> None:
        """Forgets what its client has been told of the store."""

    def stat(self) -> Status:
        if status := self.listed or _status(self._info()):
            return status
        raise FileNotFoundError(f"{self} does not exist")

    def etag(self) -> str:
        """The store's own digest of the object."""
        with self.open_arrow() as stream:
            metadata = stream.metadata()
        return str(next(filter(None, map(metadata.get, ("ETag", "crc32c", "generation")))).decode())

    def iterdir(self, *, recursive: bool = False) -> Iterator[Self]:
        selector = FileSelector(str(self.key), allow_not_found=True, recursive=recursive)
        with self._asking():
            found = self.system.get_file_info(selector)
        return (type(self)(PurePosixPath(info.path), _status(info)) for info in found)

    def glob(self, pattern: str) -> Iterator[Self]:
        matches = re.compile(glob_translate(pattern)).match
        below = self.iterdir(recursive="/" in pattern or "**" in pattern)
        return (path for path in below if matches(str(path.relative_to(self))))

    def open_arrow(self) -> pa.NativeFile:
        with self._asking():
            return self.system.open_input_file(str(self.key))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return BufferedReader(self.open_arrow(), _READ_BYTES)

    def read_bytes(self) -> bytes:
        with self.open_arrow() as stream:
            return bytes(stream.read())

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def upload(self, file: Path) -> None:
        """The object appears whole, or not at all."""
        _copy(str(file), pyarrow.fs.LocalFileSystem(), str(self.key), self.system)

    def download(self, file: Path) -> None:
        with self._asking():
            _copy(str(self.key), self.system, str(file), pyarrow.fs.LocalFileSystem())

    def _info(self) -> FileInfo:
        with self._asking():
            return self.system.get_file_info(str(self.key))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each client of a server fails in its own ways
            if isinstance(self, S3Path) or isinstance(error, FileNotFoundError):
                raise
            said = error.args[0] if error.args and isinstance(error.args[0], str) else error
            raise Unreachable(
                f"{self} could not be read: {one_line(said)}. Check the address and your access."
            ) from None


class S3Path(RemotePath):
    """Credentials, the region and AWS_ENDPOINT_URL come from each process's environment."""

    scheme = "s3"

    @property
    def system(self) -> pyarrow.fs.FileSystem:
        return _s3(self.key.parts[0], os.environ.get("AWS_ENDPOINT_URL"))


class GcsPath(RemotePath):
    scheme = "gs"

    @property
    def system(self) -> pyarrow.fs.FileSystem:
        return _gcs(os.environ.get("STORAGE_EMULATOR_HOST"))


class HubPath(RemotePath):
    """The key starts with datasets/OWNER/NAME, which @REVISION may follow."""

    scheme, root_parts = "hf", 3

    @property
    def _client(self) -> Any:
        return _hub(os.environ.get("HF_ENDPOINT"))

    @property
    def system(self) -> pyarrow.fs.FileSystem:
        return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(self._client))

    def why_missing(self) -> str | None:
        fix = "Check its name; if it is private or gated, set HF_TOKEN."
        return super().why_missing() and f"there is no data set {self.bucket}. {fix}"

    def look_anew(self) -> None:
        self._client.invalidate_cache()

    def etag(self) -> str:
        with self._asking():
            return str(self._client.info(str(self.key))["blob_id"])


@dataclass(frozen=True, order=True)
class WebPath(RemotePath):
    """One file. It is read by way of `local_copies.on_disk`."""

    url: str = ""

    scheme = "https"

    @classmethod
    def of(cls, url: str) -> Self:
        name = PurePosixPath(unquote(urlsplit(url).path)).name
        return cls(PurePosixPath("web", name.strip(".") or "index"), url=url)

    def __str__(self) -> str:
        return self.url

    def exists(self) -> bool:
        return self.is_file()

    def is_file(self) -> bool:
        return bool(self.url) and self._headers is not None

    def is_dir(self) -> bool:
        return False

    def why_missing(self) -> str | None:
        return f"there is no {self}. Give the address of one file; a list may hold several."

    def stat(self) -> Status:
        headers = self._headers or {}
        told = None if "Content-Encoding" in headers else headers.get("Content-Length")
        return Status(int(told or self._content[0]), 0)

    def etag(self) -> str:
        marks = [(self._headers or {}).get(name) for name in ("ETag", "Last-Modified")]
        return f"{self.url} {marks} {self.stat().st_size}" if any(marks) else self._content[1]

    def download(self, file: Path) -> None:
        with self._get() as response, file.open("wb") as copy:
            response.raise_for_status()
            shutil.copyfileobj(response.raw, copy, _READ_BYTES)

    @cached_property
    def _headers(self) -> Any:
        """None if there is no such file. It is asked once, so that a job sees one version."""
        with self._get() as response:
            if response.status_code in (404, 410):
                return None
            response.raise_for_status()
            if response.status_code != 200:
                raise ValueError(
                    f"the server answered {response.status_code}, and not with all of it"
                )
            if "html" in response.headers.get("Content-Type", "") and not self.suffix.startswith(
                ".htm"
            ):
                raise ValueError("it is a web page. Give the address of the file itself")
            return response.headers

    @cached_property
    def _content(self) -> tuple[int, str]:
        """Its size and its hash, for a server that tells neither."""
        with self._get() as response:
            hashed, size = hashlib.sha256(), 0
            while chunk := response.raw.read(_READ_BYTES):
                hashed.update(chunk)
                size += len(chunk)
        return size, hashed.hexdigest()

    @contextmanager
    def _get(self) -> Iterator[Any]:
        import requests

        as_stored = {"Accept-Encoding": "identity"}
        with (
            self._asking(),
            requests.get(
                self.url, headers=as_stored, stream=True, timeout=_ANSWER_SECONDS
            ) as reply,
        ):
            # Some compress all the same, and some say so of a file that is stored compressed.
            reply.raw.decode_content = not self.suffix.lower().startswith(".gz")
            yield reply


@cache
def _s3(bucket: str, endpoint: str | None) -> pyarrow.fs.FileSystem:
    """Arrow reads the endpoint itself. It is an argument so that a change of it takes effect."""
    return pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")[0]


@cache
def _gcs(emulator: str | None) -> pyarrow.fs.FileSystem:
    patience = timedelta(seconds=_ANSWER_SECONDS)
    if emulator:
        scheme, _, host = emulator.rpartition("://")
        server = {"endpoint_override": host, "scheme": scheme or "http"}
        return pyarrow.fs.GcsFileSystem(anonymous=True, retry_time_limit=patience, **server)
    # With no credentials, Google's client would wait for a metadata server that is not there.
    machine, login = Path("/sys/class/dmi/id/product_name"), Path.home() / ".config" / "gcloud"
    is_known = (
        "GOOGLE_APPLICATION_CREDENTIALS" in os.environ
        or (login / "application_default_credentials.json").exists()
        or (machine.exists() and "Google" in machine.read_text())
    )
    return pyarrow.fs.GcsFileSystem(anonymous=not is_known, retry_time_limit=patience)


@cache
def _hub(endpoint: str | None) -> Any:
    """Its own cache of instances would give each thread one with listings of its own."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


def _status(info: FileInfo) -> Status | None:
    return Status(info.size, info.mtime_ns or 0) if info.is_file else None


def _copy(source: str, origin: pa.fs.FileSystem, target: str, goal: pa.fs.FileSystem) -> None:
    pyarrow.fs.copy_files(source, target, source_filesystem=origin, destination_filesystem=goal)
