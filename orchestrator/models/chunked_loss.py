"""A vocabulary head and its cross-entropy in one, so that only a chunk's logits ever exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from orchestrator.models.cpu_kernels import product, weight_gradient

CHUNK = 1024  # targets, at most, on a CPU
GPU_CHUNK_LOGITS = 1 << 29
_GPU_ALIGNMENT = 64  # Tensor cores are several times slower on rows of other lengths.

Softmax = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def softmax_and_logsumexp(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both for each row. The first has the logits' dtype and may overwrite them.

    This is all the work that touches every logit, and so the part that is worth compiling.
    """
    scores = logits.float()
    highest = scores.amax(1)
    probabilities = torch.softmax(scores, 1, out=scores)
    # A label's probability may be too small for a float, but the largest never is.
    logsumexp = highest.double() - probabilities.amax(1).double().log()
    return probabilities.to(logits.dtype), logsumexp


def chunked_cross_entropy(
    features: torch.Tensor,  # [targets, width]
    weight: torch.Tensor,  # [vocabulary, width]
    bias: torch.Tensor | None,
    labels: torch.Tensor,  # [targets]
    smoothing: float = 0.0,
    softmax: Softmax = softmax_and_logsumexp,
) -> torch.Tensor:
    """The sum over the targets, in float64."""
    learns = torch.is_grad_enabled()
    return _Fused.apply(features, weight, bias, labels, smoothing, softmax, learns)


class _Fused(torch.autograd.Function):
    """The forward pass takes the gradients while it has the logits, so none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        features: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        smoothing: float,
        softmax: Softmax,
        learns: bool,
    ) -> torch.Tensor:
        of_features, of_weight, of_bias = (learns and x for x in ctx.needs_input_grad[:3])
        device = features.device.type
        if torch.is_autocast_enabled(device):
            features = features.to(torch.get_autocast_dtype(device))
            weight = weight.to(features.dtype)
        vocabulary = len(weight)
        weight, bias = _aligned(weight, bias)
        chunk = CHUNK if features.is_cpu else max(1, GPU_CHUNK_LOGITS // len(weight))
        chunks = max(1, -(-len(labels) // chunk))

        total = features.new_zeros((), dtype=torch.float64)
        grad_features = []
        grad_weight = grad_bias = None
        for inputs, some in zip(features.chunk(chunks), labels.chunk(chunks), strict=True):
            logits = product(inputs, weight, bias)
            loss, grad_logits = _loss_and_gradient(logits, some, vocabulary, smoothing, softmax)
            total += loss
            if of_features:
                grad_features.append(product(grad_logits, weight.T))
            if of_weight:
                grad_weight = _add(grad_weight, weight_gradient(grad_logits, inputs)[:vocabulary])
            if of_bias:
                grad_bias = _add(grad_bias, grad_logits.sum(0, dtype=torch.float32)[:vocabulary])
            del logits, grad_logits  # before the next chunk's are made
        ctx.gradients = torch.cat(grad_features) if of_features else None, grad_weight, grad_bias
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return *scaled, None, None, None, None


def _aligned(
    weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """On a GPU, pads the vocabulary with tokens whose logits are -inf."""
    extra = -len(weight) % _GPU_ALIGNMENT
    if weight.is_cpu or not extra:
        return weight, bias
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return pad(weight, (0, 0, 0, extra)), pad(bias, (0, extra), value=-torch.inf)


def _loss_and_gradient(
    logits: torch.Tensor,  # [chunk, vocabulary and its padding]
    labels: torch.Tensor,
    vocabulary: int,
    smoothing: float,
    softmax: Softmax,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and its gradient, which may overwrite the logits."""
    at_labels = logits.gather(1, labels[:, None]).squeeze(1).double()
    aimed = at_labels
    if smoothing:
        mean = logits[:, :vocabulary].mean(1, dtype=torch.float32)
        aimed = at_labels.lerp(mean.double(), smoothing)
    gradient, logsumexp = softmax(logits)
    # From the exact probability: in bf16, one that is near 1 has lost its distance from 1.
    missed = (at_labels - logsumexp).exp() - (1 - smoothing)
    gradient.scatter_(1, labels[:, None], missed[:, None].to(gradient.dtype))
    if smoothing:
        gradient -= smoothing / vocabulary
    return (logsumexp - aimed).sum(), gradient


def _add(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part.float() if total is None else total.add_(part)
