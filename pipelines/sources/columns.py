"""Which column of a file holds each field that a task reads."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pipelines.errors import listing
from pipelines.sources.records import LABEL

# No field of a template can have a colon in its name.
TEXT, PAIR, SOURCE, TARGET = "text", "text:2", "text:source", "text:target"
_USUAL = {
    TEXT: ["text", "sentence"],
    LABEL: ["label", "labels"],
    SOURCE: ["source", "src"],
    TARGET: ["target", "tgt"],
}
_UNNAMED = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")  # as pandas writes its index
# These are never taken for the text or the label.
_KEY = re.compile(r".*(ids?|idx|index|ur[li]|path|file(_?name)?|date|time(stamp)?)", re.IGNORECASE)

Fields = Mapping[str, str | None]
"""What a task reads, and the column that the job names for each, if it does."""


@dataclass(frozen=True)
class Wanted:
    """The methods raise ValueError, to which the caller adds the file."""

    fields: Fields
    training: Mapping[str, str] = field(default_factory=dict)  # the training data's columns

    def among(self, header: Collection[str]) -> dict[str, str]:
        """By name; or, if one field is left open and one column is left over, that column."""
        found = self.recognize(header)
        missing = [name for name in self.fields if name not in found]
        others = [c for c in header if not _UNNAMED.fullmatch(c) and c not in found.values()]
        for name in missing:
            if column := find_column(self._candidates(name)[0], found.values()):
                found[name] = column
                continue
            may_guess = name == LABEL or self.fields.keys() - {LABEL} in ({TEXT}, {SOURCE})
            is_alone = len(missing) == len(others) == 1 and not _KEY.fullmatch(others[0].strip())
            if self.fields[name] or not (may_guess and is_alone):
                raise self.lacking(name, header)
            found[name] = others[0]
        columns = {name: found[name] for name in self.fields}
        (column, uses), *_ = Counter(columns.values()).most_common()
        if uses > 1:
            raise ValueError(f'the job reads the column "{column}" as two things. Change one.')
        return columns

    def recognize(self, header: Collection[str]) -> dict[str, str]:
        """The columns that have a known name. Labels are among them even where none is read."""
        found: dict[str, str] = {}
        # What the job names comes first: its text may be in a column called "label".
        for name in sorted({*self.fields, LABEL}, key=lambda n: (not self.fields.get(n), n)):
            free = [c for c in header if self.fields.get(name) or c not in found.values()]
            columns = (find_column(candidate, free) for candidate in self._candidates(name))
            if column := next(filter(None, columns), None):
                found[name] = column
        return found

    def unnamed(self, *, labelled: bool = False) -> dict[str, str]:
        """For a format whose records have one text and no columns."""
        if LABEL in self.fields and not labelled:
            raise ValueError(
                "it is read as plain text, which has no labels. Use a table, or say what it is: "
                "{path: ..., format: csv}, or tsv, jsonl or tagged."
            )
        if TARGET in self.fields:
            raise ValueError(
                "it has one text a record, but translation reads two. Name two aligned files, "
                "{source: FILE, target: FILE}, or use a table."
            )
        if len(texts := [self._candidates(n)[0] for n in self.fields if n != LABEL]) > 1:
            raise ValueError(
                f"it has one text a record, but the task reads {listing(texts)}. "
                "Use a table with those columns."
            )
        return self.placeholders

    @property
    def placeholders(self) -> dict[str, str]:
        """For a file that names no columns, as an empty one does not."""
        return {name: _USUAL.get(name, [name])[0] for name in self.fields}

    def lacking(self, name: str, header: Iterable[str]) -> ValueError:
        if name in (SOURCE, TARGET):
            fix = "Name the right ones: {path: ..., source: COLUMN, target: COLUMN}."
        elif name != LABEL and PAIR in self.fields:
            fix = "Name the right ones: {path: ..., text: [COLUMN, COLUMN]}."
        elif name == LABEL or len(self.fields.keys() - {LABEL}) == 1:
            fix = f"Name the right one: {{path: ..., {LABEL if name == LABEL else TEXT}: COLUMN}}."
        else:
            fix = "Rename the column, or the field that the task reads."
        wanted = self._candidates(name)[0]
        return ValueError(f'no column is called "{wanted}"; it has {listing(header)}. {fix}')

    @property
    def names(self) -> list[str]:
        """Every name that is looked for."""
        return [candidate for name in self.fields for candidate in self._candidates(name)]

    def _candidates(self, name: str) -> list[str]:
        if named := self.fields.get(name):
            return [named]
        return [*filter(None, [self.training.get(name)]), *_USUAL.get(name, [name])]


def takes_numbers(field: str) -> bool:
    """A label or a template's field may be a number. A text that is one is a wrong column."""
    return field not in (TEXT, PAIR)


def find_column(wanted: str, header: Collection[str]) -> str | None:
    """Whatever its letter case and outer spaces."""
    found = [column for column in header if column == wanted] or [
        column for column in header if column.strip().casefold() == wanted.strip().casefold()
    ]
    if len(found) > 1:
        raise ValueError(f'more than one column is called "{wanted}". Rename one.')
    return found[0] if found else None
