"""How many tokens a forward pass takes: as many as fit the device, and fewer if that was wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from orchestrator.models.chunked_loss import GPU_CHUNK_LOGITS
from orchestrator.spec import Job
from orchestrator.training.flops import layer_matrices
from pipelines.errors import JobError

_MOST_GPU_TOKENS = 1 << 17  # Larger passes are no faster.
_USABLE_SHARE = 0.9  # of a GPU's memory
# Bytes that a token's activations take for each input and output of a matrix. Compiled GPT-2,
# Llama and ModernBERT took 1.8 to 2.4. Without compiling, every intermediate result is kept.
_COMPILED_BYTES, _BF16_BYTES, _FP32_BYTES = 2.4, 6, 10
_CHECKPOINTING_GAIN = 4

Result = TypeVar("Result")


class SmallerMicroBatches(JobError):
    """The workers must start again with fewer tokens in a pass. Its argument is that number."""

    def __str__(self) -> str:
        return f"The GPU ran out of memory. Going on with micro-batches of {self.args[0]:,} tokens."


@dataclass
class MicroBatchSize:
    tokens: int
    least: int  # the longest example
    can_retry: bool = True  # Sharded ranks cannot: the others are waiting within the pass.

    def fit(self, work: Callable[[int], Result], batch_tokens: int) -> Result:
        """Gives `work(tokens)`. Each time that the GPU runs out of memory, halves the tokens."""
        while True:
            try:
                return work(self.tokens)
            except torch.OutOfMemoryError:
                tried = min(self.tokens, batch_tokens)
                if tried <= self.least:
                    raise
            # Out here, the traceback no longer holds the failed pass's tensors.
            self.tokens = max(self.least, tried // 2)
            if not self.can_retry:
                raise SmallerMicroBatches(self.tokens)


def tokens_that_fit(
    job: Job, model: torch.nn.Module, memory: int, *, shards: int, bf16: bool, is_compiled: bool
) -> int:
    """An estimate for a GPU of `memory` bytes, which holds one of the model's `shards`."""
    weights = sum(weight.numel() for weight in model.parameters())
    learning = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    state = (4 * weights + 12 * learning) / shards  # with gradients and AdamW's two moments
    bf16_copy = 2 * weights
    logits = GPU_CHUNK_LOGITS * (4 if is_compiled else 8)
    room = _USABLE_SHARE * memory - state - bf16_copy - logits

    widths = sum(sum(shape[-2:]) for shape in layer_matrices(model).values())
    if not bf16:
        token_bytes: float = widths * _FP32_BYTES
    else:
        token_bytes = widths * (_COMPILED_BYTES if is_compiled else _BF16_BYTES)
    if job.train.activation_checkpointing:
        token_bytes /= _CHECKPOINTING_GAIN
    tokens = min(_MOST_GPU_TOKENS, room / max(1, token_bytes))
    return max(1, int(tokens // job.longest_example)) * job.longest_example
