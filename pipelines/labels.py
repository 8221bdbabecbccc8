"""Labels are text. A model knows each by its place in the job's list."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipelines.dataset import Dataset
from pipelines.errors import InputError, listing
from pipelines.sources.records import LABEL, File, Records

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
    """Return the names of ClassLabel columns in their order, and then the other labels in ours."""
    named = tuple(dict.fromkeys(name for file in data.files for name in file.class_names))
    plain = replace(data, files=tuple(file for file in data.files if not file.class_names))
    if not named:
        return _checked(data, _read_labels(data))
    folds = set(map(fold, named))
    others = [label for label in in_order(_read_labels(plain)) if fold(label) not in folds]
    if others and _are_numbers(others) and not _are_numbers(named):
        raise InputError(
            f"{data.name}: some of its files name their labels ({listing(named, 4)}), and others "
            f"number them ({listing(others, 4)}). List the numbers in task.labels."
        )
    if not 2 <= len(named) + len(others) <= MAX_LABELS:
        raise InputError(
            f"{data.name}: its ClassLabel column has {len(named):,} names, and a classifier has "
            f"from 2 to {MAX_LABELS:,}. Name another column: {{path: ..., label: COLUMN}}."
        )
    return (*named, *others)


def _read_labels(data: Dataset) -> list[str]:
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
        if len(spellings) > MAX_LABELS:
            raise _too_many(records.file, len(spellings), count)
    if len(spellings) == count > _DISTINCT_RECORDS:
        raise _too_many(data.files[0], count, count)
    return list(spellings.values())


def _too_many(file: File, values: int, records: int) -> InputError:
    or_list = ", or list them in task.labels" if values <= MAX_LABELS else ""
    return InputError(
        f'{file.path}: the column "{file.columns[LABEL]}" has {values:,} values in {records:,} '
        f"records, too many for labels. Name the right one, {{path: ..., label: COLUMN}}{or_list}."
    )


def _checked(data: Dataset, labels: Sequence[str]) -> tuple[str, ...]:
    if len(labels) < 2:
        found = f"only {listing(labels)}" if labels else "none"
        raise InputError(
            f"{data.name}: a classifier needs two labels, and its records with text have {found}. "
            "Check the source."
        )
    if sum(bool(re.fullmatch(r"[+-]?[0-9]*\.[0-9]+", one)) for one in labels) > _FRACTIONS:
        raise InputError(
            f"{data.name}: its labels look like scores ({listing(labels, 4)}), and "
            "there is no regression. If they are classes, list them in task.labels."
        )
    return in_order(labels)


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]+", label) for label in labels)


def _cells(records: Records, folds: set[str]) -> list[str]:
    """Return each record's label. That of a ClassLabel is its number, if the job lists numbers."""
    cells = [cell.strip() for cell in records[LABEL]]
    names = records.file.class_names
    if folds.issuperset(map(fold, names)):
        return cells
    numbers = {name: str(number) for number, name in enumerate(names)}
    if not folds.issubset(numbers.values()) and not folds.issuperset(numbers.values()):
        return cells
    return [numbers.get(cell, cell) for cell in cells]


def label_ids(records: Records, labels: Sequence[str], key: str) -> np.ndarray:
    """`key` is where the job lists `labels`. Another spelling counts if only one label has it."""
    exact = {label: index for index, label in enumerate(labels)}
    folds = list(map(fold, labels))
    counts = Counter(folds)
    loose = {folded: index for index, folded in enumerate(folds) if counts[folded] == 1}
    cells = _cells(records, set(folds))
    ids = {cell: exact.get(cell, loose.get(fold(cell))) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, index in ids.items() if index is None):
        problem = (
            f'the label "{cell[:60]}" is not one of {listing(labels)}. '
            f"Fix the record, or add it to {key}."
        )
        if _are_numbers([cell]) and not _are_numbers(labels):
            problem += " If the training data has a ClassLabel column, list its numbers there."
        raise records.error(
            cells.index(cell), problem if cell else "it has no label. Add one, or remove it."
        )
    return np.array([ids[cell] for cell in cells], np.int32)
