"""Packed attention where there is no kernel for it: a call for each run of equal examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from orchestrator.models.cpu_kernels import DropoutMasks

if TYPE_CHECKING:
    from orchestrator.models.attention import Packing

_LONGEST_MASK = 2048  # A window's mask over a whole example grows with the square of its length.
_LEAST_BLOCK = 128

Shapes = Sequence[tuple[int, int]]
"""For each run, its number of examples and their length."""


@contextmanager
def _directly() -> Iterator[None]:
    """`CpuKernels` has nothing to replace here, and would look at thousands of calls."""
    with torch._C.DisableTorchFunction():
        yield


@torch.compiler.disable  # Each batch would need a graph of its own.
@_directly()
def attend_in_rectangles(
    query: torch.Tensor,  # [tokens, heads, head width], as are key, value and the result
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Packing,
    keys: Packing,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> torch.Tensor:
    """Neighbours of equal length are a rectangle as they lie, so nothing is padded or gathered."""
    pairs = groupby(zip(queries.lengths.tolist(), keys.lengths.tolist(), strict=True))
    runs = [(len(list(run)), *lengths) for lengths, run in pairs]
    shapes = [[(run[0], run[side]) for run in runs] for side in (1, 2, 2)]
    if window and keys.longest > max(_LONGEST_MASK, 3 * window):
        return _long_and_local(query, key, value, keys, causal, window, scale, dropout)
    if not query.is_cpu:
        # With grouped heads, torch's only kernel for fp32 holds every score at once.
        key, value = _for_each_head(key, query), _for_each_head(value, query)
        return _by_torch(query, key, value, shapes, keys.longest, causal, window, scale, dropout)
    # On rectangles this small, the CPU's bf16 kernels take twice as long as its fp32 ones.
    q, k, v = query.float(), key.float(), value.float()
    with torch.autocast("cpu", enabled=False):
        if not dropout:
            return _by_torch(q, k, v, shapes, keys.longest, causal, window, scale, dropout)
        k, v = _for_each_head(k, q), _for_each_head(v, q)
        seen = _seen(keys.longest, causal, window, q.device)
        return _WithDropout.apply(q * scale, k, v, shapes, seen, DropoutMasks(dropout))


def _long_and_local(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    examples: Packing,
    causal: bool,
    window: int,
    scale: float,
    dropout: float,
) -> torch.Tensor:
    """Attend a block of queries at a time, so that memory and time are linear in the length."""
    block = max(window - 1, _LEAST_BLOCK)
    # A block's keys are those of the block before it, its own, and those of the next.
    seen = _seen(3 * block, causal, window, query.device)
    assert seen is not None
    states = [query, _for_each_head(key, query), _for_each_head(value, query)]
    if query.is_cpu:
        states = [one.float() for one in states]

    outputs = []
    for example in zip(*(one.split(examples.lengths.tolist()) for one in states), strict=True):
        queries, keys, values = (one.transpose(0, 1)[None].split(block, 2) for one in example)
        for index, q in enumerate(queries):
            near = slice(max(0, index - 1), index + (1 if causal else 2))
            k = torch.cat(keys[near], 2)
            v = torch.cat(values[near], 2)
            first = block if index else 0
            mask = seen[first : first + q.shape[2], : k.shape[2]]
            with torch.autocast("cpu", enabled=False):
                attended = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
            outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)


def _for_each_head(states: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    group = query.shape[1] // states.shape[1]
    return states.repeat_interleave(group, 1) if group > 1 else states


def _by_torch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    shapes: Sequence[Shapes],
    longest: int,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> torch.Tensor:
    seen = _seen(longest, causal, window, query.device) if window else None
    options: dict[str, Any] = {"scale": scale, "enable_gqa": key.shape[1] < query.shape[1]}
    outputs = []
    for q, k, v in zip(*map(_rectangles, (query, key, value), shapes), strict=True):
        mask = None if seen is None else seen[: q.shape[2], : q.shape[2]]
        attended = scaled_dot_product_attention(
            q, k, v, mask, dropout, causal and mask is None, **options
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


class _WithDropout(torch.autograd.Function):
    """torch's CPU kernel has no dropout, and its fallback draws the masks slowly."""

    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        shapes: Sequence[Shapes],
        seen: torch.Tensor | None,
        masks: DropoutMasks,
    ) -> torch.Tensor:
        output, saved = query.new_empty(query.shape), list[torch.Tensor]()
        tensors = zip(
            *map(_rectangles, (query, key, value, output), [*shapes, shapes[0]]), strict=True
        )
        for q, k, v, attended in tensors:
            weights = q @ k.mT  # [examples, heads, queries, keys]
            if seen is not None:
                weights += seen[: q.shape[2], : q.shape[2]]
            torch.softmax(weights, 3, out=weights)
            kept = masks.like(weights).mul_(weights)
            torch.mul(kept @ v, masks.scale, out=attended)
            saved += [weights, kept]
        context.save_for_backward(query, key, value, output, *saved)
        context.shapes, context.scale = shapes, masks.scale
        return output

    @staticmethod
    @_directly()
    def backward(context: Any, errors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, *saved = context.saved_tensors
        gradients = [states.new_empty(states.shape) for states in (query, key, value)]
        # Softmax's gradient takes each row's weighted mean from it, which the output already holds.
        means = (errors * output).sum(2, keepdim=True)
        tensors = (query, key, value, *gradients, errors * context.scale, means)
        shapes = [*context.shapes, *context.shapes, context.shapes[0], context.shapes[0]]
        for q, k, v, to_q, to_k, to_v, error, mean, weights, kept in zip(
            *map(_rectangles, tensors, shapes), saved[::2], saved[1::2], strict=True
        ):
            to_scores = (error @ v.mT).mul_(kept).addcmul_(weights, mean, value=-1)
            to_q.copy_(to_scores @ k)
            to_k.copy_(to_scores.mT @ q)
            to_v.copy_(kept.mT @ error)
        return *gradients, None, None, None


def _rectangles(states: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    """[tokens, heads, head width] -> for each run, [examples, heads, length, head width]"""
    # One split, as each slice would make a gradient of the whole tensor's size.
    runs = states.split([count * length for count, length in shapes])
    return [
        run.view(*shape, *run.shape[1:]).transpose(1, 2)
        for run, shape in zip(runs, shapes, strict=True)
    ]


def _seen(
    length: int, causal: bool, window: int | None, device: torch.device
) -> torch.Tensor | None:
    """To add to the scores: 0 where a query sees a key, and else -inf. None if all see all."""
    reach = min(window or length, length) - 1
    if not causal and reach == length - 1:
        return None
    sees = torch.ones(length, length, dtype=torch.bool, device=device)
    return torch.where(sees.triu(-reach).tril(0 if causal else reach), 0.0, -torch.inf)
