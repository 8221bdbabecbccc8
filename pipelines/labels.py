"""Labels are text. A model knows each by its place in the job's list."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipelines.dataset import Dataset
from pipelines.errors import InputError, listing
from pipelines.sources.records import LABEL, Records

MAX_LABELS = 10_000
_DISTINCT_RECORDS = 100  # So many records, each with a label of its own, are a column of ids.
_FRACTIONS = 10  # More labels that are fractions are scores, and not stars and half stars.


def as_labels(given: Iterable[Any]) -> tuple[str, ...]:
    """From a job, where YAML has made numbers of some. Raises ValueError."""
    if not all(isinstance(label, str | int | float) for label in given):
        raise ValueError("a label is a word or a number. Put it in quotes.")
    labels = tuple(one.strip() if isinstance(one, str) else json.dumps(one) for one in given)
    if not 2 <= len(labels) <= MAX_LABELS or not all(labels):
        raise ValueError(f"give from 2 to {MAX_LABELS:,} labels, none of them empty.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f'the label "{repeated[0]}" is there twice. Remove one.')
    return labels


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, and then words by code point."""

    def rank(label: str) -> tuple[float, str]:
        return float(label) if re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", label) else np.inf, label

    return tuple(sorted(labels, key=rank))


def fold(label: str) -> str:
    """What two spellings of one label share. pandas writes 1 as 1.0 in a column with gaps."""
    plain = unicodedata.normalize("NFKC", label).strip().casefold()
    return re.sub(r"(?<=[0-9])\.0$|(?<=\w)\.$", "", plain)


def find_labels(data: Dataset) -> tuple[str, ...]:
    """Reads all of the data, since a file may be sorted by label."""
    spellings: dict[str, str] = {}
    count = 0
    for chunk in data.records():
        records = chunk.filter(np.any([[bool(t.strip()) for t in one] for one in chunk.texts], 0))
        cells = [cell.strip() for cell in records[LABEL]]
        count += sum(map(bool, cells))
        for label in dict.fromkeys(filter(None, cells)):
            if (first := spellings.setdefault(fold(label), label)) != label:
                raise records.error(
                    cells.index(label),
                    f'the label "{label}" is "{first}" elsewhere. List the labels in task.labels: '
                    "with one spelling if they are the same, or with both.",
                )
        if len(spellings) > MAX_LABELS or len(spellings) == count > _DISTINCT_RECORDS:
            raise InputError(
                f'{records.file.path}: the column "{records.file.columns[LABEL]}" has '
                f"{len(spellings):,} values in {count:,} records, too many for labels. "
                "Name the right one, {path: ..., label: COLUMN}, or list them in task.labels."
            )
    if len(spellings) < 2:
        raise InputError(
            f"{data.name}: a classifier needs two labels, and its records with text have "
            f"{'only ' * len(spellings)}{listing(spellings.values())}. Check the source."
        )
    if sum(bool(re.fullmatch(r"[+-]?[0-9]*\.[0-9]+", one)) for one in spellings) > _FRACTIONS:
        raise InputError(
            f"{data.name}: its labels look like scores ({listing(spellings.values(), 4)}), and "
            "there is no regression. If they are classes, list them in task.labels."
        )
    return in_order(spellings.values())


def label_ids(records: Records, labels: Sequence[str], key: str) -> np.ndarray:
    """`key` is where the job lists `labels`. Another spelling counts if only one label has it."""
    exact, folds = {label: index for index, label in enumerate(labels)}, list(map(fold, labels))
    counts = Counter(folds)
    loose = {folded: index for index, folded in enumerate(folds) if counts[folded] == 1}
    cells = [cell.strip() for cell in records[LABEL]]
    ids = {cell: exact.get(cell, loose.get(fold(cell))) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, index in ids.items() if index is None):
        problem = (
            f'the label "{cell[:60]}" is not one of {listing(labels)}. '
            f"Fix the record, or add it to {key}."
        )
        raise records.error(
            cells.index(cell), problem if cell else "it has no label. Add one, or remove it."
        )
    return np.array([ids[cell] for cell in cells], np.int32)
