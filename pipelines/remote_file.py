"""A remote object as a file, each of whose reads outlasts an outage of the store."""

import os
from collections.abc import Callable
from contextlib import suppress
from io import RawIOBase
from typing import Any

import pyarrow as pa


class RemoteFile(RawIOBase):
    """Arrow's own file gives up within seconds, and does not retry a very short read at all."""

    def __init__(
        self, connect: Callable[[], pa.NativeFile], ask: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """`connect` opens the object. `ask` makes a request, and repeats it if it fails."""
        self._connect = connect
        self._ask = ask
        self._stream: pa.NativeFile | None = None
        self._position = 0
        self._size: int = self._request(lambda stream: stream.size())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        """Arrow calls this in place of `read`, which saves a copy."""
        return self._take(size, pa.NativeFile.read_buffer) or pa.py_buffer(b"")

    def readall(self) -> bytes:
        return self._take(-1, pa.NativeFile.read) or b""

    def readinto(self, target: Any) -> int:
        content = self.read_buffer(len(target))
        target[: content.size] = memoryview(content).cast("B")
        return int(content.size)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _take(self, size: int, read: Callable[[pa.NativeFile, int], Any]) -> Any:
        """Return what `read` gives for the next `size` bytes, or None at the end."""
        left = max(0, self._size - self._position)
        count = left if size < 0 else min(size, left)
        if not count:
            return None

        def fetch(stream: pa.NativeFile) -> Any:
            if stream.tell() != self._position:
                stream.seek(self._position)
            return read(stream, count)

        content = self._request(fetch)
        self._position += len(content)
        return content

    def _request(self, use: Callable[[pa.NativeFile], Any]) -> Any:
        def attempt() -> Any:
            if self._stream is None:
                self._stream = self._connect()
            try:
                return use(self._stream)
            except Exception as error:
                # A short read has no room for the store's reason. Opening it again shows that.
                self._disconnect()
                if "closed file" in str(error):  # All that Arrow says when GCS fails a download.
                    raise ConnectionError("the store did not send it") from None
                raise

        return self._ask(attempt)

    def _disconnect(self) -> None:
        if self._stream is not None:
            with suppress(OSError):
                self._stream.close()
        self._stream = None
