"""JSON: an object a line, or one array of them. Fields that are not read may hold anything."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

from pipelines.sources import lines
from pipelines.sources.columns import Wanted, find_column, takes_numbers
from pipelines.sources.json_array import array_items
from pipelines.sources.lines import DamagedLine, TextFile
from pipelines.sources.records import File, Malformed, Records, Span, to_records

MAX_DEPTH = 200
_SAMPLE = 100  # records, from which a file's columns are known
_FIX = 'Write one object a line, such as {"text": "..."}, or one array of objects.'
_TOO_DEEP = f"the JSON is nested over {MAX_DEPTH} levels deep. Flatten it."
_ABSENT = object()

Parsed = Iterator[tuple[int, dict[str, Any] | Malformed]]
Namer = Callable[[int], str]
Sampler = Callable[[], Sequence[dict[str, Any]]]


def columns(file: File, wanted: Wanted) -> dict[str, str]:
    if not (sample := _sample(file)):
        return wanted.placeholders
    names = [name for record in sample for name in _names(record)]
    nested = (name for name in wanted.names if "." in name)
    names += [name for name in nested if any(_get(one, name) is not _ABSENT for one in sample)]
    if len(sample) == 1 and not _is_array(file):
        for key, value in sample[0].items():
            if isinstance(value, list) and value[1:] and not wanted.recognize(set(names)):
                raise ValueError(
                    f'it is one object, whose "{key}" is a list. If those are the records, write '
                    f"them as a file of their own. {_FIX}"
                )
    spellings = {name.strip().casefold(): name for name in reversed(names)}
    return wanted.among(list(dict.fromkeys([*_names(sample[0]), *reversed(spellings.values())])))


def cut(file: File, size: int) -> Iterator[Span]:
    return iter([(0, None)]) if _is_array(file) else lines.cut(file, size)


def read(file: File, span: Span) -> Iterator[Records]:
    sample = cache(partial(_sample, file))  # Only a record that lacks a field needs it.

    def cells(record: dict[str, Any] | Malformed) -> list[str] | Malformed:
        try:
            if isinstance(record, Malformed):
                return record
            return [_cell(file, record, field, sample) for field in file.columns]
        except ValueError as error:
            return Malformed(str(error))

    parsed, name_place = _records(file, span)
    return to_records(file, ((place, cells(record)) for place, record in parsed), name_place)


def looks_like_json(file: File) -> bool:
    """Whether it starts as an object with a named field does, alone or in an array."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', TextFile.of(file).opening()))


def _is_array(file: File) -> bool:
    return bool(re.match(r"\s*\[\s*[{\]]", TextFile.of(file).opening()))


def _records(file: File, span: Span) -> tuple[Parsed, Namer]:
    text = TextFile.of(file)
    if _is_array(file):
        items = enumerate(array_items(text), start=1)
        return ((number, _checked(item, raw)) for number, (item, raw) in items), "item {}".format
    return ((at, _parse(line)) for at, line in text.lines(*span) if line.strip()), text.name


def _sample(file: File) -> list[dict[str, Any]]:
    (parsed, name_place), sample = _records(file, (0, None)), []
    for place, record in islice(parsed, _SAMPLE):
        if not isinstance(record, Malformed):
            sample.append(record)
        elif not (sample or file.allowance):
            raise file.error(name_place(place), record.problem)
    return sample


def _parse(line: str) -> dict[str, Any] | Malformed:
    if isinstance(line, DamagedLine):
        return Malformed(line.problem)
    try:
        return _checked(json.loads(line), line)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return Malformed(f"not JSON at column {error.colno}: {problem}. {_FIX}")
    except RecursionError:
        return Malformed(_TOO_DEEP)
    except ValueError:  # Python refuses a number of thousands of digits.
        return Malformed("a number in it is too long. Put that in quotes.")


def _checked(value: Any, raw: str) -> dict[str, Any] | Malformed:
    if not isinstance(value, dict):
        return Malformed(f"this is JSON, but not an object. {_FIX}")
    if raw.count("{") + raw.count("[") <= MAX_DEPTH:
        return value
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inner = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [one for one in inner if isinstance(one, dict | list)]):
            return value
    return Malformed(_TOO_DEEP)


def _names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield prefix + key
        if isinstance(value, dict) and prefix.count(".") < 3:  # Deeper ones are found by name.
            yield from _names(value, f"{prefix}{key}.")


def _get(value: Any, name: str) -> Any:
    """A key with dots in it comes before a path of those keys. A number picks from a list."""
    if isinstance(value, dict) and (key := name if name in value else find_column(name, value)):
        return value[key]
    first, _, rest = name.partition(".")
    if isinstance(value, list) and first.isdecimal() and int(first) < len(value):
        inner = value[int(first)]
    elif isinstance(value, dict) and (key := find_column(first, value)):
        inner = value[key]
    else:
        return _ABSENT
    return _get(inner, rest) if rest and inner is not None else inner


def _cell(file: File, record: dict[str, Any], field: str, sample: Sampler) -> str:
    if (value := _get(record, column := file.columns[field])) is _ABSENT:
        # Spark leaves a null field out. With a field of another name, the text may be in that.
        own, others = (
            set(_names(record)),
            (one for one in sample() if _get(one, column) is not _ABSENT),
        )
        if any(own <= set(_names(other)) for other in others):
            return ""
        raise Wanted(file.columns).lacking(field, _names(record))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if takes_numbers(field) and isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        many = isinstance(value, list | dict)
        fix = f"A record has one value there; name a nested one as {column}.KEY. {_FIX}"
        raise ValueError(
            f'"{column}" is {json.dumps(value)[:40]}, not text. '
            f"{fix if many else 'Put it in quotes.'}"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise ValueError(f'"{column}" holds half a character, {half}. Remove it.') from None
    return value
