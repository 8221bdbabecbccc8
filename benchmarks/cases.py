"""The jobs on which Samestep and Trainer are compared, and the arithmetic that each one needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.job_file import read_job
from pipelines.masking import NO_TARGET
from pipelines.ragged import Ragged
from pipelines.recipes import Examples

JOBS = Path(__file__).parent.parent / "jobs"


@dataclass(frozen=True)
class Case:
    job: dict[str, Any]
    steps: int  # that Samestep takes in a turn
    peer_steps: dict[str, int]  # and Trainer, in each of its set-ups
    peer_passes: int = 1  # of a padded or bucketed step, where memory is short for one

    @property
    def warm_up_steps(self) -> int:
        return max(2, self.steps // 10)


def cases(data: Path, tokenizer: str | dict[str, Any]) -> dict[str, Case]:
    """By name. `data` holds wikitext2/ and multi30k/."""
    wiki = str(data / "wikitext2" / "train.txt")
    pairs = {"source": f"{data}/multi30k/train.en", "target": f"{data}/multi30k/train.de"}

    def encoder(architecture: str, width: int, layers: int, tokens: int = 4096) -> dict[str, Any]:
        config = {"hidden_size": width, "num_hidden_layers": layers}
        config |= {"num_attention_heads": width // 64, "intermediate_size": 4 * width}
        if architecture == "modernbert":
            config |= {"intermediate_size": 3 * width // 2, "sparse_prediction": True}
        return {
            "task": "masked_lm",
            "data": {"train": wiki, "max_length": 512, "overflow": "keep_start"},
            "tokenizer": tokenizer,
            "model": {"architecture": architecture, "config": config},
            "batch": {"tokens": tokens},
        }

    def steps(padded: int, bucketed: int, concatenated: int) -> dict[str, int]:
        given = {"padded": padded, "bucketed": bucketed, "concatenated": concatenated}
        return {set_up: count for set_up, count in given.items() if count}

    translation = read_job(JOBS / "translation-multi30k.yaml", {"data": {"train": pairs}})
    causal = read_job(JOBS / "causal-wikitext2.yaml", {"data": {"train": wiki}})
    return {
        "bert-128x2": Case(encoder("bert", 128, 2), 120, steps(4, 12, 10)),
        "bert-256x4": Case(encoder("bert", 256, 4), 40, steps(2, 8, 5)),
        "bert-768x12": Case(encoder("bert", 768, 12), 5, steps(1, 3, 2), peer_passes=4),
        "modernbert-128x2": Case(encoder("modernbert", 128, 2), 120, steps(0, 25, 25)),
        "modernbert-256x4": Case(encoder("modernbert", 256, 4), 40, steps(0, 16, 16)),
        "modernbert-base": Case(
            encoder("modernbert", 768, 22, 65536), 60, steps(0, 8, 30), peer_passes=5
        ),
        "translation": Case(translation, 60, steps(0, 25, 0)),
        "causal": Case(causal, 100, steps(0, 25, 0)),
    }


def useful_operations(config: Any, batch: Examples) -> float:
    """Those of the matrix products that an encoder's loss and gradient cannot do without.

    So the last layer counts only at the targets, but for its keys and values.
    """
    labels, width = Ragged.from_arrow(batch["labels"]), config.hidden_size
    is_target, lengths = labels.values != NO_TARGET, labels.lengths[labels.rows]
    matrices = 3 if config.model_type == "modernbert" else 2  # of the feed-forward block
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers

    products = is_target.sum() * width * (width + config.vocab_size)
    for layer, kind in enumerate(kinds, start=1):
        reach = config.sliding_window if kind == "sliding_attention" else np.inf
        before, after = labels.positions, lengths - 1 - labels.positions
        keys = 1 + np.minimum(before, reach) + np.minimum(after, reach)
        asking = width * (2 * width + 2 * keys + matrices * config.intermediate_size)
        products += 2 * width**2 * len(keys)
        products += (asking[is_target] if layer == len(kinds) else asking).sum()
    return 2 * 3 * float(products)  # A multiplication and an addition; forward, and twice back.
