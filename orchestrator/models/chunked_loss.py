"""A vocabulary head and its cross-entropy in one, so that only a chunk's logits ever exist."""

from typing import Any

import torch
from torch.nn.functional import linear

CHUNK = 512  # targets


def chunked_cross_entropy(
    features: torch.Tensor,  # [targets, width]
    weight: torch.Tensor,  # [vocabulary, width]
    bias: torch.Tensor | None,
    labels: torch.Tensor,  # [targets]
    smoothing: float = 0.0,
) -> torch.Tensor:
    """The sum over the targets, in float64."""
    return _Fused.apply(features, weight, bias, labels, smoothing, torch.is_grad_enabled())


class _Fused(torch.autograd.Function):
    """The forward pass takes the gradients while it has the logits, so none is computed twice."""

    @staticmethod
    def forward(
        context: Any,
        features: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        smoothing: float,
        learns: bool,
    ) -> torch.Tensor:
        to_features, to_weight, to_bias = context.gradients = [
            torch.zeros_like(tensor) if tensor is not None and learns and needed else None
            for tensor, needed in zip(
                (features, weight, bias), context.needs_input_grad, strict=False
            )
        ]
        total = features.new_zeros((), dtype=torch.float64)
        for start in range(0, len(labels), CHUNK):
            rows = slice(start, start + CHUNK)
            inputs, answers = features[rows], labels[rows, None]
            # [chunk, vocabulary]
            scores = linear(inputs, weight, bias).log_softmax(1, torch.float32)
            total -= (1 - smoothing) * scores.gather(1, answers).double().sum()
            if smoothing:
                total -= smoothing * scores.mean(1).double().sum()
            if not learns:
                continue
            # The probabilities, less the smoothed answer.
            errors = scores.exp_().sub_(smoothing / len(weight)) if smoothing else scores.exp_()
            errors.scatter_(1, answers, errors.gather(1, answers) - (1 - smoothing))
            if to_features is not None:
                to_features[rows] = errors @ weight
            if to_weight is not None:
                to_weight += errors.T @ inputs
            if to_bias is not None:
                to_bias += errors.sum(0)
        return total

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(one if one is None else one.mul_(scale) for one in gradients), None, None, None
