"""Failures that are shown as a short message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class JobError(Exception):
    """The job cannot go on. The message says where, what, and what to do."""

    exit_code = 1


class InputError(JobError):
    """A mistake in the spec or the data."""

    exit_code = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them if none is near."""
    choices = sorted(choices)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from {', '.join(choices)}."


def listing(names: Iterable[str], most: int = 20) -> str:
    """Users' names of columns or labels, short enough for a message."""
    names = [name[:60] or '""' for name in names]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"


def one_line(error: object) -> str:
    """A library's error, short enough to stand inside a message of ours."""
    return " ".join(str(error).split())[:300].rstrip(".")
