"""The `ClassLabel` columns of Hugging Face's data sets: numbers, whose names are in the schema."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.sources import arrow, parquet
from pipelines.sources.records import LABEL, File, Records

_SCHEMAS = {"parquet": parquet.schema, "arrow": arrow.schema}
_NO_LABEL = ("-1", "")


def class_names(file: File) -> tuple[str, ...]:
    """Return the names of the file's labels, or none if its column is no ClassLabel.

    Names that do not tell the classes apart are replaced by the classes' numbers.
    """
    if file.format not in _SCHEMAS or LABEL not in file.columns:
        return ()
    schema = _SCHEMAS[file.format](file)
    column = file.columns[LABEL]
    if column in schema.names and not pa.types.is_integer(schema.field(column).type):
        return ()  # The column was changed, and its description was not.
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        feature = _find(features, column)
        if feature["_type"] != "ClassLabel":
            return ()
        given = feature.get("names") or range(feature["num_classes"])
        names = tuple(str(name).strip() for name in given)
    except (TypeError, LookupError, ValueError):
        return ()
    are_distinct = all(names) and len(set(names)) == len(names)
    return names if are_distinct else tuple(map(str, range(len(names))))


def with_names(records: Records) -> Records:
    """Return the records with their labels' names. One that has no label becomes empty."""
    names = records.file.class_names
    labels = records.cells[LABEL].fill_null("")
    numbers = pc.index_in(labels, pa.array(map(str, range(len(names))), labels.type))
    is_unlabelled = pc.is_in(labels, pa.array(_NO_LABEL, labels.type))
    if len(strays := np.flatnonzero(pc.and_not(numbers.is_null(), is_unlabelled))):
        raise records.error(
            strays[0],
            f"its label is {labels[strays[0]]}, but its ClassLabel column has {len(names):,} "
            "names. Fix the row, or set the source's class_labels to numbers.",
        )
    cells = {
        field: pc.if_else(is_unlabelled, None, records.cells[field])
        for field in records.cells.column_names
    }
    cells[LABEL] = pa.array(names, labels.type).take(numbers)
    unlabelled = frozenset(records.places[row] for row in np.flatnonzero(is_unlabelled).tolist())
    return replace(records, cells=pa.record_batch(cells), unlabelled=unlabelled)


def _find(features: Any, column: str) -> Any:
    """A field of a struct is STRUCT.FIELD."""
    if column in features:
        return features[column]
    outer, _, inner = column.partition(".")
    return _find(features[outer], inner)
