"""Tokenizing against `datasets.map`, and ordering, masking and packing against the stock collator.

    python -m benchmarks.data_path data/wikitext2/train.txt MORE.txt ...

The text is the files' paragraphs, and then those of the installed Python packages' sources until
there is enough. No paragraph comes twice, as that would flatter a tokenizer that remembers words.
"""

import argparse
import re
import sysconfig
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import transformers

from benchmarks.product import feed_of, inputs_of
from benchmarks.turns import apart, existing, positive, print_header, print_row, ratios, spread
from orchestrator.cluster import Cluster
from orchestrator.connection import Connection
from orchestrator.local_ray import usable_cpus
from orchestrator.terminal import Terminal

_UNCUT = 1 << 16  # tokens, and so characters, which no paragraph exceeds
_FED_STEPS = 1000


def paragraphs(files: Sequence[Path], size: int) -> Iterator[str]:
    sources, seen = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")), {""}
    for file in (*files, *sources):
        for block in re.split(r"\n\s*\n", file.read_text("utf-8-sig", errors="ignore")):
            paragraph = " ".join(block.replace("\0", "").split())[: _UNCUT // 8]
            if paragraph not in seen and paragraph.isprintable() and "\ufffd" not in paragraph:
                seen.add(paragraph)
                yield paragraph
                if (size := size - len(paragraph.encode()) - 1) <= 0:
                    return


def _job(text: Path, tokenizer: str, output: Path, length: int) -> dict[str, Any]:
    config = {"max_position_embeddings": length, "num_hidden_layers": 1}
    return {
        "name": "benchmark",
        "output": output / uuid.uuid4().hex,
        "task": "masked_lm",
        "data": {"train": text, "max_length": length, "overflow": "keep_start"},
        "tokenizer": tokenizer,
        "model": {"architecture": "bert", "config": config},
        "train": {"steps": _FED_STEPS},
    }


def _checksum(ids: pa.ChunkedArray) -> int:
    crc = 0
    for chunk in ids.chunks:
        crc = zlib.crc32(chunk.flatten().to_numpy().astype(np.int32), crc)
    return zlib.crc32(pa.compute.list_value_length(ids).to_numpy().astype(np.int32), crc)


def tokenize_ours(text: Path, tokenizer: str, output: Path) -> tuple[float, int]:
    """Seconds from the file to the cache, once Ray Data has run a task; and the ids' checksum."""
    inputs, terminal = inputs_of(_job(text, tokenizer, output, _UNCUT)), Terminal()
    with Connection(inputs.job.cache, terminal) as ray:
        cluster = Cluster(inputs.job, {}, ray, terminal, trains=False)
        list(cluster.map(time.sleep, [2] * usable_cpus()))
        started = time.perf_counter()
        corpus = inputs.corpus("train", cluster.map, terminal)
        seconds = time.perf_counter() - started
    return seconds, _checksum(pa.chunked_array(corpus.read(range(len(corpus.blocks)))["input_ids"]))


def tokenize_theirs(text: Path, tokenizer: str, output: Path) -> tuple[float, int]:
    """The `map` alone, with a process for each core, on text that is already loaded."""
    import datasets

    datasets.disable_progress_bars()
    stock = transformers.AutoTokenizer.from_pretrained(tokenizer, model_max_length=_UNCUT)
    loaded = datasets.Dataset.from_text(str(text), cache_dir=str(output / uuid.uuid4().hex))
    only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
    started = time.perf_counter()
    mapped = loaded.map(
        lambda batch: stock(batch["text"], split_special_tokens=True, **only_ids),
        batched=True,
        num_proc=usable_cpus(),
        remove_columns="text",
    )
    return time.perf_counter() - started, _checksum(mapped.data["input_ids"])


def feed_speeds(text: Path, tokenizer: str, output: Path) -> tuple[float, float]:
    """Tokens in a CPU second, at 4,096 a step: ours from the cache, and the collator's."""
    feed = feed_of(inputs := inputs_of(_job(text, tokenizer, output, 512)))
    started = time.process_time()
    tokens = sum(batch.examples["length"].to_numpy().sum() for batch in feed.local())
    ours = time.process_time() - started

    import torch

    torch.set_num_threads(1)
    collate = transformers.DataCollatorForLanguageModeling(inputs.task.tokenizer)
    taken = (feed.order.select(range(step, step + 1)).examples for step in feed.steps)
    steps = [examples.select(["input_ids"]).to_pylist() for examples in taken]
    started = time.process_time()
    for examples in steps:
        collate(examples)
    return tokens / ours, tokens / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "files", type=existing, nargs="+", help="text; the first is also what is fed"
    )
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        with (text := Path(folder, "text.txt")).open("w", encoding="utf-8") as file:
            file.writelines(f"{p}\n" for p in paragraphs(options.files, options.megabytes * 10**6))
        size, rest = text.stat().st_size / 1e6, (options.tokenizer, Path(folder))
        tokenizing, feeding = [], []
        for _ in range(options.rounds):
            (ours, ids), (theirs, stock_ids) = (
                apart(tokenize, text, *rest) for tokenize in (tokenize_ours, tokenize_theirs)
            )
            if ids != stock_ids:
                raise SystemExit("The ids differ.")
            tokenizing.append((size / ours, size / theirs))
            feeding.append(np.divide(apart(feed_speeds, options.files[0], *rest), 1e6))

    print_header("", "Samestep", "stock", "ratio")
    for name, rounds in (
        (f"Tokenizing {size:.0f} MB, with identical ids, in MB/s", tokenizing),
        ("Order, mask and pack, in millions of tokens a CPU second", feeding),
    ):
        own, stock = zip(*rounds, strict=True)
        print_row(name, spread(own, ".1f"), spread(stock, ".2f"), spread(ratios(own, stock), ".1f"))


if __name__ == "__main__":
    main()
