"""Fitting records into examples of bounded length."""

from typing import Literal

import numpy as np

from pipelines.ragged import Ragged

Overflow = Literal["split", "keep_start", "keep_end"]


def fit(records: Ragged, room: int, overflow: Overflow) -> tuple[np.ndarray, np.ndarray]:
    """The flat start and the length of each piece to keep. An empty record has no piece."""
    lengths = records.lengths
    pieces = -(-lengths // room) if overflow == "split" else np.minimum(lengths, 1)
    each = Ragged.from_lengths(np.empty(0), pieces)
    record, behind = each.rows, each.positions * room
    if overflow == "keep_end":
        behind = np.maximum(lengths[record] - room, 0)
    return records.offsets[record] + behind, np.minimum(lengths[record] - behind, room)
