"""Stores a run of each task, stopped half way, and the steps of the same job left to finish.

    python tests/formats/store_halfway.py tests/formats/halfway-NUMBER

Run it with the release whose runs are to be kept on PYTHONPATH. Each job has data on which a later
release has changed a default. An earlier folder is never changed.
"""

import gzip
import json
import random
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, processors

import orchestrator
from orchestrator.training.learner import Learner
from tests.support import steps_of, write_csv, write_lines

DRAW = random.Random(0)
WORDS = list("abcdefgh")
TEXTS = [" ".join(DRAW.choices(WORDS, k=DRAW.randint(2, 30))) for _ in range(40)]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
BERT = {"architecture": "bert", "config": TINY | {"max_position_embeddings": 32}}
EXPERTS = TINY | {"num_key_value_heads": 1, "num_local_experts": 2, "router_aux_loss_coef": 1.0}
SHARED = {
    "batch": {"examples": 8},
    "train": {"steps": 8, "checkpoint_every": 4, "keep_checkpoints": 1, "precision": "fp32"},
    "cluster": {"workers": 0},
}
JOBS = {
    "masked": {
        "task": "masked_lm",
        "data": {"train": ["copies/", "a.warc.wet.gz"], "valid": 0.3, "max_length": 16},
        "tokenizer": {"train": "bpe", "size": 270},
        "model": BERT,
    },
    "causal": {
        "task": "causal_lm",
        "data": {"train": "chats.jsonl", "valid": "chats.jsonl", "max_length": 16},
        "model": {"pretrained": "./base"},
    },
    "experts": {
        "task": "causal_lm",
        "data": {"train": "copies/", "max_length": 16},
        "tokenizer": "vocab.txt",
        "model": {"architecture": "mixtral", "config": EXPERTS},
    },
    "classification": {
        "task": "classification",
        "data": {"train": "labels.parquet", "valid": "labels.parquet", "max_length": 16},
        "tokenizer": "vocab.txt",
        "model": BERT,
    },
    "prompt": {
        "task": {"type": "prompt", "template": "{text} {mask}", "verbalizer": {0: "a", 1: "b"}},
        "data": {"train": "labels.csv", "valid": 0.3, "max_length": 16},
        "tokenizer": "vocab.txt",
        "model": BERT,
    },
    "translation": {
        "task": {"type": "translation", "beam": 1},
        "data": {
            "train": {"source": "pieces.en", "target": "pieces.de"},
            "valid": {"source": "pieces.en", "target": "pieces.de"},
            "max_length": 16,
        },
        "tokenizer": "dict.txt",
        "model": {"architecture": "lstm", "config": {"hidden_size": 8, "num_hidden_layers": 1}},
    },
}


def write_inputs():
    write_lines(Path("vocab.txt"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    write_lines(Path("copies/a.txt"), [*TEXTS, *map(str.upper, TEXTS)])
    write_lines(Path("copies/_b.txt"), TEXTS[:5])
    header = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    pages = "".join(header.format(len(text), text) for text in TEXTS[:5])
    Path("a.warc.wet.gz").write_bytes(gzip.compress(pages.encode(), mtime=0))
    chats = (json.dumps({"text": f"<|im_start|> {text} <|im_end|>"}) for text in TEXTS)
    write_lines(Path("chats.jsonl"), chats)

    write_csv(Path("labels.csv"), [("text", "label"), *((t, n % 2) for n, t in enumerate(TEXTS))])
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["y", "n"])}
    table = {"text": TEXTS, "label": [number % 3 - 1 for number in range(len(TEXTS))]}
    datasets.Dataset.from_dict(table, datasets.Features(features)).to_parquet("labels.parquet")

    write_lines(Path("dict.txt"), [f"{word}{mark} 1" for word in WORDS for mark in ("", "@@")])
    write_lines(Path("pieces.en"), [text[:9] for text in TEXTS])
    write_lines(Path("pieces.de"), [text[:9].replace(" ", "@@ ", 1) for text in TEXTS])
    write_pretrained_decoder(Path("base"))


def write_pretrained_decoder(folder):
    ids = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    backend = tokenizers.Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **TINY)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def stop_half_way(file):
    name = "queue" if hasattr(Learner, "queue") else "step"
    take_step = getattr(Learner, name)

    def step(learner, batch, *others):
        if batch.step == 6:
            raise KeyboardInterrupt
        return take_step(learner, batch, *others)

    setattr(Learner, name, step)
    try:
        orchestrator.run(file)
    except KeyboardInterrupt:
        setattr(Learner, name, take_step)


def store(target):
    write_inputs()
    expected = {}
    for name, job in JOBS.items():
        file = write_lines(Path(f"{name}.yaml"), [json.dumps(job | SHARED)])
        summary = orchestrator.run(file, ["output=whole"])
        expected[name] = {
            "steps": [[row["checksum"], row["loss"]] for _, row in steps_of(Path("whole", name))],
            "valid/loss": summary["metrics"].get("valid/loss"),
        }
        stop_half_way(file)
    write_lines(Path("expected.json"), [json.dumps(expected)])

    left_out = shutil.ignore_patterns("whole", ".cache", "mlflow.db", "mlartifacts", "*.lock")
    shutil.copytree(".", target, ignore=left_out)
    for file in (*target.rglob("job.yaml"), *target.rglob("metrics.jsonl")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", "/stored/"))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store(folder)
