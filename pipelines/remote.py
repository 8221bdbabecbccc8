"""Files in a store or on the web, behind the part of pathlib that Samestep uses."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, cached_property
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, ClassVar, Literal, NamedTuple, Self, TypeVar
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.fs
from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo, FileSelector, FileType

from pipelines.errors import one_line
from pipelines.remote_file import RemoteFile
from pipelines.retries import may_pass, patiently

_READ_BYTES = 1 << 20
_PART_BYTES = 16 << 20
_ANSWER_SECONDS = 30
_GONE = re.compile("AWS Error NO_SUCH_KEY")  # deleted after it was opened
_GOOGLE_RETRIES = timedelta(seconds=2)  # Its client would retry for 15 minutes, without a word.

Result = TypeVar("Result")


class Unreachable(OSError):
    """A server has failed, whatever its client raised."""


class Refused(Unreachable):
    """A server has turned a request down, and would do so again."""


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
    def server(self) -> str:
        """A name for all the paths that one outage affects."""
        return str(self.bucket)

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

        def read_metadata() -> dict[str, bytes]:
            with self._connect() as stream:
                return dict(stream.metadata())

        metadata = self.ask(read_metadata)
        return str(next(filter(None, map(metadata.get, ("ETag", "crc32c", "generation")))).decode())

    def iterdir(self, *, recursive: bool = False) -> Iterator[Self]:
        selector = FileSelector(str(self.key), allow_not_found=True, recursive=recursive)
        found = self.ask(lambda: self.system.get_file_info(selector))
        return (type(self)(PurePosixPath(info.path), _status(info)) for info in found)

    def glob(self, pattern: str) -> Iterator[Self]:
        matches = re.compile(glob_translate(pattern)).match
        below = self.iterdir(recursive="/" in pattern or "**" in pattern)
        return (path for path in below if matches(str(path.relative_to(self))))

    def open_arrow(self) -> pa.NativeFile:
        return pa.PythonFile(RemoteFile(self._connect, self.ask), "r")

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return BufferedReader(RemoteFile(self._connect, self.ask), _READ_BYTES)

    def read_bytes(self) -> bytes:
        with RemoteFile(self._connect, self.ask) as stream:
            return stream.readall()

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def upload(self, file: Path) -> None:
        """The object appears whole, or not at all."""
        raise NotImplementedError

    def download(self, file: Path) -> None:
        with RemoteFile(self._connect, self.ask) as stream, file.open("wb") as copy:
            while content := stream.read_buffer(_PART_BYTES):
                copy.write(content)

    def delete(self) -> None:
        """Delete the object, or all the objects of the folder."""
        if self.is_dir():
            self.ask(lambda: self.system.delete_dir(str(self.key)), "deleted")
        else:
            self.ask(lambda: self.system.delete_file(str(self.key)), "deleted")

    def ask(self, request: Callable[[], Result], verb: str = "read") -> Result:
        """Make a request about this path, and repeat it for as long as an outage may last."""
        try:
            return patiently(request, self.server)
        except Exception as error:  # each client of a server fails in its own ways
            said = error.args[0] if error.args and isinstance(error.args[0], str) else error
            failure = f"{self} could not be {verb}: {one_line(said)}."
            if may_pass(error):
                raise Unreachable(f"{failure} Check the address, or try again later.") from None
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if is_full or isinstance(error, FileNotFoundError | MemoryError):
                raise
            if _GONE.search(str(error)):
                raise FileNotFoundError(f"{self} does not exist") from None
            raise Refused(f"{failure} Check the address and your access.") from None

    def _connect(self) -> pa.NativeFile:
        return self.system.open_input_file(str(self.key))

    def _info(self) -> FileInfo:
        return self.ask(lambda: self.system.get_file_info(str(self.key)))


class S3Path(RemotePath):
    """Credentials, the region and AWS_ENDPOINT_URL come from each process's environment."""

    scheme = "s3"

    @property
    def system(self) -> pyarrow.fs.FileSystem:
        return _s3(self.key.parts[0], os.environ.get("AWS_ENDPOINT_URL"))

    @property
    def client(self) -> Any:
        """boto3's, for what Arrow cannot do."""
        return _boto(os.environ.get("AWS_ENDPOINT_URL"))

    @property
    def address(self) -> tuple[str, str]:
        """The bucket's name and the object's."""
        bucket, _, key = str(self.key).partition("/")
        return bucket, key

    def upload(self, file: Path) -> None:
        # Arrow's copy_files hides a failed upload, and its streams publish an interrupted one.
        from boto3.s3.transfer import TransferConfig, create_transfer_manager

        def send() -> None:
            settings = TransferConfig(
                multipart_threshold=_PART_BYTES, multipart_chunksize=_PART_BYTES
            )
            with create_transfer_manager(self.client, settings) as transfers:
                transfers.upload(str(file), *self.address).result()

        self.ask(send, "written")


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
        return str(self.ask(lambda: self._client.info(str(self.key)))["blob_id"])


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

    @property
    def server(self) -> str:
        return urlsplit(self.url).netloc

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
        def fetch() -> None:
            with self._get() as response, file.open("wb") as copy:
                response.raise_for_status()
                shutil.copyfileobj(response.raw, copy, _READ_BYTES)

        self.ask(fetch)

    @cached_property
    def _headers(self) -> Any:
        """None if there is no such file. It is asked once, so that a job sees one version."""
        return self.ask(self._fetch_headers)

    @cached_property
    def _content(self) -> tuple[int, str]:
        """Its size and its hash, for a server that tells neither."""
        return self.ask(self._measure)

    def _fetch_headers(self) -> Any:
        with self._get() as response:
            status = response.status_code
            if status in (404, 410):
                return None
            response.raise_for_status()
            if status != 200:
                raise ValueError(f"the server answered {status}, and not with all of it")
            is_page = "html" in response.headers.get("Content-Type", "")
            if is_page and not self.suffix.startswith(".htm"):
                raise ValueError("it is a web page. Give the address of the file itself")
            return response.headers

    def _measure(self) -> tuple[int, str]:
        hashed = hashlib.sha256()
        size = 0
        with self._get() as response:
            response.raise_for_status()
            while chunk := response.raw.read(_READ_BYTES):
                hashed.update(chunk)
                size += len(chunk)
        return size, hashed.hexdigest()

    @contextmanager
    def _get(self) -> Iterator[Any]:
        import requests

        headers = {"Accept-Encoding": "identity"}
        with requests.get(self.url, headers=headers, stream=True, timeout=_ANSWER_SECONDS) as reply:
            # Some compress all the same, and some say so of a file that is stored compressed.
            reply.raw.decode_content = not self.suffix.lower().startswith(".gz")
            yield reply


@cache
def _s3(bucket: str, endpoint: str | None) -> pyarrow.fs.FileSystem:
    """Arrow reads the endpoint itself. It is an argument so that a change of it takes effect."""
    return pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")[0]


@cache
def _boto(endpoint: str | None) -> Any:
    """It too reads the endpoint itself."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session()
    settings = Config(
        retries={"mode": "standard"},
        connect_timeout=_ANSWER_SECONDS,
        request_checksum_calculation="when_required",  # which more stores understand
        signature_version=None if session.get_credentials() else UNSIGNED,  # as Arrow does
    )
    return session.client("s3", config=settings)


@cache
def _gcs(emulator: str | None) -> pyarrow.fs.FileSystem:
    if emulator:
        scheme, _, host = emulator.rpartition("://")
        server = {"endpoint_override": host, "scheme": scheme or "http"}
        return pyarrow.fs.GcsFileSystem(anonymous=True, retry_time_limit=_GOOGLE_RETRIES, **server)
    # With no credentials, Google's client would wait for a metadata server that is not there.
    machine, login = Path("/sys/class/dmi/id/product_name"), Path.home() / ".config" / "gcloud"
    is_known = (
        "GOOGLE_APPLICATION_CREDENTIALS" in os.environ
        or (login / "application_default_credentials.json").exists()
        or (machine.exists() and "Google" in machine.read_text())
    )
    return pyarrow.fs.GcsFileSystem(anonymous=not is_known, retry_time_limit=_GOOGLE_RETRIES)


@cache
def _hub(endpoint: str | None) -> Any:
    """Its own cache of instances would give each thread one with listings of its own."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


def _status(info: FileInfo) -> Status | None:
    return Status(info.size, info.mtime_ns or 0) if info.is_file else None
