"""The sizes that `samestep init` writes for a corpus: of the model, its batch and its rate."""

import math
from dataclasses import dataclass
from typing import Self

from pipelines.dataset import Dataset
from pipelines.errors import InputError, suggest
from pipelines.places import side_by_side
from pipelines.sources.compression import codec_of
from pipelines.sources.records import File

_BYTES_PER_TOKEN = 4
_COMPRESSION = 3  # of text, by gzip and its kin
_TOKENS_PER_WEIGHT = 20  # with which a model is worth its compute (Hoffmann et al., 2022)
_LEAST_STEPS = 1000  # in an epoch, if the batch can be made so small
_LEAST_BATCH = 4096


@dataclass(frozen=True)
class Size:
    """A fresh model, and the batch and peak rate that suit it where data is plentiful."""

    width: int
    layers: int
    vocabulary: int
    max_length: int
    batch_tokens: int
    lr: float

    @property
    def weights(self) -> int:
        """Roughly."""
        return self.width * (13 * self.width * self.layers + self.vocabulary)

    def batch_for(self, corpus_tokens: int) -> int:
        """A power of two."""
        affordable = 2 ** math.floor(math.log2(max(1, corpus_tokens / _LEAST_STEPS)))
        return min(self.batch_tokens, max(affordable, _LEAST_BATCH))

    def lr_for(self, batch_tokens: int) -> float:
        """Adam's best rate goes with the root of the batch (Malladi et al., 2022)."""
        return self.lr * math.sqrt(batch_tokens / self.batch_tokens)


SIZES = {
    "tiny": Size(128, 2, 8192, 128, 1 << 12, 3e-3),
    "small": Size(512, 8, 32768, 512, 1 << 17, 1e-3),
    "base": Size(768, 12, 32768, 1024, 1 << 19, 6e-4),
    "large": Size(2048, 16, 65536, 2048, 1 << 21, 4e-4),
}
TRANSLATION_SIZES = {  # with so many layers on each side
    "tiny": Size(256, 3, 8192, 128, 1 << 12, 1e-3),
    "small": Size(512, 6, 32768, 256, 1 << 15, 7e-4),
    "base": Size(1024, 6, 32768, 256, 1 << 17, 5e-4),
    "large": Size(1024, 12, 65536, 256, 1 << 19, 4e-4),
}


@dataclass(frozen=True)
class CorpusSize:
    """An estimate from the files' sizes and their first records."""

    tokens: int
    tokens_per_record: float

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        text_bytes = sum(side_by_side(_text_bytes, dataset.files))
        chunks = list(dataset.glance())
        records = sum(map(len, chunks))
        if not records:
            raise InputError(f"{dataset.name}: {dataset.files[0].path} holds no text.")
        record_bytes = sum(chunk.cells.nbytes for chunk in chunks) / records
        return cls(max(1, text_bytes // _BYTES_PER_TOKEN), max(1, record_bytes / _BYTES_PER_TOKEN))


def choose_size(sizes: dict[str, Size], given: str | None, corpus_tokens: int) -> str:
    """By default the largest model that the corpus can feed, or else the smallest."""
    if given is None:
        fed = [n for n, size in sizes.items() if size.weights * _TOKENS_PER_WEIGHT <= corpus_tokens]
        return fed[-1] if fed else next(iter(sizes))
    if given.lower() not in sizes:
        raise InputError(f"--size: there is no size {given}. {suggest(given, sizes)}")
    return given.lower()


def _text_bytes(file: File) -> int:
    is_compressed = file.format == "parquet" or any(map(codec_of, file.paths))
    return file.size * (_COMPRESSION if is_compressed else 1)
