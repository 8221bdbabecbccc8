"""Real tokens per second: Samestep on Ray against Hugging Face Trainer with length bucketing.

    python -m benchmarks.against_trainer data/wikitext2/train.txt

Both train the same BERT on the same paragraphs, in fp32, with dropout, AdamW and clipping, on all
cores and with the same allocator settings. They take turns. Start-up and warm-up are left out.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import transformers

import orchestrator
from orchestrator.local_ray import environment
from orchestrator.ray_train import ALLOCATOR
from orchestrator.run_folder import RunFolder

TOKENIZER = "google-bert/bert-base-uncased"
CONFIG = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 512,
}
MAX_LENGTH, STEP_TOKENS, WARM_UP_STEPS = 512, 4096, 5
# Trainer sorts runs of 50 batches by length, so only a whole run has the corpus's mix of lengths.
PEER_STEPS = 50


def samestep_speed(text: Path, steps: int, workers: int) -> float:
    with tempfile.TemporaryDirectory() as output:
        orchestrator.run(
            {
                "name": "benchmark",
                "output": output,
                "task": "masked_lm",
                "data": {"train": text, "max_length": MAX_LENGTH, "overflow": "keep_start"},
                "tokenizer": TOKENIZER,
                "model": {"architecture": "bert", "config": CONFIG},
                "batch": {"tokens": STEP_TOKENS},
                "train": {"steps": WARM_UP_STEPS + steps, "precision": "fp32"},
                "cluster": {"workers": workers},
            }
        )
        rows = RunFolder(Path(output, "benchmark")).journal.new_rows()
        timed = [row["train"] for row in rows if "train" in row][WARM_UP_STEPS:]
    return sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed)


def trainer_speed(text: Path) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    lines = [line for line in text.read_text("utf-8").split("\n") if line.strip()]
    paragraphs = tokenizer(lines, truncation=True, max_length=MAX_LENGTH)["input_ids"]
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=len(tokenizer), **CONFIG)
    )
    starts, tokens = [], []

    def count(module: Any, args: Any, inputs: dict[str, Any]) -> None:
        starts.append(time.perf_counter())
        tokens.append(int(inputs["attention_mask"].sum()))

    model.register_forward_pre_hook(count, with_kwargs=True)
    with tempfile.TemporaryDirectory() as output:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                output,
                per_device_train_batch_size=round(
                    STEP_TOKENS / statistics.mean(map(len, paragraphs))
                ),
                train_sampling_strategy="group_by_length",
                max_steps=WARM_UP_STEPS + PEER_STEPS + 1,
                use_cpu=True,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
            train_dataset=[{"input_ids": ids} for ids in paragraphs],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return sum(tokens[WARM_UP_STEPS:-1]) / (starts[-1] - starts[WARM_UP_STEPS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="WikiText-2's train.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150, help="Samestep's, in each round")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(samestep_speed(options.text, options.steps, options.workers))
        # glibc reads its settings when a process starts.
        spawn = multiprocessing.get_context("spawn")
        with environment(**ALLOCATOR), ProcessPoolExecutor(1, spawn) as process:
            theirs.append(process.submit(trainer_speed, options.text).result())
    ratios = [own / peer for own, peer in zip(ours, theirs, strict=True)]
    print(f"{'':24}{'median':>10}{'least':>10}{'most':>10}")
    for name, values, style in [
        ("Samestep, tokens/s", ours, ",.0f"),
        ("Trainer, tokens/s", theirs, ",.0f"),
        ("ratio", ratios, ".2f"),
    ]:
        figures = statistics.median(values), min(values), max(values)
        print(f"{name:24}" + "".join(f"{figure:>10{style}}" for figure in figures))


if __name__ == "__main__":
    main()
