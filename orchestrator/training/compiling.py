"""`torch.compile` for a model's layers and loss, in graphs whose number does not grow."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shapes

from orchestrator.models.chunked_loss import Softmax
from orchestrator.models.driver import Driver, repeated_layers
from orchestrator.models.gpu_kernels import use_gpu_kernels
from orchestrator.training.options import Schedule

_STEPS_TO_REPAY = 2000
_FLOPS_TO_REPAY = 1e16  # a minute or so of an H100 that runs the model as it is
_MOST_GRAPHS = 32  # Each kind of layer has one for each kind of attention.


def compiles(
    schedule: Schedule, model: torch.nn.Module, device: torch.device, bf16: bool, flops: float
) -> bool:
    """`flops` is a worker's share of the whole run."""
    if schedule.options.compile is not None:
        return schedule.options.compile
    repays = schedule.steps >= _STEPS_TO_REPAY or flops >= _FLOPS_TO_REPAY
    return device.type == "cuda" and bf16 and getattr(model, "packed", False) and repays


def compile_model(
    model: torch.nn.Module, *, insist: bool, in_bf16: bool = False, **options: Any
) -> None:
    """Equal layers share a graph, and the number of tokens is a symbol in it, so none is padded.

    Unless `insist`, a machine that lacks a compiler runs the model as it is. `in_bf16` is for a GPU
    under autocast: an unpadded model then gets a bf16 residual stream, and the GPU's kernels.
    """
    torch._dynamo.config.suppress_errors = not insist
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # Otherwise a backward pass that cannot be compiled fails in mid-step, too late to fall back.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Otherwise two sizes that are equal in the first batch must be so in all.
    shapes.use_duck_shape = False
    torch._dynamo.config.specialize_float = True  # or each layer would be traced twice

    compile_layer = _compile_layer
    if isinstance(model, Driver):
        model.softmax = _compile_for_any_rows(model.softmax, options)
        if in_bf16 and model.packed:
            use_gpu_kernels(model)
            compile_layer = _compile_layer_in_bf16
    for layer in repeated_layers(model):
        layer.forward = _in_training(layer, compile_layer(layer.forward, options))


def _compile_layer(forward: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return torch.compile(forward, dynamic=True, **options)


def _compile_layer_in_bf16(
    forward: Callable[..., Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Autocast leaves the states between layers in fp32, which doubles their memory traffic."""

    @torch.compile(dynamic=True, **options)
    def compiled(*inputs: Any, **keywords: Any) -> torch.Tensor:
        return forward(*inputs, **keywords).bfloat16()

    # The input is cast outside the graph, or the first layer would need a graph of its own.
    return lambda states, *others, **keywords: compiled(states.bfloat16(), *others, **keywords)


def _compile_for_any_rows(softmax: Softmax, options: dict[str, Any]) -> Softmax:
    """The vocabulary's size stays a constant, with which the kernel reads whole vectors."""
    compiled = torch.compile(softmax, **options)

    def for_any_rows(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        torch._dynamo.maybe_mark_dynamic(logits, 0)
        return compiled(logits)

    return for_any_rows


def _in_training(layer: torch.nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluation and search would each need graphs of their own."""
    plain = layer.forward
    return lambda *inputs, **keywords: (compiled if layer.training else plain)(*inputs, **keywords)
