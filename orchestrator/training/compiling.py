"""`torch.compile` for a model's layers, with graphs whose number does not grow with the run."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.models.driver import repeated_layers
from orchestrator.training.options import Schedule

_STEPS_TO_REPAY = 2000


def compiles(schedule: Schedule, model: torch.nn.Module, device: torch.device, bf16: bool) -> bool:
    if schedule.options.compile is not None:
        return schedule.options.compile
    is_long, is_packed = schedule.steps >= _STEPS_TO_REPAY, getattr(model, "packed", False)
    return device.type == "cuda" and bf16 and is_packed and is_long


def compile_layers(model: torch.nn.Module, *, insist: bool, **options: Any) -> None:
    """Equal layers share a graph, and the number of tokens is a symbol in it, so none is padded.

    Unless `insist`, a machine that lacks a compiler runs them as they are.
    """
    torch._dynamo.config.suppress_errors = not insist
    # Otherwise a backward pass that cannot be compiled fails in mid-step, too late to fall back.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    for layer in repeated_layers(model):
        layer.forward = _in_training(layer, torch.compile(layer.forward, dynamic=True, **options))


def _in_training(layer: torch.nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluation and search would each need graphs of their own."""
    plain = layer.forward
    return lambda *inputs, **keywords: (compiled if layer.training else plain)(*inputs, **keywords)
