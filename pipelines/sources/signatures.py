"""What a file's first bytes say that it is. They only ever lead to a message, never to a guess."""

import codecs
import re

from pipelines.errors import InputError
from pipelines.places import Place

OPENING_BYTES = 1024
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_BINARY = {
    rb"\x1f\x8b": "compressed with gzip. Add .gz to its name",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Add .zst to its name",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2. Add .bz2 to its name",
    rb"\xfd7zXZ": "compressed with xz. Add .xz to its name",
    rb"PK\x03\x04": "a ZIP archive, as office documents are. Unpack it, or save it as text or CSV",
    rb"(?s).{257}ustar[ \0]": "a tar archive. Unpack it",
    rb"PAR1\x15": "Parquet. Add .parquet to its name",
    rb"%PDF-\d": "a PDF. Extract its text",
    rb"\x89PNG|\xff\xd8\xff|\xd0\xcf\x11\xe0|\x7fELF": "not text. Leave it out",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNMARKED = {rb"([^\0]\0){4}": "utf-16-le", rb"(\0[^\0]){4}": "utf-16-be"}


def refuse_pointer(path: Place, opening: bytes) -> None:
    if opening.startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not the data. Fetch that with git lfs pull."
        )


def require_text(path: Place, encoding: str | None, opening: bytes) -> None:
    """`encoding` is None for a file that is no source, and so must be UTF-8."""
    refuse_pointer(path, opening)
    for pattern, kind in _BINARY.items():
        if re.match(pattern, opening):
            raise InputError(f"{path} is a binary file: it is {kind}.")
    given = encoding or "utf-8"
    marked = next((name for mark, name in _MARKS.items() if opening.startswith(mark)), None)
    seen = marked or next((name for one, name in _UNMARKED.items() if re.match(one, opening)), None)
    is_swapped = marked and given.endswith("-be" if opening[0] == 0xFF else "-le")
    if seen and (is_swapped or not given.startswith(seen)):
        other = f", or set the source's encoding: {{path: ..., encoding: {seen}}}" * bool(encoding)
        raise InputError(
            f"{path}, line 1: it is {seen.upper()}, but is read as {given.upper()}. "
            f"Save it as UTF-8{other}."
        )
    if opening and not marked and given in ("utf-16", "utf-32"):
        raise InputError(
            f"{path}, line 1: it lacks the byte-order mark that {given.upper()} starts with. If it "
            f"is that, set the source's encoding to {given}-le or {given}-be."
        )
    if b"\0" in opening.partition(b"\n")[0] and not given.startswith(("utf-16", "utf-32")):
        raise InputError(
            f"{path}, line 1: it holds NUL bytes, so it is a binary file or UTF-16. Leave it out, "
            "or save it as UTF-8 text."
        )
