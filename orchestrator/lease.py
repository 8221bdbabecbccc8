"""A lock on S3: an object that its holder keeps changing, so that no two clocks need agree.

Every write is conditional on the version that the writer last saw. Of two that race, one fails.
"""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from pipelines.remote import S3Path
from pipelines.retries import http_status

_LOST_THE_RACE = (404, 409, 412)
_NOT_IMPLEMENTED = 501
_SETTLE_SECONDS = 2.0


@dataclass(frozen=True)
class Version:
    text: str
    etag: str


class Lease:
    def __init__(self, file: S3Path) -> None:
        self._file = file
        self._holder = uuid.uuid4().hex
        bucket, key = file.address
        self._object = {"Bucket": bucket, "Key": key}
        self._client = file.client

    def read(self) -> Version | None:
        """Return the lease as it stands, or None if nobody holds it."""

        def get() -> Version | None:
            try:
                found = self._client.get_object(**self._object)
            except self._client.exceptions.NoSuchKey:
                return None
            return Version(found["Body"].read().decode(errors="replace"), found["ETag"])

        return self._file.ask(get)

    def is_ours(self, version: Version | None) -> bool:
        return version is not None and version.text.startswith(self._holder)

    def replace(self, seen: Version | None) -> bool:
        """Write the lease as ours unless it is no longer `seen`. Return whether we hold it."""
        content = f"{self._holder} {uuid.uuid4().hex}".encode()
        condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
        was_conditional = self._change(self._client.put_object, condition, Body=content)
        if not (was_conditional or self.is_ours(seen)):
            time.sleep(_SETTLE_SECONDS)  # Of two that started together, the later writer stays.
        # A write whose answer was lost fails its condition when it is retried, yet it stands.
        return self.is_ours(self.read())

    def release(self) -> None:
        version = self.read()
        if version and self.is_ours(version):
            self._change(self._client.delete_object, {"IfMatch": version.etag})

    def _change(self, operation: Any, condition: dict[str, str], **more: Any) -> bool:
        """Return False if the store knows no conditions, and so made the change without."""

        def change() -> bool:
            try:
                operation(**self._object, **condition, **more)
            except ClientError as error:
                if http_status(error) == _NOT_IMPLEMENTED:
                    operation(**self._object, **more)
                    return False
                if http_status(error) not in _LOST_THE_RACE:
                    raise
            return True

        return self._file.ask(change, "written")
