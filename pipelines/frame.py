"""An example made of fixed tokens and a record's fields, of which only the fields may be cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from pipelines.overflow import Overflow, share_room, window_columns
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer


@dataclass(frozen=True)
class Fixed:
    ids: tuple[int, ...]
    type: int = 0


@dataclass(frozen=True)
class Slot:
    type: int = 0
    limit: int | None = None  # in tokens


@dataclass(frozen=True)
class Frame:
    parts: tuple[Fixed | Slot, ...]

    @classmethod
    def single(cls, tokenizer: Tokenizer) -> Self:
        return cls((Fixed(tokenizer.opening), Slot(), Fixed(tokenizer.closing)))

    @classmethod
    def pair(cls, tokenizer: Tokenizer, token_types: int) -> Self:
        """The tokenizer's own layout, with no token type that the model lacks."""
        layout = [(token, min(kind, token_types - 1)) for token, kind in tokenizer.pair_layout()]
        return cls(tuple(Slot(t) if token is None else Fixed((token,), t) for token, t in layout))

    @property
    def slots(self) -> list[Slot]:
        return [part for part in self.parts if isinstance(part, Slot)]

    @property
    def size(self) -> int:
        return sum(len(part.ids) for part in self.parts if isinstance(part, Fixed))

    @property
    def least_length(self) -> int:
        """Of an example with a token in every slot."""
        return self.size + len(self.slots)

    def fill(
        self, fields: Sequence[Ragged], max_length: int, overflow: Overflow
    ) -> tuple[pa.RecordBatch, np.ndarray]:
        """Examples from the ids for each slot, and which of the examples were cut."""
        count, texts = len(fields[0]), iter(fields)
        pieces = [
            next(texts) if isinstance(part, Slot) else Ragged.from_lists([part.ids])
            for part in self.parts
        ]
        pool = Ragged(np.concatenate([piece.values for piece in pieces]), np.zeros(1))
        bases = np.cumsum([0, *(len(piece.values) for piece in pieces[:-1])])
        # [examples, parts]
        starts = np.stack([np.resize(piece.offsets[:-1], count) for piece in pieces], 1) + bases
        whole = np.stack([np.resize(piece.lengths, count) for piece in pieces], 1)

        shown, is_slot = whole.copy(), [isinstance(part, Slot) for part in self.parts]
        wanted = np.minimum(whole[:, is_slot], [slot.limit or max_length for slot in self.slots])
        shown[:, is_slot] = share_room(wanted, max_length - self.size)
        if overflow == "keep_end":
            starts += whole - shown
        stored = whole if overflow == "cyclic" else shown

        ids = Ragged.from_lengths(pool.spans(starts.ravel(), stored.ravel()).values, stored.sum(1))
        types = np.tile(np.array([part.type for part in self.parts], np.int8), count)
        columns = {
            "length": shown.sum(1, dtype=np.int32),
            "input_ids": ids.to_arrow(),
            "token_type_ids": ids.with_values(types.repeat(stored.ravel())).to_arrow(),
            **(window_columns(whole, shown) if overflow == "cyclic" else {}),
        }
        return pa.record_batch(columns), (whole - shown).sum(1) > 0
