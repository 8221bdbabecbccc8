"""What all ways of driving a stock model share: the choice between unpadded and padded."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from orchestrator.models.attention import PACKED, Packing, is_rectangle, use_attention
from orchestrator.models.chunked_loss import Softmax, softmax_and_logsumexp
from orchestrator.models.config_keys import unset_sizes
from pipelines.errors import InputError, one_line
from pipelines.ragged import Ragged
from pipelines.tokenization import Tokenizer

MIN_FILL = 0.75  # of a padded rectangle's width, by each example in it
_FP32_ONLY = ("dbrx", "deberta", "xmod")  # whose stock code fails under autocast
_PROBE_TOKENS = 192
_STAND_IN_TOKENS = 12
_PROBE_TOLERANCE = 1e-4


class Driver(torch.nn.Module):
    unpadded: ClassVar[tuple[str, ...]] = ()  # the architectures that it can drive so

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock, self._stock_attention = stock, stock.config._attn_implementation
        self.packed = False
        self.min_fill = MIN_FILL  # 1 for a model whose results padding would change
        self.in_one_pass = False  # whether a micro-batch must be one rectangle, as FSDP needs
        self.softmax: Softmax = softmax_and_logsumexp  # of the loss, which may be compiled
        self.takes_bf16 = stock.config.model_type not in _FP32_ONLY
        self.has_tiled_attention = False
        # It would read the ids back from the GPU in every pass, to look for padding.
        stock.base_model.warn_if_padding_and_no_attention_mask = _no_warning

    def rectangles(self, *sides: np.ndarray, tokens: float = np.inf) -> Iterable[slice]:
        if self.in_one_pass:
            return [slice(0, len(sides[0]))]
        return rectangles(*sides, tokens=tokens, min_fill=self.min_fill)

    def padding_in(self, *sides: np.ndarray, tokens: float = np.inf) -> int:
        """Of those rectangles."""
        runs = (side[rows] for rows in self.rectangles(*sides, tokens=tokens) for side in sides)
        return sum(int((lengths.max() - lengths).sum()) for lengths in runs)

    @property
    def device(self) -> torch.device:
        return self.stock.device

    def tensor(self, array: np.ndarray, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return to_device(array, dtype, self.device)

    def packing(self, offsets: np.ndarray) -> Packing:
        lengths = np.diff(offsets)
        on_device = self.tensor(offsets, torch.int32)
        bounds = None
        if self.has_tiled_attention and self.training:
            of_examples = np.stack([offsets[:-1], offsets[1:]], 1, dtype=np.int32)
            bounds = self.tensor(of_examples.repeat(lengths, 0), torch.int32)
        return Packing(lengths, on_device, int(lengths.max()), is_rectangle(lengths), bounds)

    def pad(self, ids: Ragged) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids [examples, longest], and 1 where they are real. What fills the rest is masked."""
        real = np.arange(ids.lengths.max()) < ids.lengths[:, None]
        grid = np.full(real.shape, ids.values[0])
        grid[real] = ids.values
        return self.tensor(grid), self.tensor(real)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """Meanwhile the model takes rectangles and masks, as generation needs."""
        was_packed = self.packed
        self._pack(False)
        try:
            yield
        finally:
            self._pack(was_packed)

    @contextmanager
    def trying(self, *, training: bool = False) -> Iterator[None]:
        """Around a model's first run, where a config that was accepted may still fail."""
        self.train(training)
        try:
            with torch.set_grad_enabled(training):
                yield
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # each architecture fails in its own way
            hint = unset_sizes(self.stock.config) if "NoneType" in str(error) else ""
            raise InputError(
                f"model: transformers' {type(self.stock).__name__} fails on token ids with this "
                f"config: {type(error).__name__}: {one_line(error)}."
                f"{hint} Change model.config, or choose another model."
            ) from error

    def probe_examples(self, tokenizer: Tokenizer, max_length: int) -> Ragged:
        """Return the examples of `choose_path`. A stand-in need only show that it runs."""
        is_stand_in = getattr(self.stock, "is_stand_in", False)
        return probe_examples(
            tokenizer, min(max_length, _STAND_IN_TOKENS) if is_stand_in else max_length
        )

    def probe_loss(self) -> torch.Tensor:
        """Return a loss on the examples of `choose_path`, to try the backward pass with."""
        return torch.zeros(())

    @torch.no_grad()
    def pack_if_equal(self, expected: torch.Tensor, logits: Callable[[], torch.Tensor]) -> str:
        """Goes unpadded if `logits` then gives the stock ones. Says which path it chose."""
        architecture = self.stock.config.model_type
        padded = "runs on length-sorted padded micro-batches"
        if architecture not in self.unpadded:
            return f"{architecture} {padded}. Only {', '.join(self.unpadded)} run unpadded."
        self._pack(True)
        if not (gap := difference(logits(), expected)):
            return f"{architecture} runs unpadded; its logits match the stock forward pass."
        self._pack(False)
        return f"{architecture} {padded}: unpadded, its logits were {gap:.2g} off the stock ones."

    def _pack(self, packed: bool) -> None:
        if packed != self.packed:
            use_attention(self.stock, PACKED if packed else self._stock_attention)
            self.packed = packed


def _no_warning(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
    pass


def to_device(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A copy to a GPU is queued from pinned memory, so the host does not wait for it."""
    tensor = torch.tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest, or 0 if rounding explains it."""
    gap = (logits - expected).abs().max().item()
    return 0.0 if gap <= _PROBE_TOLERANCE * expected.abs().max().item() else gap


def rectangles(
    *sides: np.ndarray, tokens: float = np.inf, min_fill: float = MIN_FILL
) -> Iterator[slice]:
    """Runs of examples of similar lengths, given for each side. One holds up to `tokens`."""
    start, widths, shortest = 0, [0] * len(sides), np.inf
    for row, lengths in enumerate(zip(*(side.tolist() for side in sides), strict=True)):
        widths, shortest = list(map(max, widths, lengths)), min(shortest, sum(lengths))
        is_full = (row - start + 1) * sum(widths) > tokens
        if row and (is_full or shortest < min_fill * sum(widths)):
            yield slice(start, row)
            start, widths, shortest = row, list(lengths), sum(lengths)
    if len(sides[0]):
        yield slice(start, len(sides[0]))


def repeated_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that transformers marks as such. ALBERT's one shared layer is not among them."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def checkpoint_activations(model: torch.nn.Module) -> None:
    """Each layer then keeps only its input, and runs again for its gradient."""
    stock: Any = getattr(model, "stock", model)
    if not (repeated_layers(model) and getattr(stock, "supports_gradient_checkpointing", False)):
        raise InputError(
            "train.activation_checkpointing: this model has no layers that transformers can run "
            "again. Remove the key, and lower batch.micro_tokens instead."
        )
    # Its new name is not in all the releases of transformers that we support.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        stock.gradient_checkpointing_enable({"use_reentrant": False})


def probe_examples(tokenizer: Tokenizer, max_length: int) -> Ragged:
    """Examples that would show a leak between neighbours, a lost window or a shifted position."""
    room = tokenizer.room(min(max_length, _PROBE_TOKENS))
    lengths = np.minimum([room, 22, 22, min(7, max(1, room - 3))], room)
    values = np.random.default_rng(0).choice(tokenizer.ordinary_ids, lengths.sum())
    return Ragged.from_lengths(values, lengths).framed(tokenizer.opening, tokenizer.closing)
