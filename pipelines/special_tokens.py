"""Which special tokens a text may spell: its source's `special_tokens`.

A recipe holds one tokenizer, and encodes the records of all sources. So the choice is made around
the call to the recipe, where it reaches a user's own recipe too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

SpecialTokens = Literal["none", "markers", "all"]

_CHOICE: ContextVar[SpecialTokens | None] = ContextVar("special_tokens", default=None)


@contextmanager
def spelling(choice: SpecialTokens) -> Iterator[None]:
    """Make tokenizers follow `choice` in this block. One that is made in it keeps the choice."""
    earlier = _CHOICE.set(choice)
    try:
        yield
    finally:
        _CHOICE.reset(earlier)


def current_choice(default: SpecialTokens = "markers") -> SpecialTokens:
    return _CHOICE.get() or default


def widest(choices: Iterable[SpecialTokens]) -> SpecialTokens:
    """Return the choice that recognizes the most tokens."""
    return max(choices, key=get_args(SpecialTokens).index)
