"""A model on torch's meta device: its modules and shapes, without its memory."""

from copy import deepcopy
from typing import Any

import torch
import transformers

Shapes = dict[str, tuple[int, ...]]


def fresh_model(auto_class: str, config: Any) -> Any:
    """Return the stock model with fresh weights in fp32."""
    auto = getattr(transformers, auto_class)
    # A model writes its choice of attention into its config.
    return auto.from_config(deepcopy(config), dtype=torch.float32, trust_remote_code=False)


def meta_model(auto_class: str, config: Any) -> Any:
    with torch.device("meta"):
        return fresh_model(auto_class, config)


def shapes_of(model: torch.nn.Module) -> Shapes:
    """Return the shape of each tensor that a checkpoint holds, by name."""
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
