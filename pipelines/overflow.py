"""Fitting records into examples of bounded length."""

from typing import Literal

import numpy as np
import pyarrow as pa

from pipelines.draws import Draws
from pipelines.ragged import Ragged

Overflow = Literal["split", "keep_start", "keep_end", "cyclic", "skip"]

_WHOLE, _SHOWN = "whole_lengths", "shown_lengths"


def fit(records: Ragged, room: int, overflow: Overflow) -> tuple[np.ndarray, np.ndarray]:
    """The flat start and the length of each piece to cache. An empty record has no piece."""
    lengths = records.lengths
    pieces = -(-lengths // room) if overflow == "split" else np.minimum(lengths, 1)
    each = Ragged.from_lengths(np.empty(0), pieces)
    record, behind = each.rows, each.positions * room
    if overflow == "keep_end":
        behind = np.maximum(lengths[record] - room, 0)
    rest = lengths[record] - behind
    return records.offsets[record] + behind, rest if overflow == "cyclic" else rest.clip(max=room)


def share_room(lengths: np.ndarray, room: int) -> np.ndarray:
    """What stays of each field [examples, fields] if the longest loses a token until all fit."""
    kept, left = np.empty_like(lengths), np.full(len(lengths), room)
    rows, fields = np.arange(len(lengths)), lengths.shape[1]
    for served, shortest in enumerate(np.argsort(lengths, axis=1, kind="stable").T):
        kept[rows, shortest] = np.minimum(lengths[rows, shortest], left // (fields - served))
        left -= kept[rows, shortest]
    return kept


def window_columns(whole: np.ndarray, shown: np.ndarray) -> dict[str, pa.Array]:
    """For `cyclic`, examples are cached whole, with these lengths [examples, parts]."""
    parts = np.full(len(whole), whole.shape[1])
    return {
        name: Ragged.from_lengths(lengths.ravel().astype(np.int32), parts).to_arrow()
        for name, lengths in ((_WHOLE, whole), (_SHOWN, shown))
    }


def draw_windows(examples: pa.RecordBatch, draws: Draws, tokens: list[str]) -> pa.RecordBatch:
    """In the columns `tokens`, each part that is too long becomes a window that wraps round."""
    if _WHOLE not in examples.column_names:
        return examples
    parts, shown = Ragged.from_arrow(examples[_WHOLE]), Ragged.from_arrow(examples[_SHOWN]).values
    whole = parts.values  # [examples * parts]
    lots = draws.per_token("window", parts.rows, parts.positions)
    shift = np.where(shown < whole, lots * whole, 0).astype(np.int64)
    windows = Ragged.from_lengths(np.empty(0), shown)
    part = windows.rows
    taken = (np.cumsum(whole) - whole)[part] + (shift[part] + windows.positions) % whole[part]

    lengths = examples["length"].to_numpy()
    columns = {name: examples[name] for name in examples.column_names}
    del columns[_WHOLE], columns[_SHOWN]
    for name in tokens:
        values = Ragged.from_arrow(columns[name]).values[taken]
        columns[name] = Ragged.from_lengths(values, lengths).to_arrow()
    return pa.record_batch(columns)
