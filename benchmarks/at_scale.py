"""What a trillion tokens on 512 workers ask of the driver and of the feed, measured on one core.

    python -m benchmarks.at_scale data/wikitext2/train.txt

The manifest is of full size. Its rows name the few real blocks of the given text over and over, and
the real order, masking and dealing then run on it.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from orchestrator.inputs import Inputs
from orchestrator.job_file import load_job
from orchestrator.local_ray import local_ray
from orchestrator.terminal import Terminal
from pipelines.cache import BLOCK_TOKENS, BLOCKS, Corpus, Part, write_manifest
from pipelines.feed import Feed
from pipelines.order import Order
from pipelines.recipes import Recipe
from pipelines.segments import ends_in, holding_an_end, with_ends
from pipelines.tally import Tally

TOKENS, RANKS, STEP_TOKENS = 10**12, 512, 1 << 22
_RAY_BLOCKS = 4096


def simulated(text: Path, folder: str, max_length: int) -> tuple[Corpus, Recipe]:
    job = {
        "name": "scale",
        "output": folder,
        "task": "masked_lm",
        "data": {"train": text, "max_length": max_length},
        "tokenizer": "google-bert/bert-base-uncased",
        "model": {"architecture": "bert"},
    }
    inputs = Inputs.of(load_job(job), terminal := Terminal())
    real = inputs.corpus("train", map, terminal)
    full = np.flatnonzero(real.sizes("tokens") >= BLOCK_TOKENS)
    chosen = np.resize(full, TOKENS // BLOCK_TOKENS)
    blocks = real.blocks.select(BLOCKS.names).take(chosen).to_batches()[0]
    lengths = {block: real.read([block])["length"].to_numpy() for block in full.tolist()}
    before = np.cumsum(tokens := blocks["tokens"].to_numpy()) - tokens
    holding = holding_an_end(tokens).tolist()
    ends = {row: ends_in(lengths[chosen[row]], before[row]) for row in holding}
    write_manifest(
        corpus := Corpus(real.cache, f"simulated-{max_length}"),
        with_ends(blocks, ends),
        [Part("", len(blocks), Tally())],
    )
    return corpus, inputs.recipe("train")


def whole_feed(corpus: Corpus, recipe: Recipe) -> Feed:
    order = Order.of(corpus, STEP_TOKENS, "tokens", seed=1)
    return Feed(order, recipe, range(1, order.steps_in(1) + 1), RANKS).after(0)


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def driver_figures(corpus: Corpus, recipe: Recipe) -> dict[str, float]:
    before = psutil.Process().memory_info().rss
    seconds = timed(lambda: (corpus.digest, whole_feed(corpus, recipe).tasks))
    return {
        "examples, billions": corpus.sizes("examples").sum() / 1e9,
        "manifest, MB": corpus.manifest.stat().st_size / 1e6,
        "driver: memory for it, MB": (psutil.Process().memory_info().rss - before) / 1e6,
        "driver: reading it, s": seconds,
    }


def feed_figures(corpus: Corpus, recipe: Recipe) -> dict[str, float]:
    feed, process = whole_feed(corpus, recipe), psutil.Process()
    far = feed.steps[-100]
    figures = {
        "a far step's examples, cold, s": timed(lambda: feed.order.select(range(far, far + 1))),
        "the next step's, s": timed(lambda: feed.order.select(range(far + 1, far + 2))),
    }
    task, read, used = feed.tasks[1234], process.io_counters().read_chars, time.process_time()
    sent = sum(share.nbytes for index in task for share in feed.stretch(index))
    steps = len(task) * feed.stretch_steps
    return figures | {
        "feed tasks": len(feed.tasks),
        "read for a step, MB": (process.io_counters().read_chars - read) / steps / 1e6,
        "sent for a step, MB": sent / steps / 1e6,
        "M tokens a CPU second": steps * STEP_TOKENS / (time.process_time() - used) / 1e6,
        "a feed task's memory, MB": process.memory_info().rss / 1e6,
    }


def ray_figures(corpus: Corpus, recipe: Recipe) -> dict[str, float]:
    """Ray's cost for each block shows on steps so small that making them costs little."""
    from pipelines.ray_data import feed_dataset

    with local_ray():
        planning = timed(lambda: feed_dataset(whole_feed(corpus, recipe), 0, print))
        small = Feed(
            Order.of(corpus, 1, "examples", 1, BLOCK_TOKENS), recipe, range(1, 2), _RAY_BLOCKS
        )
        blocks = feed_dataset(small, 0, print).iter_internal_ref_bundles()
        next(blocks)
        passing = timed(lambda: list(islice(blocks, _RAY_BLOCKS)))
    return {"Ray: planning the tasks, s": planning, "Ray: blocks a second": _RAY_BLOCKS / passing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="WikiText-2's train.txt")
    text, columns = parser.parse_args().text, []
    with tempfile.TemporaryDirectory() as folder:
        for max_length in (512, 16):
            data, figures = (
                simulated(text, folder, max_length),
                {"data.max_length": max_length * 1.0},
            )
            for measure in (driver_figures, feed_figures, ray_figures):
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    figures |= fresh.submit(measure, *data).result()
            columns.append(figures)
    for name in columns[0]:
        print(f"{name:34}" + "".join(f"{figures[name]:>12,.2f}" for figures in columns))


if __name__ == "__main__":
    main()
