"""How the time and memory of preparing and training grow from 100 MB of text to 1 GB.

    python -m benchmarks.growth data/wikitext2/train.txt

The corpora are that text's lines, drawn at random. Each command is the real one, with its own Ray.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.turns import existing, print_header, print_row

_SMALL_FILE_BYTES = 10**5
_CONFIG = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}


def write_corpus(folder: Path, lines: list[bytes], size: int, file_bytes: int) -> None:
    folder.mkdir(parents=True)
    draw = random.Random(0)
    for number in range(size // file_bytes):
        with (folder / f"{number:05}.txt").open("wb") as file:
            while file.tell() < file_bytes:
                file.write(draw.choice(lines))


def measured(command: str, job: Path) -> tuple[float, float]:
    """Its seconds, and the peak megabytes of all its processes, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    with (log := job.with_suffix(".log")).open("w") as output:
        arguments = [sys.executable, "-m", "orchestrator", command, job]
        process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            time.sleep(1)
    if process.returncode:
        raise SystemExit(log.read_text())
    return time.perf_counter() - started, peak / 1e6


def figures(lines: list[bytes], size: int, file_bytes: int, tokenizer: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(corpus := Path(folder, "corpus"), lines, size, file_bytes)
        job = {
            "output": folder,
            "task": "masked_lm",
            "data": {"train": str(corpus)},
            "tokenizer": tokenizer,
            "model": {"architecture": "bert", "config": _CONFIG | {"intermediate_size": 128}},
            "train": {"steps": 300},
        }
        (file := Path(folder, "growth.yaml")).write_text(json.dumps(job))
        return [*measured("prepare", file), measured("run", file)[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=existing, help="WikiText-2's train.txt")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    options = parser.parse_args()
    lines = [line + b"\n" for line in options.text.read_bytes().split(b"\n") if line.strip()]

    print_header("", "preparing, s", "its peak memory, MB", "training's peak memory, MB")
    for is_one_file in (True, False):
        rows = []
        for size in (10**8, 10**9):
            each = size if is_one_file else _SMALL_FILE_BYTES
            rows.append(row := figures(lines, size, each, options.tokenizer))
            files = "one file" if is_one_file else f"{size // each:,} files"
            print_row(f"{size // 10**6:,} MB in {files}", *(f"{value:,.0f}" for value in row))
        print_row(
            "ratio", *(f"**{large / small:.2f}**" for small, large in zip(*rows, strict=True))
        )


if __name__ == "__main__":
    main()
