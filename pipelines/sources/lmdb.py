"""LMDB, as a single file or a folder. A value is UTF-8 or, as in Uni-Core, a pickled string.

Records come shortest key first, then by bytes, which for decimal counters is numeric order.
"""

import pickletools
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import lmdb

from pipelines.errors import InputError, one_line
from pipelines.local_copies import on_disk
from pipelines.sources.columns import Wanted
from pipelines.sources.records import (
    MAX_RECORD_BYTES,
    TOO_LONG,
    File,
    Malformed,
    Records,
    Span,
    to_records,
)

_STRING_OPCODES = {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_FRAMING_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
# "Mrs." is a valid pickle too. Real ones hold control bytes or one of these, as prose does not.
_TELLTALE_OPCODES = {"PROTO", "PUT", "BINPUT", "GLOBAL", "INST", "INT", "LONG", "FLOAT"}


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    return wanted.unnamed()


def cut(file: File, size: int) -> Iterator[Span]:
    with _open(file) as (cursor, entries):
        count = max(1, entries * size // file.path.stat().st_size)
        for key in islice(_walk(cursor, b"\0"), 0, None, count):
            yield key.hex(), count


def read(file: File, span: Span) -> Iterator[Records]:
    first, count = span
    with _open(file) as (cursor, _):
        keys = islice(_walk(cursor, bytes.fromhex(first)), count)
        yield from to_records(file, ((k, _cells(file, k, cursor.value())) for k in keys), _name)


def _name(key: bytes) -> str:
    return f"key {key.decode(errors='backslashreplace')}"


@contextmanager
def _open(file: File) -> Iterator[tuple[Any, int]]:
    """A cursor and the number of records. lmdb lets a process open a file only once at a time."""
    path = on_disk(file.path)
    try:
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as environment:
            stat = environment.stat()
            # Touching a page past the end of a mapped file kills the process with SIGBUS.
            if (environment.info()["last_pgno"] + 1) * stat["psize"] > path.stat().st_size:
                raise lmdb.Error("its end is missing")
            with environment.begin() as transaction:
                yield transaction.cursor(), stat["entries"]
    except lmdb.Error as error:
        raise InputError(
            f"{file.path} is not a whole LMDB file: {one_line(error)}. "
            "Copy it again, or set the source's format."
        ) from None


def _walk(cursor: Any, first: bytes) -> Iterator[bytes]:
    """Moves to each key from `first` on, in one sweep for each length of key."""
    length = len(first)
    while cursor.set_range(first):
        more = True
        while more:
            if len(key := cursor.key()) == length:
                yield key
            # Leap over the keys that extend this one, which belong to later sweeps.
            more = cursor.next() if len(key) < length else _leap(cursor, key[:length])
        if not _has_longer(cursor, length):
            return
        length, first = length + 1, b"\0"


def _leap(cursor: Any, prefix: bytes) -> bool:
    stem = prefix.rstrip(b"\xff")
    return bool(stem and cursor.set_range(stem[:-1] + bytes([stem[-1] + 1])))


def _has_longer(cursor: Any, length: int) -> bool:
    cursor.first()
    return any(len(key) > length for key in cursor.iternext(values=False))


def _cells(file: File, key: bytes, value: bytes) -> list[str] | Malformed:
    if len(value) > MAX_RECORD_BYTES:
        raise file.error(_name(key), TOO_LONG)
    try:
        text = _pickled_string(value)
        text = value.decode(file.encoding) if text is None else text
        return [text.encode().decode("utf-8-sig")]
    except UnicodeError:
        return Malformed(
            f"the value is neither {file.encoding.upper()} nor a whole pickled string. Store it as "
            "one of those, or set the source's encoding."
        )
    except ValueError as error:
        return Malformed(str(error))


def _pickled_string(value: bytes) -> str | None:
    """The string in a pickle, or None if `value` is no pickle. It is read, never unpickled."""
    if not value.endswith(b"."):
        return None
    try:
        opcodes = list(pickletools.genops(value))
    except ValueError:
        return None
    is_binary = min(value) < ord("\t")
    is_telltale = is_binary or any(op.name in _TELLTALE_OPCODES for op, *_ in opcodes)
    if opcodes[-1][2] != len(value) - 1 or not is_telltale:
        return None
    content = [
        (op.name, argument) for op, argument, _ in opcodes if op.name not in _FRAMING_OPCODES
    ]
    if len(content) != 1 or content[0][0] not in _STRING_OPCODES:
        raise ValueError(
            "the value is a pickle of something other than a string, and loading it could run "
            "code. Store the text as UTF-8 or as a pickled str."
        )
    return str(content[0][1])
