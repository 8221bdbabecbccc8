"""Packed attention by its definition: one matrix over all tokens, most of it masked."""

from contextlib import contextmanager

import pytest
import torch

from orchestrator.models import attention


def weights_of(query, key, starts, key_starts, causal, scale, left=None, right=None):
    """[heads, queries, keys], from [tokens, heads, width]. A window is as flash attention's."""
    (rows, here), (columns, there) = (
        (owner := torch.bucketize(n, offsets, right=True), n - offsets[owner - 1])
        for n, offsets in ((torch.arange(len(query)), starts), (torch.arange(len(key)), key_starts))
    )
    ahead = there - here[:, None]
    sees = (rows[:, None] == columns) & ((ahead <= 0) | (not causal))
    if left is not None:
        sees &= (-left <= ahead) & (ahead <= right)
    scores = torch.einsum("qhd,khd->hqk", query.float(), for_each_head(key, query)) * scale
    return scores.masked_fill(~sees, -torch.inf).softmax(2)


def for_each_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1)


def _weights(q, k, starts, key_starts, longest, longest_key, causal, options):
    assert starts.dtype == key_starts.dtype == torch.int32
    with torch._C.DisableTorchFunction():  # A kernel's own reads are not the host's.
        assert (starts.diff().max(), key_starts.diff().max()) == (longest, longest_key)
    window = options.get("window_size_left"), options.get("window_size_right")
    return weights_of(q, k, starts, key_starts, causal, options["scale"], *window)


def _forward(q, k, v, starts, key_starts, longest, longest_key, dropout, causal, debug, **options):
    assert q.dtype == k.dtype == v.dtype and q.stride(2) == k.stride(2) == v.stride(2) == 1
    weights = _weights(q, k, starts, key_starts, longest, longest_key, causal, options)
    attended = torch.empty_like(q).copy_(torch.einsum("hqk,khd->qhd", weights, for_each_head(v, q)))
    state = torch.zeros(2, dtype=torch.uint64)
    return attended, torch.zeros(weights.shape[:2]), state, state[0].clone(), q.new_empty(0)


def _backward(errors, q, k, v, _, __, *settings, **options):
    weights, errors = _weights(q, k, *settings[:4], settings[5], options), errors.float()
    to_weights = torch.einsum("qhd,khd->hqk", errors, for_each_head(v, q))
    to_scores = weights * (to_weights - (weights * to_weights).sum(2, True)) * options["scale"]
    gradients = (
        torch.einsum("hqk,khd->qhd", to_scores, for_each_head(k, q)),
        torch.einsum("hqk,qhd->khd", to_scores, q.float()),
        torch.einsum("hqk,qhd->khd", weights, errors),
    )
    return tuple(
        torch.empty_like(states).copy_(gradient.unflatten(1, (states.shape[1], -1)).sum(2))
        for states, gradient in zip((q, k, v), gradients, strict=True)
    )


@contextmanager
def flash_on_the_cpu():
    """Gives torch's CUDA operator a CPU kernel without dropout, so that a GPU's path runs here."""
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        pytest.MonkeyPatch.context() as patch,
    ):
        aten.impl("_flash_attention_forward", _forward, "CPU")
        aten.impl("_flash_attention_backward", _backward, "CPU")
        patch.setattr(attention, "has_flash", lambda value: True)
        yield
