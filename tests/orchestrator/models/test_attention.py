from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.models import rectangle_attention
from orchestrator.models.attention import Packing, has_flash, packed_attention
from orchestrator.models.cpu_kernels import DropoutMasks
from tests.orchestrator.models.dense_attention import flash_on_the_cpu, for_each_head, weights_of

LENGTHS = [140, 33, 17, 17, 17, 3, 1, 20]
KINDS = {
    "plain": {},
    "window": {"window": 5},
    "causal, with grouped heads": {"causal": True, "key_heads": 2},
    "few queries": {"asking": [21, 0, 2, 2, 3, 0, 1, 0]},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def both(device="cpu", dtype=torch.float32, dropout=0.0, **kind):
    """The result and its gradients: ours, and by the definition."""
    window, causal, key_heads = (
        kind.get("window"),
        kind.get("causal", False),
        kind.get("key_heads", 4),
    )
    sides = [np.array(kind.get("asking", LENGTHS)), np.array(LENGTHS)]
    starts = [torch.tensor([0, *np.cumsum(side)], dtype=torch.int32) for side in sides]
    torch.manual_seed(0)
    shapes = [(sides[0].sum(), 4, 16), *[(sides[1].sum(), key_heads, 16)] * 2]
    q, k, v = states = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]

    torch.manual_seed(1)
    examples, sources = (
        Packing(side, offsets.to(device), int(side.max()))
        for side, offsets in zip(sides, starts, strict=True)
    )
    ours, _ = packed_attention(
        SimpleNamespace(is_causal=causal),
        *(one.to(device).transpose(0, 1)[None] for one in states),
        None,
        examples=examples,
        sources=sources,
        dropout=dropout,
        sliding_window=window,
    )
    weights = weights_of(q, k, *starts, causal, 0.25, *[window and window - 1] * 2)
    if dropout:
        torch.manual_seed(1)
        weights = weights * _kept(weights, starts, DropoutMasks(dropout))
    results = ours[0].float().cpu(), torch.einsum("hqk,khd->qhd", weights, for_each_head(v, q))
    return [(one, torch.autograd.grad(one.sin().sum(), states)) for one in results]


def _kept(weights, starts, masks):
    """The masks are drawn for each run of equal examples."""
    kept = torch.zeros_like(weights)
    spans = zip(*(pairwise(offsets.tolist()) for offsets in starts), strict=True)
    blocks = [kept[:, slice(*rows), slice(*columns)] for rows, columns in spans]
    while blocks:
        run = [blocks.pop(0)]
        while blocks and blocks[0].shape == run[0].shape:
            run.append(blocks.pop(0))
        for block, mask in zip(run, masks.like(torch.stack(run)), strict=True):
            block.copy_(mask * masks.scale)
    return kept


@every_kind
@pytest.mark.parametrize("path", ["rectangles", "dropout", "flash"])
def test_attention_and_its_gradients_are_those_of_the_definition(kind, path):
    with flash_on_the_cpu() if path == "flash" else nullcontext():
        ours, expected = both(dropout=0.3 * (path == "dropout"), **kind)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [5, 20])
def test_long_examples_in_blocks_have_the_attention_of_the_definition(causal, window, monkeypatch):
    monkeypatch.setattr(rectangle_attention, "_LONGEST_MASK", 32)
    monkeypatch.setattr(rectangle_attention, "_LEAST_BLOCK", 8)
    torch.testing.assert_close(
        *both(window=window, causal=causal, key_heads=2), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_local_layer_s_memory_is_linear_in_the_length(dropout):
    def saved_elements(length):
        sizes = []
        states = torch.randn(1, 1, length, 8, requires_grad=True)
        examples = Packing(np.array([length]), torch.tensor([0, length]), length)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()), int):
            packed_attention(
                None, *[states] * 3, None, examples=examples, sliding_window=65, dropout=dropout
            )
        return sum(sizes)

    assert saved_elements(8192) < 2.1 * saved_elements(4096)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.06)])
def test_a_gpu_s_attention_is_that_of_the_definition(kind, dtype, tolerance):
    torch.testing.assert_close(*both("cuda", dtype, **kind), rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("causal", "reach", "key_heads"),
    [(False, None, 4), (False, 4, 4), (True, None, 2), (True, 70, 1)],
)
def test_tiled_attention_and_its_gradients_are_those_of_the_definition(
    width, causal, reach, key_heads
):
    from orchestrator.models.tiled_attention import tiled_attention

    offsets = torch.tensor([0, *np.cumsum(LENGTHS)], dtype=torch.int32)
    bounds = offsets.unfold(0, 2, 1).repeat_interleave(torch.tensor(LENGTHS), 0).cuda()
    torch.manual_seed(0)
    joint = torch.randn(sum(LENGTHS), 4 + 2 * key_heads, width).bfloat16().requires_grad_()
    heads, scale = [4, key_heads, key_heads], width**-0.5

    back = reach or sum(LENGTHS)
    ours, _ = tiled_attention(
        *joint.cuda().split(heads, 1), bounds, back, 0 if causal else back, scale
    )
    q, k, v = joint.split(heads, 1)
    weights = weights_of(q, k, offsets, offsets, causal, scale, reach, reach)
    results = ours.float().cpu(), torch.einsum("hqk,khd->qhd", weights, for_each_head(v, q))
    outcomes = [(one, torch.autograd.grad(one.sin().sum(), joint)) for one in results]
    torch.testing.assert_close(*outcomes, rtol=0.04, atol=0.04)


@pytest.mark.gpu
def test_flash_attention_drops_out():
    ones = torch.ones(1, 4, 4096, 16, dtype=torch.bfloat16, device="cuda")
    alone = Packing(np.ones(4096, int), torch.arange(4097, dtype=torch.int32, device="cuda"), 1)
    attended, _ = packed_attention(None, ones, ones, ones, None, examples=alone, dropout=0.25)
    assert has_flash(ones)
    assert (attended == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert attended.float().mean().item() == pytest.approx(1, abs=0.03)
