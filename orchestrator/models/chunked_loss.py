"""A vocabulary head and its cross-entropy in one, so that only a chunk's logits ever exist."""

from typing import Any

import torch

from orchestrator.models.cpu_kernels import product, weight_gradient

CHUNK = 1024  # targets, at most
_ON_A_GPU = 4  # times as many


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
        of_features, of_weight, of_bias = (learns and x for x in context.needs_input_grad[:3])
        device = features.device.type
        if torch.is_autocast_enabled(device):
            precision = torch.get_autocast_dtype(device)
            features, weight = features.to(precision), weight.to(precision)
        chunks = max(1, -(-len(labels) // (CHUNK if features.is_cpu else CHUNK * _ON_A_GPU)))
        total = features.new_zeros((), dtype=torch.float64)
        to_features, to_weight, to_bias = [], None, None
        for inputs, answers in zip(features.chunk(chunks), labels.chunk(chunks), strict=True):
            loss, errors = _loss_and_errors(product(inputs, weight, bias), answers, smoothing)
            total += loss
            if of_bias:
                to_bias = _add(to_bias, errors.sum(0))
            errors = errors.to(weight.dtype)
            if of_features:
                to_features.append(product(errors, weight.T))
            if of_weight:
                to_weight = _add(to_weight, weight_gradient(errors, inputs))
        context.gradients = (
            torch.cat(to_features).float() if of_features else None,
            to_weight,
            to_bias,
        )
        return total

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(one if one is None else one.mul_(scale) for one in gradients), None, None, None


def _loss_and_errors(
    logits: torch.Tensor, answers: torch.Tensor, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and its gradient, which overwrites the logits [chunk, vocabulary]."""
    logits, answers = logits.float(), answers[:, None]
    aimed = logits.gather(1, answers).squeeze(1).double()
    if smoothing:
        aimed = aimed.lerp(logits.mean(1).double(), smoothing)
    highest = logits.amax(1).double()
    errors = torch.softmax(logits, 1, out=logits)
    # The answer's probability may be too small for a float, but the largest never is.
    loss = (highest - aimed - errors.amax(1).double().log()).sum()
    if smoothing:
        errors -= smoothing / errors.shape[1]
    return loss, errors.scatter_(1, answers, errors.gather(1, answers) - (1 - smoothing))


def _add(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part.float() if total is None else total.add_(part)
