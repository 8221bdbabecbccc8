"""Reading a compressed file as the file that it holds. One that is cut short is an error."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, RawIOBase
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

from pipelines.errors import InputError, one_line
from pipelines.local_copies import readable_in_parts
from pipelines.places import Place, is_outage

_CODECS = {
    **dict.fromkeys([".gz", ".gzip"], "gzip"),
    **dict.fromkeys([".zst", ".zstd"], "zstd"),
    ".bz2": "bz2",
    **dict.fromkeys([".xz", ".lzma"], "xz"),
}
_BUFFER_BYTES = 1 << 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ZSTD_WINDOW_BYTES = 1 << 31  # as `zstd --long=31` writes, and the largest that there is
_ZSTD_FEED_BYTES = 1 << 10  # which unpack to at most 32 MiB


def codec_of(path: Place) -> str | None:
    return _CODECS.get(path.suffix.lower())


def plain_name(path: Place | str) -> PurePosixPath:
    """Without the ending that says how it is compressed."""
    name = PurePosixPath(path if isinstance(path, str) else path.name)
    return name.with_suffix("") if name.suffix.lower() in _CODECS else name


@contextmanager
def unpacked(path: Place) -> Iterator[IO[bytes]]:
    with readable_in_parts(path).open("rb") as stream:
        if not (codec := codec_of(path)):
            yield stream
            return
        try:
            if not path.stat().st_size:
                raise EOFError("it is empty")
            yield BufferedReader(_content(stream, codec), _BUFFER_BYTES)
        except (EOFError, OSError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            if is_outage(error):
                raise
            raise InputError(
                f"{path} is not a whole {codec} file: {one_line(error)}. Copy it again; or, if it "
                f"is not compressed, take {path.suffix} from its name."
            ) from None


def _content(packed: IO[bytes], codec: str) -> Any:
    if codec == "xz":
        return _Xz(packed)
    if codec == "zstd":
        return _Joined(_from_zstd(packed))
    if codec == "gzip":
        return _Joined(_from_gzip(packed))
    return pa.CompressedInputStream(packed, codec)


def _from_gzip(packed: IO[bytes]) -> Iterator[bytes]:
    """Arrow refuses the zeros with which some writers fill a file's last block."""
    member = zlib.decompressobj(_GZIP_OR_ZLIB)
    while given := packed.read(_BUFFER_BYTES):
        while given:
            if member.eof:
                given = given.lstrip(b"\0")
                if not given:
                    break
                member = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield member.decompress(given, 16 * _BUFFER_BYTES)
            given = member.unused_data if member.eof else member.unconsumed_tail
    if not member.eof:
        raise EOFError("its end is missing")


def _from_zstd(packed: IO[bytes]) -> Iterator[bytes]:
    """Arrow refuses a window over 128 MiB, and zstandard's reader ends in silence at a cut."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    frame = decompressor.decompressobj()
    while chunk := packed.read(_BUFFER_BYTES):
        for start in range(0, len(chunk), _ZSTD_FEED_BYTES):
            given = chunk[start : start + _ZSTD_FEED_BYTES]
            while given:
                if frame.eof:
                    frame = decompressor.decompressobj()
                try:
                    content = frame.decompress(given)
                except zstandard.ZstdError as error:
                    raise OSError(str(error)) from None
                yield content
                given = frame.unused_data
    if not frame.eof:
        raise EOFError("its end is missing")


class _Joined(RawIOBase):
    """Parts of any size, as one stream."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = filter(None, parts)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._held:
            self._held = memoryview(next(self._parts, b""))
        size = min(len(buffer), len(self._held))
        buffer[:size] = self._held[:size]
        self._held = self._held[size:]
        return size


class _Xz(RawIOBase):
    """`lzma.open` ends in silence at padding between streams, and at a later, damaged one."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed, self._stream = packed, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            given = b""
            if self._stream.eof:
                given = self._stream.unused_data.lstrip(b"\0")
                while not given and (more := self._packed.read(_BUFFER_BYTES)):
                    given = more.lstrip(b"\0")
                if not given:
                    return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (given := self._packed.read(_BUFFER_BYTES)):
                raise EOFError("its end is missing")
            if content := self._stream.decompress(given, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
