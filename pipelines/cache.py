"""The token cache: immutable Arrow shards of small blocks, and a manifest for each corpus.

    shards/KEY.arrow     the examples of one piece of one file, a record batch for each block
    shards/KEY.json      that shard's blocks and tally; it marks the shard as whole
    corpora/KEY.arrow    a data set's blocks and segments, and each source's tally; written last

Every name is a digest of what went in, so nothing is ever stale and writers need no lock.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from pipelines.dataset import PIECE_BYTES, Dataset, Piece
from pipelines.errors import InputError, JobError
from pipelines.places import Place, children, is_outage, open_arrow, side_by_side
from pipelines.recipes import Examples, Recipe
from pipelines.segments import Edges, Ends, ends_in, holding_an_end, with_ends
from pipelines.sources.records import group
from pipelines.special_tokens import spelling
from pipelines.storage import atomic, digest, read_sealed, remove_partial, write_sealed
from pipelines.tally import Tally

FORMAT = 1
BLOCK_TOKENS = 1 << 18
_MEASURED_BLOCKS = 256  # by one task, to find where segments end
_ABANDONED_SECONDS = 24 * 3600  # after which a half-written shard is no longer being written

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, which is one: applies a function to items, wherever it likes, and keeps the order."""

BLOCKS = pa.schema(
    {
        "shard": pa.string(),
        "index": pa.int32(),
        "examples": pa.int64(),
        "tokens": pa.int64(),
        "checksum": pa.uint32(),
    }
)


class DamagedCache(JobError):
    """Its argument is the file. Once that is removed, `build` makes it anew."""

    def __str__(self) -> str:
        return f"{self.args[0]} in the token cache is damaged. Delete it and run the command again."


@dataclass(frozen=True)
class Part:
    """What one source gave to a corpus."""

    key: str  # of its files
    blocks: int
    tally: Tally


@dataclass(frozen=True)
class Corpus:
    """A data set's examples in the cache. Only a name: each process loads what it needs."""

    cache: Place
    key: str

    @classmethod
    def of(cls, cache: Place, data: Dataset, recipe: Recipe) -> "Corpus":
        keys = _recipe_keys(data, recipe)
        are_alike = all(key == keys[0] for key in keys)
        encoding = keys[0] if are_alike else keys
        return cls(cache, digest(FORMAT, data.key, data.file_counts, encoding))

    @property
    def manifest(self) -> Place:
        return self.cache / "corpora" / f"{self.key}.arrow"

    @property
    def blocks(self) -> pa.Table:
        return _read_manifest(self)[0]

    @property
    def sources(self) -> list[Part]:
        return _read_manifest(self)[1]

    @property
    def digest(self) -> str:
        """Names the examples themselves, whatever their files are called and whenever written."""
        return self._digest_of(range(len(self.sources)))

    @property
    def tally(self) -> Tally:
        return Tally.total(source.tally for source in self.sources)

    @property
    def statistics(self) -> dict[str, Any]:
        return self.tally.report()

    def blocks_of(self, sources: range) -> slice:
        counts = [source.blocks for source in self.sources]
        return slice(sum(counts[: sources.start]), sum(counts[: sources.stop]))

    def segments(self, sources: range) -> Edges:
        counts = [self.sources[source].blocks for source in sources]
        return Edges.of(self.blocks[self.blocks_of(sources)], counts)

    @property
    def first_examples(self) -> np.ndarray:
        """The number in the corpus of each source's first example."""
        return _example_edges(self)[np.cumsum([0, *(one.blocks for one in self.sources[:-1])])]

    def names_of(self, groups: Sequence[range]) -> list[str]:
        """Two digests of those sources: of their examples, and of their files however encoded."""
        keys = [[self.sources[source].key for source in group] for group in groups]
        return [digest(list(map(self._digest_of, groups))), digest(keys)]

    def _digest_of(self, sources: range) -> str:
        checksums = self.blocks["checksum"].to_numpy()[self.blocks_of(sources)]
        return hashlib.sha256(checksums).hexdigest()[:32]

    def is_built(self) -> bool:
        try:
            if not self.manifest.exists():
                return False
            needed = self.blocks["shard"].unique().to_pylist()
        except DamagedCache:
            return False
        present = {shard.name for shard in children(self.cache / "shards")}
        return all(_shard(self.cache, key).name in present for key in needed)

    def sizes(self, unit: str) -> np.ndarray:
        """Each block's number of "examples" or "tokens"."""
        return self.blocks[unit].to_numpy()

    def read(self, blocks: Sequence[int]) -> Examples:
        """The examples of those blocks, in that order."""
        return pa.concat_batches(_read_blocks(self.cache, self.blocks.take(list(blocks))))

    def read_runs(self, starts: np.ndarray, stops: np.ndarray) -> Examples:
        """The examples from each number in `starts` to that in `stops`."""
        edges = _example_edges(self)
        spans = np.searchsorted(edges, starts, side="right") - 1, np.searchsorted(edges, stops)
        runs = list(map(range, *spans))
        needed = sorted(set(chain.from_iterable(runs)))
        read = dict(zip(needed, _read_blocks(self.cache, self.blocks.take(needed)), strict=True))
        return pa.concat_batches(
            [
                read[block][max(start - edges[block], 0) : stop - edges[block]]
                for run, start, stop in zip(runs, starts, stops, strict=True)
                for block in run
            ]
        )


def build(cache: Place, data: Dataset, recipe: Recipe, mapper: Mapper = map) -> Corpus:
    return prepare(cache, data, recipe, lambda _: mapper)[0]


def prepare(
    cache: Place, data: Dataset, recipe: Recipe, mapper_for: Callable[[str], Mapper]
) -> tuple[Corpus, int]:
    """Encodes the pieces that the cache lacks. Returns the corpus, and how many tokens are new.

    `mapper_for` takes the name of the work, to show with its progress.
    """
    corpus, new_tokens = Corpus.of(cache, data, recipe), 0
    if corpus.is_built():
        for source, part in enumerate(corpus.sources):
            data.limit_malformed(source, part.tally.malformed)
        return corpus, new_tokens
    remove_partial(cache / "shards", _ABANDONED_SECONDS)
    encodings = _recipe_keys(data, recipe)
    keys: list[list[str]] = [[] for _ in data.file_counts]
    pieces = []
    for file, file_key in zip(data.files, data.file_keys, strict=True):
        keys[file.source].append(file_key)
        encoding = encodings[file.source]
        pieces += [(digest(FORMAT, file_key, one.span, encoding), one) for one in data.cut(file)]
    # Small files travel together, as a task costs more than tokenizing one of them.
    tasks = list(group(pieces, lambda item: item[1].file.size, PIECE_BYTES))
    blocks, counts, tallies = [], [0] * len(keys), [Tally() for _ in keys]
    ensure = partial(_ensure_shards, cache, recipe)
    shards = chain.from_iterable(mapper_for("Tokenizing")(ensure, tasks))
    for (shard, is_new), (_, piece) in zip(shards, pieces, strict=True):
        source, tally = piece.file.source, Tally.from_json(shard["tally"])
        blocks.append(pa.RecordBatch.from_pylist(shard["blocks"], BLOCKS))
        counts[source] += len(shard["blocks"])
        tallies[source].add(tally)
        new_tokens += is_new * tally.tokens
        data.limit_malformed(source, tallies[source].malformed)
    require_examples(data, Tally.total(tallies))

    parts = list(map(Part, map(digest, keys), counts, tallies))
    segmented = _segmented(cache, pa.concat_batches(blocks), counts, mapper_for("Indexing"))
    write_manifest(corpus, segmented, parts)
    return corpus, new_tokens


def write_manifest(corpus: Corpus, blocks: pa.RecordBatch, sources: Sequence[Part]) -> None:
    listed = json.dumps([vars(one) | {"tally": one.tally.to_json()} for one in sources])
    metadata = {"format": str(FORMAT), "sources": listed, "seal": _seal(blocks, listed)}
    manifest = blocks.replace_schema_metadata(metadata)
    with atomic(corpus.manifest) as path, pa.ipc.new_file(path, manifest.schema) as writer:
        writer.write(manifest)


def require_examples(data: Dataset, tally: Tally) -> None:
    if tally.has_text:
        return
    if tally.counts["too_long"]:
        raise InputError(f"{data.name}: every record is over data.max_length. Raise that.")
    if tally.counts["unlabelled"] and not data.share:
        raise InputError(
            f"{data.name}: no record of {data.files[0].path} has both text and a label: its "
            "ClassLabel column has -1, as in a test set. Use a split that has labels."
        )
    if data.share:
        raise InputError(
            f"{data.name}: holding out a share of {data.share.held_out} leaves it no text. "
            "Change data.valid, or use more data."
        )
    raise InputError(f"{data.name}: there is no text in {data.files[0].path}. Check the source.")


def _recipe_keys(data: Dataset, recipe: Recipe) -> list[dict[str, Any]]:
    """Return the recipe's key for each source, whose special tokens are in its tokenizer's."""
    choices = {file.source: file.special_tokens for file in data.files}
    keys = {}
    for choice in set(choices.values()):
        with spelling(choice):
            keys[choice] = recipe.key
    return [keys[choice] for choice in choices.values()]


def _shard(cache: Place, key: str) -> Place:
    return cache / "shards" / f"{key}.arrow"


def _marker(cache: Place, key: str) -> Place:
    return cache / "shards" / f"{key}.json"


def _ensure_shards(
    cache: Place, recipe: Recipe, pieces: Sequence[tuple[str, Piece]]
) -> list[tuple[dict[str, Any], bool]]:
    """Each one's description, and whether it is new."""
    found = ((_described(cache, key), key, piece) for key, piece in pieces)
    return [(old or _write_shard(cache, key, piece, recipe), not old) for old, key, piece in found]


def _described(cache: Place, key: str) -> dict[str, Any] | None:
    """None if the shard is missing, or its marker is, or that is damaged."""
    try:
        return read_sealed(_marker(cache, key), FORMAT) if _shard(cache, key).exists() else None
    except (FileNotFoundError, ValueError):
        return None


def _write_shard(cache: Place, key: str, piece: Piece, recipe: Recipe) -> dict[str, Any]:
    tally, rows = Tally(), list[dict[str, Any]]()

    def encoded() -> Iterator[Examples]:
        for records in piece.read():
            with spelling(piece.file.special_tokens):
                examples, counted = recipe.encode(records)
            tally.add(counted)
            tally.add_unread(records)
            yield examples

    with atomic(_shard(cache, key)) as path, path.open("wb") as sink:
        writer = None
        for block in _into_blocks(encoded()):
            writer = writer or pa.ipc.new_file(sink, block.schema)
            writer.write(block)
            sizes = {"examples": len(block), "tokens": int(block["length"].to_numpy().sum())}
            rows.append({"shard": key, "index": len(rows), **sizes, "checksum": _checksum(block)})
        if writer:
            writer.close()
    description = {"format": FORMAT, "blocks": rows, "tally": tally.to_json()}
    write_sealed(_marker(cache, key), description)
    return description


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


def _segmented(
    cache: Place, blocks: pa.RecordBatch, counts: Sequence[int], mapper: Mapper
) -> pa.RecordBatch:
    """Reads the blocks in which a segment ends. `counts` are each source's numbers of blocks."""
    sources = np.split(blocks["tokens"].to_numpy(), firsts := np.cumsum(counts)[:-1])
    before = np.concatenate([np.cumsum(tokens) - tokens for tokens in sources])
    numbers = np.split(np.arange(len(blocks)), firsts)
    holding = np.concatenate([n[holding_an_end(t)] for n, t in zip(numbers, sources, strict=True)])
    groups = np.split(holding, range(_MEASURED_BLOCKS, len(holding), _MEASURED_BLOCKS))
    tasks = [(blocks.take(group), before[group]) for group in groups]
    found = (mapper if len(tasks) > 1 else map)(partial(_find_ends, cache), tasks)
    return with_ends(blocks, dict(zip(holding.tolist(), chain.from_iterable(found), strict=True)))


def _find_ends(cache: Place, task: tuple[pa.RecordBatch, np.ndarray]) -> list[Ends]:
    def find(row: dict[str, Any], before: int) -> Ends:
        return ends_in(_read_shard(cache, [row])[0]["length"].to_numpy(), before)

    blocks, before = task
    return side_by_side(lambda one: find(*one), list(zip(blocks.to_pylist(), before, strict=True)))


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


def _seal(blocks: pa.RecordBatch, sources: str) -> str:
    """A wrong count would shift the order. A wrong name shows anyway, as a missing shard."""
    return digest(_checksum(blocks.drop_columns("shard")), sources)


def _read_blocks(cache: Place, rows: pa.Table) -> list[Examples]:
    by_shard = [list(run) for _, run in groupby(rows.to_pylist(), lambda row: row["shard"])]
    return list(chain.from_iterable(side_by_side(partial(_read_shard, cache), by_shard)))


def _read_shard(cache: Place, rows: Sequence[dict[str, Any]]) -> list[Examples]:
    """Those blocks of one shard."""
    with _checked(_shard(cache, rows[0]["shard"])) as reader:
        blocks = [reader.get_batch(row["index"]) for row in rows]
        for block, row in zip(blocks, rows, strict=True):
            block.validate(full=True)
            if _checksum(block) != row["checksum"]:
                raise ValueError("wrong checksum")
    return blocks


def _example_edges(corpus: Corpus) -> np.ndarray:
    return np.insert(np.cumsum(corpus.sizes("examples")), 0, 0)


@lru_cache(maxsize=8)
def _read_manifest(corpus: Corpus) -> tuple[pa.Table, list[Part]]:
    with _checked(corpus.manifest) as reader:
        blocks = reader.get_batch(0)
        blocks.validate(full=True)
        metadata = blocks.schema.metadata
        if _seal(blocks, listed := metadata[b"sources"].decode()) != metadata[b"seal"].decode():
            raise ValueError("wrong seal")
    sources = (Part(**s | {"tally": Tally.from_json(s["tally"])}) for s in json.loads(listed))
    return pa.table(blocks), list(sources)


@contextmanager
def _checked(file: Place) -> Iterator[pa.ipc.RecordBatchFileReader]:
    try:
        with open_arrow(file) as stream:
            yield pa.ipc.open_file(stream)
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        if isinstance(error, MemoryError) or is_outage(error):
            raise
        raise DamagedCache(file) from None
