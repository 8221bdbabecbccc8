"""A stock model of any size that runs in little memory and time, to see whether it can run."""

from functools import partial
from typing import Any

import numpy as np
import torch

from orchestrator.models.driver import repeated_layers

_RANDOM_WEIGHTS = 1 << 20  # at the start of each tensor; the rest are zeros


def fill(meta_model: Any) -> None:
    """Give a meta model real buffers, and weights that are all views of one array."""
    for module in meta_model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    meta_model.apply(partial(_set_initialized, False))
    meta_model.initialize_weights()  # which computes the buffers, as `from_pretrained` has it do

    parameters = list(meta_model.parameters())
    # The system gives zeros no memory until they are written to.
    shared = np.zeros(max(one.numel() for one in parameters), np.float32)
    drawn = min(len(shared), _RANDOM_WEIGHTS)
    shared[:drawn] = 0.02 * np.random.default_rng(0).standard_normal(drawn, np.float32)
    for parameter in parameters:
        if parameter.ndim > 1:
            values = torch.from_numpy(shared[: parameter.numel()]).view(parameter.shape)
        else:
            values = torch.full(parameter.shape, 0.5)
        # A gradient would take real memory. The norms' lead the backward pass through every layer.
        learns = parameter.requires_grad and parameter.ndim < 2
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values.to(parameter.dtype), learns))


def skip_repeated_layers(stock: Any) -> None:
    """Run only the first layer of each kind. The others repeat the last result in their stack."""
    layers = set(repeated_layers(stock))
    for stack in stock.modules():
        kinds = set()
        latest: list[Any] = [None]
        for layer in (child for child in stack.children() if child in layers):
            kind = tuple((name, one.shape) for name, one in layer.named_parameters())
            if kind in kinds:
                layer.forward = partial(_repeat, latest)
            else:
                layer.register_forward_hook(partial(_remember, latest))
            kinds.add(kind)


def _set_initialized(value: bool, module: Any) -> None:
    module._is_hf_initialized = value


def _remember(latest: list[Any], layer: Any, inputs: Any, output: Any) -> None:
    latest[0] = output


def _repeat(latest: list[Any], *inputs: Any, **keywords: Any) -> Any:
    return latest[0]
