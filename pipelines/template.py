"""A prompt's template. It is parsed, and nothing in it is evaluated."""

import re
from dataclasses import dataclass
from string import Formatter
from typing import Literal, Self

from pipelines.sources.records import LABEL

MAX_CHARACTERS = 10_000
_SPELLED = re.compile(r"\[(MASK|SEP|CLS)\]|<mask>|</?s>")
_BRACES = "Write {field}, {field:32}, {mask}, {sep} or {soft:4}, and {{ or }} for a brace itself."


@dataclass(frozen=True)
class Field:
    name: str
    limit: int | None = None  # in tokens


@dataclass(frozen=True)
class Marker:
    kind: Literal["mask", "sep", "soft"]
    count: int = 1


@dataclass(frozen=True)
class Run:
    """The text and fields between two markers, which a tokenizer would see as one string."""

    texts: tuple[str, ...]  # before each field, and after the last
    fields: tuple[Field, ...]
    marker: Marker | None  # what follows

    def trim(self, text: str) -> str:
        """A mask or a soft token takes the space before it, as a word in its place would."""
        return text.rstrip() if self.marker and self.marker.kind != "sep" else text


@dataclass(frozen=True)
class Template:
    runs: tuple[Run, ...]

    @classmethod
    def parse(cls, template: str) -> Self:
        """Raises ValueError."""
        if len(template) > MAX_CHARACTERS:
            raise ValueError(f"it has over {MAX_CHARACTERS:,} characters. Shorten it.")
        try:
            pieces = list(Formatter().parse(template))
        except ValueError:
            raise ValueError(f"its braces do not pair up. {_BRACES}") from None
        runs, texts, fields = [], [""], list[Field]()
        for literal, name, number, conversion in pieces:
            texts[-1] += literal
            if spelled := _SPELLED.search(literal):
                raise ValueError(
                    f"{spelled[0]} would be plain text. Write {{mask}} or {{sep}}; "
                    "the opening and closing tokens are added for you."
                )
            if name is None:
                continue
            part = _placeholder(name.strip(), (number or "").strip(), conversion)
            if isinstance(part, Field):
                texts, fields = [*texts, ""], [*fields, part]
            else:
                runs.append(Run(tuple(texts), tuple(fields), part))
                texts, fields = [""], []
        parsed = cls((*runs, Run(tuple(texts), tuple(fields), None)))
        if (masks := parsed.count("mask")) != 1:
            raise ValueError(f"it must hold {{mask}} once, not {masks} times.")
        if not parsed.fields:
            raise ValueError("it reads nothing from the data. Add a column's name, as in {text}.")
        return parsed

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field.name for run in self.runs for field in run.fields))

    def count(self, kind: str) -> int:
        return sum(run.marker.count for run in self.runs if run.marker and run.marker.kind == kind)


def _placeholder(name: str, number: str, conversion: str | None) -> Field | Marker:
    if not name or conversion or not re.fullmatch(r"([1-9][0-9]{0,3})?", number):
        written = f"{name}{f'!{conversion}' if conversion else ''}{':' * bool(number)}{number}"
        raise ValueError(f"{{{written}}} is not understood. {_BRACES} Numbers go up to 9999.")
    match name.lower():
        case "mask" | "sep" if number:
            raise ValueError(f"{{{name}}} is one token, and takes no number.")
        case "mask" | "sep" | "soft" as kind:
            return Marker(kind, int(number or 1))
        case lowered if lowered == LABEL:
            raise ValueError("{label} would show the model its answer. Write {mask} there.")
    return Field(name, int(number) if number else None)
