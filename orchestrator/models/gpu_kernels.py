"""Changes to an unpadded model that pay only once it is compiled for a GPU."""

from importlib import import_module
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch.nn.functional import linear

from orchestrator.models.driver import Driver


def use_gpu_kernels(model: Driver) -> None:
    if model.device.type == "cuda" and find_spec("triton"):
        import_module("orchestrator.models.tiled_attention")  # which registers its operators
        model.has_tiled_attention = True
    if model.stock.config.model_type == "modernbert":
        for layer in model.stock.base_model.layers:
            # With a `partial`, each layer would be compiled by itself.
            layer.mlp.forward = MethodType(_gated_in_two_products, layer.mlp)


def _gated_in_two_products(mlp: Any, states: torch.Tensor) -> torch.Tensor:
    """ModernBERT splits one product's result. Joining the halves' gradients is the slower way."""
    weights = mlp.Wi.weight.chunk(2)
    biases = (None, None) if mlp.Wi.bias is None else mlp.Wi.bias.chunk(2)
    activated = mlp.act(linear(states, weights[0], biases[0]))
    gate = linear(states, weights[1], biases[1])
    return mlp.Wo(mlp.drop(activated * gate))
