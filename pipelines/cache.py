"""The token cache: immutable Arrow shards of small blocks, and a manifest for each corpus.

    shards/KEY.arrow     the examples of one piece of one file, a record batch for each block
    shards/KEY.json      that shard's blocks and tally; it marks the shard as whole
    corpora/KEY.arrow    a row for each block of a data set; written last

Every name is a digest of what went in, so nothing is ever stale and writers need no lock.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.dataset import PIECE_BYTES, Dataset, Piece
from pipelines.errors import InputError, JobError
from pipelines.recipes import Examples, Recipe
from pipelines.sources.records import group
from pipelines.storage import atomic, digest, read_json, write_json
from pipelines.tally import Tally

FORMAT = 1
BLOCK_TOKENS = 1 << 18

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, which is one: applies a function to items, wherever it likes, and keeps the order."""

_BLOCKS = pa.schema(
    {
        "shard": pa.string(),
        "index": pa.int32(),
        "examples": pa.int64(),
        "tokens": pa.int64(),
        "checksum": pa.uint32(),
    }
)


@dataclass(frozen=True)
class Corpus:
    """A data set's examples in the cache. Only a name: each process loads what it needs."""

    cache: Path
    key: str

    @classmethod
    def of(cls, cache: Path, data: Dataset, recipe: Recipe) -> "Corpus":
        return cls(cache, digest(FORMAT, data.key, recipe.key))

    @property
    def manifest(self) -> Path:
        return self.cache / "corpora" / f"{self.key}.arrow"

    @property
    def blocks(self) -> pa.Table:
        return _read_manifest(self)

    @property
    def digest(self) -> str:
        """Names the examples themselves, whatever their files are called and whenever written."""
        return digest(self.blocks["checksum"].to_pylist())

    @property
    def statistics(self) -> dict[str, Any]:
        return Tally.from_json(json.loads(self.blocks.schema.metadata[b"tally"])).report()

    def is_built(self) -> bool:
        return self.manifest.exists() and all(
            _shard(self.cache, key).exists() for key in self.blocks["shard"].unique().to_pylist()
        )

    def sizes(self, unit: str) -> np.ndarray:
        """Each block's number of "examples" or "tokens"."""
        return self.blocks[unit].to_numpy()

    def read(self, blocks: Sequence[int]) -> Examples:
        """The examples of those blocks, in that order."""
        batches = []
        for key, rows in groupby(self.blocks.take(list(blocks)).to_pylist(), lambda r: r["shard"]):
            batches += _read_blocks(_shard(self.cache, key), list(rows))
        return pa.concat_batches(batches)


def build(cache: Path, data: Dataset, recipe: Recipe, mapper: Mapper = map) -> Corpus:
    """Encodes the pieces that the cache lacks, and returns the corpus."""
    corpus = Corpus.of(cache, data, recipe)
    if corpus.is_built():
        return corpus
    encoding = recipe.key
    pieces = [
        (digest(FORMAT, file_key, piece.span, encoding), piece)
        for file, file_key in zip(data.files, data.file_keys, strict=True)
        for piece in data.cut(file)
    ]
    # Small files travel together, as a task costs more than tokenizing one of them.
    tasks = list(group(pieces, lambda item: item[1].file.size, PIECE_BYTES))
    blocks, tally = [], Tally()
    for shards in mapper(partial(_ensure_shards, cache, recipe), tasks):
        for shard in shards:
            blocks.append(pa.RecordBatch.from_pylist(shard["blocks"], _BLOCKS))
            tally.add(Tally.from_json(shard["tally"]))
    require_examples(data, tally)

    metadata = {"format": str(FORMAT), "tally": json.dumps(tally.to_json())}
    manifest = pa.concat_batches(blocks).replace_schema_metadata(metadata)
    with atomic(corpus.manifest) as path, pa.ipc.new_file(path, manifest.schema) as writer:
        writer.write(manifest)
    return corpus


def require_examples(data: Dataset, tally: Tally) -> None:
    if tally.has_text:
        return
    if tally.counts["too_long"]:
        raise InputError(f"{data.name}: every record is over data.max_length. Raise that.")
    if data.share:
        raise InputError(
            f"{data.name}: holding out a share of {data.share.held_out} leaves it no text. "
            "Change data.valid, or use more data."
        )
    raise InputError(f"{data.name}: there is no text in {data.files[0].path}. Check the source.")


def _shard(cache: Path, key: str) -> Path:
    return cache / "shards" / f"{key}.arrow"


def _ensure_shards(
    cache: Path, recipe: Recipe, pieces: Sequence[tuple[str, Piece]]
) -> list[dict[str, Any]]:
    described = []
    for key, piece in pieces:
        shard = _shard(cache, key)
        marker = shard.with_suffix(".json")
        if not (marker.exists() and shard.exists()):
            write_json(marker, _write_shard(shard, piece, recipe))
        described.append(read_json(marker))
    return described


def _write_shard(shard: Path, piece: Piece, recipe: Recipe) -> dict[str, Any]:
    tally, rows = Tally(), list[dict[str, Any]]()

    def encoded() -> Iterator[Examples]:
        for records in piece.read():
            examples, counted = recipe.encode(records)
            tally.add(counted)
            yield examples

    with atomic(shard) as path, path.open("wb") as sink:
        writer = None
        for block in _into_blocks(encoded()):
            writer = writer or pa.ipc.new_file(sink, block.schema)
            writer.write(block)
            sizes = {"examples": len(block), "tokens": int(block["length"].to_numpy().sum())}
            rows.append(
                {"shard": shard.stem, "index": len(rows), **sizes, "checksum": _checksum(block)}
            )
        if writer:
            writer.close()
    return {"format": FORMAT, "blocks": rows, "tally": tally.to_json()}


def _into_blocks(chunks: Iterable[Examples]) -> Iterator[Examples]:
    """Regroups examples so that each block ends with the one that takes it to `BLOCK_TOKENS`."""
    held = None
    for chunk in chunks:
        held = chunk if held is None else pa.concat_batches([held, chunk])
        while (last := np.searchsorted(np.cumsum(held["length"]), BLOCK_TOKENS)) < len(held):
            yield held.slice(0, last + 1)
            held = held.slice(last + 1)
    if held:
        yield held


def _checksum(block: Examples) -> int:
    """A CRC of the values alone, since Arrow's padding bytes may vary between its releases."""
    crc = 0
    for column in block.columns:
        while pa.types.is_list(column.type):
            crc = zlib.crc32(column.value_lengths().to_numpy(), crc)
            column = column.flatten()
        if pa.types.is_primitive(column.type):
            crc = zlib.crc32(column.to_numpy(zero_copy_only=False), crc)
        else:
            crc = zlib.crc32(json.dumps(column.to_pylist()).encode(), crc)
    return crc


def _read_blocks(shard: Path, rows: Sequence[dict[str, Any]]) -> list[Examples]:
    try:
        with pa.OSFile(str(shard)) as stream:
            reader = pa.ipc.open_file(stream)
            blocks = [reader.get_batch(row["index"]) for row in rows]
        for block, row in zip(blocks, rows, strict=True):
            block.validate(full=True)
            if _checksum(block) != row["checksum"]:
                raise ValueError("wrong checksum")
    except (pa.ArrowException, OSError, ValueError):
        raise _damaged(shard) from None
    return blocks


@lru_cache(maxsize=8)
def _read_manifest(corpus: Corpus) -> pa.Table:
    try:
        with pa.OSFile(str(corpus.manifest)) as stream:
            return pa.ipc.open_file(stream).read_all()
    except (pa.ArrowException, OSError):
        raise _damaged(corpus.manifest) from None


def _damaged(path: Path) -> JobError:
    return JobError(f"{path} in the token cache is damaged. Delete it and run the command again.")
