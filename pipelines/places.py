"""Where a file is: on a disk, or in a store. Both kinds answer to the same part of pathlib."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeAlias, TypeVar

import pyarrow as pa

from pipelines.errors import hide_passwords
from pipelines.remote import GcsPath, HubPath, RemotePath, S3Path, Unreachable, WebPath

_THREADS, _MAX_NAME_BYTES = 16, 255
_URL = re.compile(r"(\w[\w+]+):/(/?)(.*)", re.DOTALL)

Item = TypeVar("Item")
Result = TypeVar("Result")

Place: TypeAlias = Path | RemotePath


def place(given: "str | os.PathLike[str] | RemotePath") -> Place:
    """From what a user wrote, to an absolute place that can be written. Raises ValueError."""
    if not (url := _URL.fullmatch(str(given))):
        return _on_a_disk(str(given))
    if (scheme := url[1].lower()) != "s3":
        raise ValueError(f"{scheme}:// cannot be used here. Give a path, or s3://BUCKET/PATH.")
    secrets = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL"
    return S3Path(_in_a_bucket(url, secrets))


def source_place(given: str) -> Place:
    """Likewise for data, which is only read."""
    if not (url := _URL.fullmatch(given)):
        return place(given)
    match url[1].lower():
        case "s3":
            return place(given)
        case "gs" | "gcs":
            return GcsPath(_in_a_bucket(url, "the file that GOOGLE_APPLICATION_CREDENTIALS names"))
        case "hf" if re.match(r"datasets/[\w.-]+/[\w.-]+", url[3]):
            return HubPath(PurePosixPath(url[3]))
        case "hf":
            raise ValueError("give a data set's files: hf://datasets/OWNER/NAME/PATH.")
        case "http" | "https" if hide_passwords(given) != given:
            raise ValueError(
                "its address holds a secret, which would be stored with the run. Put a password "
                "in ~/.netrc, or download the file."
            )
        case "http" | "https":
            return WebPath.of(given)
    raise ValueError(
        f"{url[1]}:// cannot be read. Give a path, or s3://, gs://, hf://datasets/ or https://."
    )


def _on_a_disk(given: str) -> Path:
    if "\0" in given or max(map(len, os.fsencode(given).split(b"/"))) > _MAX_NAME_BYTES:
        raise ValueError(f"{given[:40]!r} cannot be a path. Give that of a file or a folder.")
    try:
        return Path(given).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"there is no home folder for {given}. Give the whole path.") from None


def _in_a_bucket(url: re.Match[str], secrets: str) -> PurePosixPath:
    scheme, second_slash, key = url.groups()
    if re.match(r"[^/]*[:@]", key):
        raise ValueError(f"give {scheme}://BUCKET/PATH alone. Credentials belong in {secrets}.")
    if not (second_slash and re.fullmatch(r"[\w.-]+", key.partition("/")[0])):
        raise ValueError(f"it names no bucket. Give {scheme}://BUCKET/PATH.")
    return PurePosixPath(key)


def open_arrow(file: Place) -> pa.NativeFile:
    """For Arrow's own readers."""
    return file.open_arrow() if isinstance(file, RemotePath) else pa.OSFile(str(file))


def is_outage(error: Exception) -> bool:
    """Whether the store failed. Arrow raises OSError for that, and for a damaged file too."""
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError):
        return False
    return error.errno is not None or isinstance(error, Unreachable)


def children(folder: Place) -> list[Place]:
    """None, if the folder does not exist."""
    return list(folder.glob("*"))


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps in threads, since a request to a store is mostly a wait."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(function, items))
