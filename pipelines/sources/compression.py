"""Reading a compressed file as the file that it holds. One that is cut short is an error."""

import lzma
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
    ".xz": "xz",
}
_BUFFER_BYTES = 1 << 16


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
            content = _Xz(stream) if codec == "xz" else pa.CompressedInputStream(stream, codec)
            yield BufferedReader(content, _BUFFER_BYTES)
        except (EOFError, OSError, lzma.LZMAError, pa.ArrowException) as error:
            if is_outage(error):
                raise
            raise InputError(
                f"{path} is not a whole {codec} file: {one_line(error)}. Copy it again; or, if it "
                f"is not compressed, take {path.suffix} from its name."
            ) from None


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
