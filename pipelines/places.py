"""Where a file is: on a disk, or on S3. Both kinds answer to the same part of pathlib."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.fs
from fsspec.utils import glob_translate
from pyarrow.fs import FileInfo, FileSelector, FileType

_READ_BYTES, _THREADS = 1 << 20, 16

Item = TypeVar("Item")
Result = TypeVar("Result")


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class S3Path:
    """Credentials, the region and AWS_ENDPOINT_URL come from each process's environment."""

    key: PurePosixPath  # with the bucket
    listed: Status | None = field(default=None, compare=False)  # which saves asking again

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str | PurePosixPath) -> "S3Path":
        return S3Path(self.key / name)

    @property
    def system(self) -> pyarrow.fs.S3FileSystem:
        return _file_system(self.key.parts[0], os.environ.get("AWS_ENDPOINT_URL"))

    @property
    def bucket(self) -> "S3Path":
        return S3Path(PurePosixPath(self.key.parts[0]))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parents(self) -> list["S3Path"]:
        return [S3Path(parent) for parent in self.key.parents[:-1]]

    @property
    def parent(self) -> "S3Path":
        return next(iter(self.parents), self)

    def relative_to(self, other: "Place") -> PurePosixPath:
        return self.key.relative_to(str(other).removeprefix("s3://"))

    def as_uri(self) -> str:
        return str(self)

    def exists(self) -> bool:
        return self._info().type != FileType.NotFound

    def is_file(self) -> bool:
        return bool(self.listed) or self._info().type == FileType.File

    def is_dir(self) -> bool:
        return not self.listed and self._info().type == FileType.Directory

    def stat(self) -> Status:
        if status := self.listed or _status(self._info()):
            return status
        raise FileNotFoundError(f"{self} does not exist")

    def etag(self) -> str:
        """S3's own digest of the object."""
        with self.system.open_input_file(str(self.key)) as stream:
            return str(stream.metadata()["ETag"].decode())

    def iterdir(self, *, recursive: bool = False) -> Iterator["S3Path"]:
        selector = FileSelector(str(self.key), allow_not_found=True, recursive=recursive)
        for info in self.system.get_file_info(selector):
            yield S3Path(PurePosixPath(info.path), _status(info))

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        matches = re.compile(glob_translate(pattern)).match
        below = self.iterdir(recursive="/" in pattern or "**" in pattern)
        return (path for path in below if matches(str(path.relative_to(self))))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return BufferedReader(open_arrow(self), _READ_BYTES)

    def read_bytes(self) -> bytes:
        with open_arrow(self) as stream:
            return bytes(stream.read())

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def upload(self, file: Path) -> None:
        """The object appears whole, or not at all."""
        _copy(str(file), pyarrow.fs.LocalFileSystem(), str(self.key), self.system)

    def download(self, file: Path) -> None:
        _copy(str(self.key), self.system, str(file), pyarrow.fs.LocalFileSystem())

    def _info(self) -> FileInfo:
        return self.system.get_file_info(str(self.key))


Place: TypeAlias = Path | S3Path


def place(given: "str | os.PathLike[str] | S3Path") -> Place:
    """From what a user wrote, to an absolute place. Raises ValueError."""
    if not (url := re.fullmatch(r"(\w[\w+]+):/(/?)(.*)", str(given), re.DOTALL)):
        return Path(str(given)).expanduser().absolute()
    scheme, second_slash, key = url.groups()
    if scheme.lower() != "s3":
        raise ValueError(f"{scheme}:// cannot be used. Give a path, or s3://BUCKET/PATH.")
    if re.match(r"[^/]*[:@]", key):
        raise ValueError(
            "give s3://BUCKET/PATH alone. Credentials belong in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL."
        )
    if not (second_slash and re.fullmatch(r"[\w.-]+", key.partition("/")[0])):
        raise ValueError("it names no bucket. Give s3://BUCKET/PATH.")
    return S3Path(PurePosixPath(key))


def open_arrow(file: Place) -> pa.NativeFile:
    """For Arrow's own readers."""
    if isinstance(file, S3Path):
        return file.system.open_input_file(str(file.key))
    return pa.OSFile(str(file))


def is_outage(error: Exception) -> bool:
    """Whether the store failed. Arrow raises OSError for that, and for a damaged file too."""
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError):
        return False
    return error.errno is not None or "AWS Error" in str(error)


def children(folder: Place) -> list[Place]:
    """None, if the folder does not exist."""
    return list(folder.glob("*"))


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps in threads, since a request to S3 is mostly a wait."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(function, items))


@cache
def _file_system(bucket: str, endpoint: str | None) -> pyarrow.fs.S3FileSystem:
    """Arrow reads the endpoint itself. It is an argument so that a change of it takes effect."""
    return pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")[0]


def _status(info: FileInfo) -> Status | None:
    return Status(info.size, info.mtime_ns) if info.is_file else None


def _copy(source: str, origin: pa.fs.FileSystem, target: str, goal: pa.fs.FileSystem) -> None:
    pyarrow.fs.copy_files(source, target, source_filesystem=origin, destination_filesystem=goal)
