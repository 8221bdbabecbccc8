"""Hugging Face Trainer on a Samestep job's stock model and examples."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import get_length_grouped_indices

from orchestrator.inputs import Inputs
from orchestrator.terminal import Terminal
from pipelines.masking import NO_TARGET

Example = dict[str, Any]
Pass = list[Example]

_CONCATENATED_LENGTH = 128
_GPU_LOADERS = 4  # processes that collate, so that Trainer never waits for them
_SORTED_TOGETHER = 50  # batches, by Trainer's group_by_length


@dataclass
class Peer:
    inputs: Inputs

    def __post_init__(self) -> None:
        self.task: Any = self.inputs.task
        corpus = self.inputs.corpus("train", map, Terminal())
        self.examples: Pass = corpus.read(range(len(corpus.blocks))).to_pylist()

    def passes(self, set_up: str, each_step: int, seed: int) -> list[Pass]:
        """An epoch of micro-batches, of which `each_step` hold a step's tokens on average."""
        examples = self._concatenated() if set_up == "concatenated" else self.examples
        lengths, (size, unit) = [one["length"] for one in examples], self.task.job.step_size
        count = round(size / each_step / (np.mean(lengths) if unit == "tokens" else 1))
        generator = torch.Generator().manual_seed(seed)
        if set_up == "bucketed":
            sorted_by = [len(one.get("input_ids") or one["source"]) for one in examples]
            order = get_length_grouped_indices(sorted_by, count, _SORTED_TOGETHER, generator)
        else:
            order = torch.randperm(len(examples), generator=generator).tolist()
        starts = range(0, len(order) - count + 1, count)
        return [[examples[row] for row in order[start : start + count]] for start in starts]

    def speed(self, set_up: str, steps: int, each_step: int, seed: int) -> float:
        """Real tokens per second.

        A batch's cost follows its length, so these are evenly spaced among all, by padded size.
        """
        each_step = 1 if set_up == "concatenated" else each_step
        by_size = sorted(self.passes(set_up, each_step, seed), key=_padded_size)
        count = steps * each_step
        chosen = [by_size[int((index + 0.5) / count * len(by_size))] for index in range(count)]
        chosen.reverse()  # The heap then grows in the warm-up, as it soon has in a long run.
        warm_up = [chosen[0], *[chosen[-1][:1]] * (each_step - 1)]
        warm_up *= 1 + (steps > 4)
        if (
            torch.cuda.is_available()
        ):  # cuDNN plans each new shape, which a long run does only once.
            warm_up = chosen
        compiles = torch.cuda.is_available() and set_up == "concatenated"
        _, seconds = self.train(warm_up, chosen, each_step, torch_compile=compiles)
        return sum(one["length"] for some in chosen for one in some) / seconds

    def train(
        self, warm_up: Sequence[Pass], timed: Sequence[Pass], each_step: int, **options: Any
    ) -> tuple[Any, float]:
        """The trained model, and the seconds that it took over the passes `timed`."""
        job, collate, clock = self.task.job, self._collator(), _Clock(len(warm_up) // each_step)
        torch.manual_seed(job.seed)
        model, _ = self.task.blueprint.build()
        with tempfile.TemporaryDirectory() as output:
            arguments = transformers.TrainingArguments(
                output,
                per_device_train_batch_size=1,  # An item of the data set is a whole micro-batch.
                gradient_accumulation_steps=each_step,
                train_sampling_strategy="sequential",
                num_train_epochs=1,
                bf16=job.train.precision == "bf16",
                label_smoothing_factor=getattr(job.task, "label_smoothing", 0.0),
                use_cpu=not torch.cuda.is_available(),
                dataloader_num_workers=_GPU_LOADERS if torch.cuda.is_available() else 0,
                remove_unused_columns=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                **options,
            )
            trainer = transformers.Trainer(
                model,
                arguments,
                data_collator=lambda items: collate(items[0]),
                train_dataset=[*warm_up, *timed],
                callbacks=[clock],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return model, clock.seconds

    def _concatenated(self) -> Pass:
        ids = np.concatenate([one["input_ids"] for one in self.examples])
        rows = ids[: len(ids) - len(ids) % _CONCATENATED_LENGTH].reshape(-1, _CONCATENATED_LENGTH)
        return [{"length": len(row), "input_ids": row} for row in rows.tolist()]

    def _collator(self) -> Callable[[Pass], Any]:
        if self.task.job.task.type == "translation":
            return _collate_pairs
        is_masked = self.task.job.task.type == "masked_lm"
        stock = transformers.DataCollatorForLanguageModeling(self.task.tokenizer, mlm=is_masked)
        return lambda examples: stock([{"input_ids": one["input_ids"]} for one in examples])


class _Clock(transformers.TrainerCallback):
    def __init__(self, warm_up_steps: int) -> None:
        self._warm_up_steps, self._started, self.seconds = warm_up_steps, 0.0, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = _now()

    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == self._warm_up_steps:
            self._started = _now()
        elif state.global_step == state.max_steps:
            self.seconds = _now() - self._started


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _padded_size(examples: Pass) -> int:
    return len(examples) * max(one["length"] for one in examples)


def _collate_pairs(pairs: Pass) -> dict[str, torch.Tensor]:
    def padded(side: str) -> torch.Tensor:
        return pad_sequence([torch.tensor(pair[side]) for pair in pairs], True, NO_TARGET)

    source, target = padded("source"), padded("target")
    return {
        "input_ids": source.clamp(min=0),
        "attention_mask": source != NO_TARGET,
        "decoder_input_ids": target[:, :-1].clamp(min=0),
        "labels": target[:, 1:].contiguous(),
    }
