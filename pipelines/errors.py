"""Failures that are shown as a short message, with no traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class JobError(Exception):
    """The job cannot go on. The message says where, what, and what to do."""

    exit_code = 1

    def __str__(self) -> str:
        return hide_passwords(super().__str__())


class InputError(JobError):
    """A mistake in the spec or the data."""

    exit_code = 2


def hide_passwords(text: str) -> str:
    """In URIs: a password, a token that stands for the user, and a secret in the query."""
    text = re.sub(r"(://[^/:@\s]*:)\S*@", r"\1***@", text)
    text = re.sub(r"(https?://)[^/:@\s]+@", r"\1***@", text)
    secret = r"[\w-]{0,40}(?:password|passwd|pwd|secret|token|key|sig|signature)"
    return re.sub(rf"([?&;]{secret}=)[^&\s'\"]+", r"\1***", text, flags=re.IGNORECASE)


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
    return " ".join(hide_passwords(str(error)).split())[:300].rstrip(".")
