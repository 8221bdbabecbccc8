"""Reading a compressed file as the file that it holds. One that is cut short is an error."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import PurePosixPath
from typing import IO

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
            if codec != "xz":
                yield BufferedReader(pa.CompressedInputStream(stream, codec), _BUFFER_BYTES)
                return
            with lzma.open(stream) as content:
                yield content
                # lzma stops in silence where one of several streams has a damaged start.
                if not content.read(1) and stream.read(_BUFFER_BYTES).strip(b"\0"):
                    raise EOFError("it goes on with something else")
        except (EOFError, OSError, lzma.LZMAError, pa.ArrowException) as error:
            if is_outage(error):
                raise
            raise InputError(
                f"{path} is not a whole {codec} file: {one_line(error)}. Copy it again; or, if it "
                f"is not compressed, take {path.suffix} from its name."
            ) from None
