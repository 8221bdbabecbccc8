"""A model's arithmetic, counted as published MFU figures count it, and the peaks of some GPUs."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from orchestrator.models.configs import text_config
from pipelines.ragged import Ragged
from pipelines.recipes import Examples

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by the first of these that is in a device's name.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "moe", "mlp")
_OTHER_MEDIA = re.compile("vision|visual|audio|multi_modal")  # towers that no text goes through


def peak_tflops(device: torch.device, bf16: bool) -> int | None:
    if not (device.type == "cuda" and bf16):
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for model, peak in _PEAKS.items() if model in name), None)


def vocabulary_head(model: torch.nn.Module) -> torch.nn.Module | None:
    stock: Any = getattr(model, "stock", model)
    return stock.get_output_embeddings() if hasattr(stock, "get_output_embeddings") else None


def layer_matrices(model: torch.nn.Module) -> dict[str, torch.Size]:
    """By name, the shapes of the matrices that multiply every token: no embedding, and no head."""
    head = vocabulary_head(model)
    return {
        f"{path}.{name}": weight.shape
        for path, module in model.named_modules()
        if module is not head and not isinstance(module, torch.nn.Embedding)
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim >= 2 and not _OTHER_MEDIA.search(path)
    }


@dataclass(frozen=True)
class _Stack:
    """An encoder or a decoder."""

    weights: int  # that multiply each token
    attention_width: int  # of all heads together
    reaches: list[int | None]  # for each layer, how far a token sees
    is_causal: bool

    def products(self, lengths: np.ndarray) -> int:
        pairs = sum(
            self.reaches.count(reach) * _pairs(lengths, reach, self.is_causal)
            for reach in set(self.reaches)
        )
        return self.weights * int(lengths.sum()) + 2 * self.attention_width * pairs


class FlopCounter:
    """Counts matrix products, forward and backward, with the vocabulary head at the targets only.

    Padding, masked scores and whatever is computed twice do not count.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        config = getattr(getattr(model, "stock", model), "config", None)
        is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
        if hasattr(config, "sub_configs"):
            config = text_config(config)
        head = vocabulary_head(model)
        head_weights = head.parameters() if head is not None else ()
        self._head_weights = sum(weight.numel() for weight in head_weights if weight.ndim > 1)
        used = {
            name: round(shape.numel() * _uses(name, config))
            for name, shape in layer_matrices(model).items()
        }
        self._encoder = None
        if is_encoder_decoder:
            encoding = sum(count for name, count in used.items() if ".encoder." in name)
            self._encoder = _stack(config, encoding, is_causal=False)
            self._stack = _stack(config, sum(used.values()) - encoding, is_causal=True)
        else:
            is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
            self._stack = _stack(config, sum(used.values()), is_causal)

    def count(self, examples: Examples, targets: int) -> int:
        lengths = examples["length"].to_numpy().astype(np.int64)
        products = self._head_weights * targets
        if self._encoder and "decoder_input_ids" in examples.column_names:
            sources = Ragged.from_arrow(examples["input_ids"]).lengths
            lengths = Ragged.from_arrow(examples["decoder_input_ids"]).lengths
            across = len(self._stack.reaches) * int(sources @ lengths)
            products += self._encoder.products(sources) + 2 * self._stack.attention_width * across
        products += self._stack.products(lengths)
        return 2 * 3 * products  # a multiplication and an addition; forward, and twice backward


def _stack(config: Any, weights: int, is_causal: bool) -> _Stack:
    heads = _number(config, "num_attention_heads")
    if not heads:
        return _Stack(weights, 0, [], is_causal)
    width = heads * (_number(config, "head_dim") or _number(config, "hidden_size") // heads)
    layers = _number(config, "num_hidden_layers")
    if is_causal:
        layers = _number(config, "decoder_layers") or layers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * layers
    window = _number(config, "sliding_window") or None
    attending = [kind for kind in kinds if kind not in _WITHOUT_ATTENTION]
    reaches = [window if kind == "sliding_attention" else None for kind in attending]
    return _Stack(weights, width, reaches, is_causal)


def _number(config: Any, *keys: str) -> int:
    """Return the first of these keys that the config has as one number for all layers, or 0."""
    for key in keys:
        # A config refuses, with an error of its own, to give a key that differs between layers.
        with suppress(Exception):
            if isinstance(value := getattr(config, key), int):
                return value
    return 0


def _uses(name: str, config: Any) -> float:
    """How often a token meets that matrix."""
    if ".albert_layer_groups." in name:
        return config.num_hidden_layers / config.num_hidden_groups
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts")
    if ".experts." in name and experts:
        return (_number(config, "num_experts_per_tok", "top_k_experts", "moe_topk") or 1) / experts
    return 1


def _pairs(lengths: np.ndarray, reach: int | None, is_causal: bool) -> int:
    """Of a query and a key that it sees."""
    far = lengths - 1 if reach is None else np.minimum(lengths - 1, reach)
    behind = int((far * lengths - far * (far + 1) // 2).sum())
    return int(lengths.sum()) + (behind if is_causal else 2 * behind)
