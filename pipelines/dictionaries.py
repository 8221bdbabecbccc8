"""Reading a `dict.txt` or a `vocab.txt`: its tokens, in order of id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipelines.errors import InputError
from pipelines.sources.lines import TextFile

MAX_DICTIONARY_BYTES = 32 << 20
_OVERWRITE = " #fairseq:overwrite"
_PLAIN_ENTRY = re.compile(r"([^ \t]+)([ \t]+\d+)?")
_FAIRSEQ_ENTRY = re.compile(rf"(.*) \s*[+-]?\d+(?:_\d+)*({_OVERWRITE})?\s*")


@dataclass(frozen=True)
class Dictionary:
    tokens: list[str]
    has_counts: bool  # on every line, as fairseq writes them
    has_implied: bool  # whether `tokens` starts with the four that fairseq does not list


def read_dictionary(path: Path, implied: Sequence[str]) -> Dictionary:
    """Read a list of tokens, or else what only fairseq's rules allow, with `implied` first."""
    lines = _filled_lines(path)
    try:
        return _plain(path, lines)
    except InputError:
        fairseq_lines = sum(bool(_FAIRSEQ_ENTRY.fullmatch(line)) for line in lines.values())
        if fairseq_lines <= len(lines) / 2:
            raise
    return _fairseq(path, lines, implied)


def _filled_lines(path: Path) -> dict[int, str]:
    """Return the lines that are not blank, by their numbers."""
    lines = {}
    size = 0
    for number, line in enumerate(TextFile(path).read(), start=1):
        size += len(line) + 1
        if size > MAX_DICTIONARY_BYTES:
            raise InputError(
                f"{path} is over {MAX_DICTIONARY_BYTES >> 20} MiB. Is it a dictionary?"
            )
        if line.strip(" \t"):
            lines[number] = line
    if not lines:
        raise InputError(f"{path} lists no tokens. Write one `token` or `token count` a line.")
    return lines


def _plain(path: Path, lines: dict[int, str]) -> Dictionary:
    first_lines: dict[str, int] = {}
    has_counts = True
    for number, line in lines.items():
        entry = _PLAIN_ENTRY.fullmatch(line.strip(" \t"))
        if not entry:
            raise _bad_line(path, number, line, "`token` or `token count`")
        token, count = entry.groups()
        if token in first_lines:
            raise _repeated(path, number, token, first_lines[token], "Remove one.")
        first_lines[token] = number
        has_counts = has_counts and bool(count)
    return Dictionary(list(first_lines), has_counts, has_implied=False)


def _fairseq(path: Path, lines: dict[int, str], implied: Sequence[str]) -> Dictionary:
    """Give each line an id, as fairseq's `Dictionary.add_from_file` does.

    A token that is overwritten has two ids. A word uses the later one. A special token uses the
    earlier one, which fairseq's models know it by. The other id gets a name that no text spells.
    """
    tokens = list(implied)
    ids = {token: index for index, token in enumerate(implied)}
    line_numbers = list(lines)
    for number, line in lines.items():
        entry = _FAIRSEQ_ENTRY.fullmatch(line)
        if not entry:
            raise _bad_line(path, number, line, "`token count`")
        token, overwrites = entry.groups()
        fix = f"Remove this line, or end it with{_OVERWRITE}."
        if token in implied and not overwrites:
            raise InputError(f"{path}, line {number}: fairseq adds {token} by itself. {fix}")
        if token in ids and not overwrites:
            raise _repeated(path, number, token, line_numbers[ids[token] - len(implied)], fix)
        tokens.append(token)
        if token in implied:
            _retire(tokens, len(tokens) - 1)
            continue
        if token in ids:
            _retire(tokens, ids[token])
        ids[token] = len(tokens) - 1
    return Dictionary(tokens, has_counts=True, has_implied=True)


def _retire(tokens: list[str], index: int) -> None:
    tokens[index] = f"{tokens[index]} (unused {index})"


def _bad_line(path: Path, number: int, line: str, expected: str) -> InputError:
    return InputError(
        f"{path}, line {number}: expected {expected}, not {line.strip()[:60]!r}. "
        "Fix the line, or point tokenizer at a dictionary."
    )


def _repeated(path: Path, number: int, token: str, first: int, fix: str) -> InputError:
    return InputError(
        f"{path}, line {number}: {token!r} is on line {first} too, so it would have two ids. {fix}"
    )
