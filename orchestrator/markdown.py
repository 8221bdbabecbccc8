"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from orchestrator.terminal import printable
from pipelines.errors import hide_passwords


def code(text: object) -> str:
    """Within a line. No link, picture, tag or table cell can start inside it."""
    plain = printable(hide_passwords(str(text))).replace("\n", "\\n").replace("|", "¦")
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{plain}{space}{fence}" if plain.strip() else ""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
