"""How many of a validation set's records are in the training data too, by their content.

Only the validation records are held, as hashes. The training records stream past them.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from hashlib import blake2b
from itertools import chain
from typing import Self

import numpy as np

from pipelines.cache import FORMAT, Mapper
from pipelines.copies import normalized_texts
from pipelines.dataset import PIECE_BYTES, Dataset, Piece
from pipelines.places import Place
from pipelines.sources.records import Records, group
from pipelines.storage import digest, read_sealed, write_sealed

_MOST_RECORDS = 1 << 20  # of a validation set


@dataclass(frozen=True)
class Overlap:
    copies: int
    records: int  # that were looked for
    share: float  # of their text that is in the copies, which may be mere headings
    first: str  # where the first of the copies is in the validation data


@dataclass(frozen=True)
class HeldOut:
    """The hashes of the validation records that have text."""

    hashes: np.ndarray  # [records]
    lengths: np.ndarray  # [records], in characters

    @classmethod
    def read(cls, chunks: Iterable[Records]) -> Self:
        hashes = [np.empty(0, np.uint64)]
        lengths = [np.empty(0, np.int64)]
        count = 0
        for records in chunks:
            if not len(records):
                continue
            own = _hashes(records)
            own_lengths = np.sum([list(map(len, texts)) for texts in records.texts], axis=0)
            hashes.append(own[own != 0])
            lengths.append(own_lengths[own != 0])
            count += len(hashes[-1])
            if count >= _MOST_RECORDS:
                break
        return cls(np.concatenate(hashes), np.concatenate(lengths))

    def overlap(self, found: Iterable[np.ndarray], chunks: Iterable[Records]) -> Overlap:
        """Count the records whose hashes were `found`. `chunks` are the validation data again."""
        distinct, numbers = np.unique(self.hashes, return_inverse=True)
        is_found = np.zeros(len(distinct), bool)
        for hashes in found:
            is_found[np.searchsorted(distinct, hashes)] = True
        is_copy = is_found[numbers]
        if not is_copy.any():
            return Overlap(0, len(is_copy), 0.0, "")
        share = self.lengths[is_copy].sum() / self.lengths.sum()
        first = _place_of(self.hashes[is_copy][0], chunks)
        return Overlap(int(is_copy.sum()), len(is_copy), float(share), first)


def sampled_overlap(valid: Dataset, training: Iterable[Records]) -> Overlap:
    """Compare the start of the validation data with those training records."""
    held_out = HeldOut.read(valid.glance())
    return held_out.overlap([_found(np.unique(held_out.hashes), training)], valid.glance())


def whole_overlap(cache: Place, valid: Dataset, train: Dataset, mapper: Mapper) -> Overlap:
    """Compare the validation data with all of the training data, or take that from the cache."""
    path = cache / "overlaps" / f"{digest(FORMAT, valid.key, train.key)}.json"
    with suppress(FileNotFoundError, ValueError):
        return Overlap(**read_sealed(path, FORMAT)["overlap"])
    held_out = HeldOut.read(valid.records())
    pieces = (piece for file in train.files for piece in train.cut(file))
    tasks = list(group(pieces, lambda piece: piece.file.size, PIECE_BYTES))
    search = partial(_found_in_pieces, np.unique(held_out.hashes))
    overlap = held_out.overlap(mapper(search, tasks), valid.records())
    write_sealed(path, {"format": FORMAT, "overlap": asdict(overlap)})
    return overlap


def _found_in_pieces(wanted: np.ndarray, pieces: Sequence[Piece]) -> np.ndarray:
    return _found(wanted, chain.from_iterable(piece.read() for piece in pieces))


def _found(wanted: np.ndarray, chunks: Iterable[Records]) -> np.ndarray:
    """Return those of the sorted hashes that one of the records has."""
    if not len(wanted):
        return wanted
    is_found = np.zeros(len(wanted), bool)
    for records in chunks:
        hashes = _hashes(records)
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == hashes]] = True
    return wanted[is_found]


def _hashes(records: Records) -> np.ndarray:
    """Return 64 bits for each record, which are 0 if it has no text."""
    digests = [
        blake2b(text, digest_size=8).digest() if text.strip(b"\0") else bytes(8)
        for text in normalized_texts(records)
    ]
    return np.frombuffer(b"".join(digests), np.uint64)


def _place_of(wanted: np.uint64, chunks: Iterable[Records]) -> str:
    for records in chunks:
        if len(rows := np.flatnonzero(_hashes(records) == wanted)):
            return f"{records.name_place(records.places[rows[0]])} of {records.file.name}"
    return ""
