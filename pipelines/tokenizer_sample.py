"""The text that a tokenizer is trained on: a bounded, repeatable sample of all of the data.

Every text that is read draws a lot, and those with the lowest lots are kept. Where only one part
in n of a file is read, its lots are n times lower. So every text has the same chance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from pipelines.dataset import Dataset, Piece
from pipelines.draws import mix, to_uniform
from pipelines.sources import FORMATS
from pipelines.sources.records import File, Records, Span

SAMPLE_BYTES = 128 << 20
_READ_PER_KEPT = 4  # bytes of a file for each one of the sample, since not all of it is text
_LEAST_SPANS = 512  # that are read of a source, and one of each file that is not tiny
_LEAST_SPAN_BYTES = 4 << 10
_MOST_SPANS = 1 << 24  # of a source, of which most are only counted
# A file that cannot be split is read to its end, if it is among so many or fits so many bytes.
_LEAST_WHOLE_FILES = 8
_WHOLE_BYTES = 2 << 30
_MOST_GROWTH = 16  # of a small mixture, when its sources are repeated to match their weights


def tokenizer_sample(
    data: Dataset, weights: Sequence[float], only: str | None, size: int = SAMPLE_BYTES
) -> list[str]:
    """Return up to `size` bytes of text, from the field `only` or else from all.

    With `weights`, each source has its share of the bytes, and a small one is repeated.
    """
    if not weights:
        return _Sampler(data, only, size).draw(data.files)
    shares = np.divide(weights, sum(weights))
    samples = []
    for source, share in enumerate(shares):
        files = data.files_by_source[source]
        samples.append(_Sampler(data, only, int(size * share) + 1).draw(files))
    sizes = np.array([sum(len(text.encode()) for text in texts) for texts in samples])
    total = min(size, (sizes / shares).max(), _MOST_GROWTH * sizes.sum())
    mixture = []
    for texts, own_size, share in zip(samples, sizes, shares, strict=True):
        if texts:
            repeats, rest = divmod(int(total * share) + 1, int(own_size))
            mixture += texts * repeats
            mixture += _first_bytes(texts, rest)
    return mixture


def texts_of(records: Records, only: str | None) -> list[str]:
    """Return the texts that are not blank, from the field `only` or else from all."""
    columns = [records[only]] if only else records.texts
    return [text for row in zip(*columns, strict=True) for text in row if text.strip()]


@dataclass
class _Sampler:
    """Holds up to one and a half times `size` bytes, and one chunk of records."""

    data: Dataset
    only: str | None
    size: int
    _texts: list[pa.Array] = field(default_factory=list)
    _lots: list[np.ndarray] = field(default_factory=list)
    _held_bytes: int = 0
    _seen: int = 0
    _bar: float = 1.0  # No text with a higher lot can be in the sample any more.

    def draw(self, files: Sequence[File]) -> list[str]:
        """Return the sample of those files, in random order."""
        disk_bytes = sum(file.size for file in files)
        stride = disk_bytes // (_READ_PER_KEPT * self.size)
        if stride > 1:
            self._read_parts(files, disk_bytes, stride)
        else:
            for file in files:
                self._read(self.data.cut(file), stride=1)
        self._prune()
        return _first_bytes(self._texts[0].to_pylist(), self.size)

    def _read_parts(self, files: Sequence[File], disk_bytes: int, stride: int) -> None:
        """Read one span in every `stride`, at even distances through each file."""
        unsplit = []
        for number, file in enumerate(files):
            span_bytes = min(file.size, disk_bytes // _LEAST_SPANS) // stride
            span_bytes = max(span_bytes, disk_bytes // _MOST_SPANS, _LEAST_SPAN_BYTES)
            spans = FORMATS[file.format].cut(file, span_bytes)
            first_spans = list(islice(spans, stride))
            phase = int(mix("sample", number)[0]) % stride
            if 0 < len(first_spans) < min(stride, file.size / span_bytes / 2):
                phase %= len(first_spans)
                unsplit.append((file, first_spans[phase:] + first_spans[:phase]))
            else:
                chosen = islice(chain(first_spans, spans), phase, None, stride)
                self._read(self._pieces(file, chosen), stride)
        if unsplit:
            self._read_unsplit(unsplit, stride)

    def _read_unsplit(self, files: Sequence[tuple[File, list[Span]]], stride: int) -> None:
        """Read as many as can be afforded to their end, and the start of each of the others."""
        sizes = np.array([file.size for file, _ in files])
        count = max(_LEAST_WHOLE_FILES, len(files) * _WHOLE_BYTES // int(sizes.sum()))
        whole = np.unique(np.linspace(0, len(files) - 1, min(count, len(files))).astype(int))
        text_bytes = sum(self._read(self._pieces(*files[index]), stride=1) for index in whole)
        text_per_byte = text_bytes / sizes[whole].sum()
        for index in np.setdiff1d(np.arange(len(files)), whole):
            self._read(self._pieces(*files[index]), stride, sizes[index] * text_per_byte / stride)

    def _pieces(self, file: File, spans: Iterable[Span]) -> Iterator[Piece]:
        return (Piece(file, span, self.data.share) for span in spans)

    def _read(self, pieces: Iterable[Piece], stride: int, limit: float = np.inf) -> int:
        """Offer up to `limit` bytes of the pieces' text to the sample, and return how many."""
        text_bytes = 0
        for records in chain.from_iterable(piece.read() for piece in pieces):
            texts = pa.array(texts_of(records, self.only), pa.large_string())
            starts = text_bytes + _offsets(texts)
            texts = texts[: np.searchsorted(starts[:-1], limit)]
            self._offer(texts, stride)
            text_bytes = int(starts[len(texts)])
            if text_bytes >= limit:
                break
        return text_bytes

    def _offer(self, texts: pa.Array, stride: int) -> None:
        numbers = self._seen + np.arange(len(texts))
        self._seen += len(texts)
        lots = to_uniform(mix("sample", numbers)) / stride
        is_kept = lots < self._bar
        self._texts.append(texts.filter(is_kept))
        self._lots.append(lots[is_kept])
        self._held_bytes += _offsets(self._texts[-1])[-1]
        if self._held_bytes > 1.5 * self.size:
            self._prune()

    def _prune(self) -> None:
        """Keep the texts with the lowest lots, in that order, up to the one that fills `size`."""
        texts = pa.concat_arrays([pa.array([], pa.large_string()), *self._texts])
        self._texts.clear()
        lots = np.concatenate([np.empty(0), *self._lots])
        order = np.argsort(lots, kind="stable")
        ends = np.cumsum(np.diff(_offsets(texts))[order])
        kept = order[: np.searchsorted(ends, self.size) + 1]
        if len(kept) < len(order):
            self._bar = lots[kept[-1]]
        self._texts = [texts.take(kept)]
        self._lots = [lots[kept]]
        self._held_bytes = min(_offsets(self._texts[0])[-1], self.size)


def _offsets(texts: pa.Array) -> np.ndarray:
    """Return where each text starts and the last one ends, in bytes, for an unsliced array."""
    if not len(texts):
        return np.zeros(1, np.int64)
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)


def _first_bytes(texts: Sequence[str], size: int) -> list[str]:
    """Return the first texts, of which the last is cut so that they have at most `size` bytes."""
    kept = []
    for text in texts:
        encoded = text.encode()
        if len(encoded) > size:
            kept.append(encoded[:size].decode(errors="ignore"))
            break
        kept.append(text)
        size -= len(encoded)
    return list(filter(None, kept))
