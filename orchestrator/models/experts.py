"""Mixtures of experts: the loss that balances their routers, and their kernels."""

import inspect
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, Self

import torch
from torch.nn.functional import one_hot

from pipelines.errors import InputError

_STOCK_LOSS = "load_balancing_loss_func"  # in the module of each architecture that has one
_COEFFICIENT = re.compile(r".*(aux_loss|z_loss|moe_loss).*")
_ROW_BYTES = 16  # torch's grouped product needs each row to be a multiple of this


@dataclass(frozen=True)
class AuxLoss:
    """Of one micro-batch, as means over its tokens."""

    balancing: torch.Tensor  # without its coefficient
    weighted: torch.Tensor  # what the stock model adds to its loss, with any z-loss


@dataclass(frozen=True)
class _Routing:
    """One forward pass of an encoder or a decoder."""

    logits: tuple[torch.Tensor, ...]  # for each router; most are [examples * length, experts]
    mask: torch.Tensor  # [examples, length], 0 at padding


class Balancing:
    """Takes a stock model's balancing loss over all the forward passes of a micro-batch."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._module = sys.modules[type(stock).__module__]
        self._stacks = [stock.base_model]
        if stock.config.is_encoder_decoder:
            self._stacks = [stock.get_encoder(), stock.get_decoder()]
        self._passes: list[list[_Routing]] = [[] for _ in self._stacks]

    @classmethod
    def of(cls, model: torch.nn.Module) -> Self | None:
        """Return None unless the stock model adds a balancing loss to its own."""
        stock = getattr(model, "stock", model)
        if not hasattr(stock, "base_model"):
            return None
        forward = inspect.unwrap(type(stock).forward)
        return cls(stock) if _STOCK_LOSS in forward.__code__.co_names else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep the routers' logits meanwhile. That must include a backward pass that recomputes."""
        with ExitStack() as hooks:
            for stack, passes in zip(self._stacks, self._passes, strict=True):
                hooks.enter_context(stack.register_forward_pre_hook(_ask, with_kwargs=True))
                keep = partial(_keep, passes)
                hooks.enter_context(stack.register_forward_hook(keep, with_kwargs=True))
                hooks.callback(passes.clear)
            yield

    def loss(self) -> AuxLoss | None:
        """Return the loss of what has been recorded, or None if no layer has a router."""
        sides = [passes for passes in self._passes if passes]
        if not sides:
            return None
        stock = self._stock
        if not hasattr(self._module, "router_z_loss_func"):
            balancing = torch.stack([self._over_tokens(side) for side in sides]).sum()
            return AuxLoss(balancing, _coefficient(stock) * balancing)
        balancing, z_loss = torch.stack([_switch_losses(side) for side in sides]).sum(0)
        return AuxLoss(
            balancing, _coefficient(stock) * balancing + stock.router_z_loss_coef * z_loss
        )

    def _over_tokens(self, passes: list[_Routing]) -> torch.Tensor:
        """Call the stock function as if all the passes had been one row."""
        by_router = zip(*(routing.logits for routing in passes), strict=True)
        logits = tuple(torch.cat(pieces, -2).float() for pieces in by_router)
        mask = torch.cat([routing.mask.flatten() for routing in passes])[None]
        function = getattr(self._module, _STOCK_LOSS)
        sizes = (
            self._stock if hasattr(self._stock, "num_experts") else self._stock.config.text_config
        )
        options = {"top_k": getattr(sizes, "num_experts_per_tok", 2), "attention_mask": mask}
        if "num_keys" in inspect.signature(function).parameters:  # Doge's experts form a square.
            options["num_keys"] = math.isqrt(sizes.num_experts)
        return function(logits, sizes.num_experts, **options)


def _ask(stack: Any, inputs: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return inputs, keywords | {"output_router_logits": True}


def _keep(passes: list[_Routing], stack: Any, inputs: Any, keywords: Any, output: Any) -> None:
    logits = getattr(output, "router_logits", None)
    if logits is not None:
        output.router_logits = None  # Otherwise the stock model takes the loss of this pass alone.
    if not logits:
        return
    states = output.last_hidden_state
    mask = keywords.get("attention_mask")
    if mask is None:
        mask = torch.ones(states.shape[:2], device=states.device)
    passes.append(_Routing(tuple(logits), mask))


def _coefficient(stock: Any) -> float:
    for name in ("router_aux_loss_coef", "aux_loss_coef"):
        if hasattr(stock, name):
            return getattr(stock, name)
    return stock.config.text_config.router_aux_loss_coef


def _switch_losses(passes: list[_Routing]) -> torch.Tensor:
    """Return Switch Transformers' balancing loss, which is for each example, and its z-loss.

    The stock functions take no mask, and so would count the padding.
    """
    balances, squares, counts = [], [], []
    for routing in passes:
        shape = routing.mask.shape
        logits = torch.cat([one.view(*shape, -1) for one in routing.logits], 1).float()
        mask = routing.mask.repeat(1, len(routing.logits)).float()  # [examples, routers * length]
        shares = (mask / mask.sum(1, keepdim=True))[:, :, None]
        experts = logits.shape[2]
        chosen = (one_hot(logits.argmax(2), experts) * shares).sum(1)  # [examples, experts]
        wished = (logits.softmax(2) * shares).sum(1)
        balances.append(experts * (chosen * wished).sum(1))
        squares.append((logits.logsumexp(2).square() * mask).sum())
        counts.append(mask.sum())
    z_loss = torch.stack(squares).sum() / torch.stack(counts).sum()
    return torch.stack([torch.cat(balances).mean(), z_loss])


def require_used_coefficients(stock: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a weight for an auxiliary loss that this model does not train with."""
    is_balanced = Balancing.of(stock) is not None
    for key, value in settings.items():
        if _COEFFICIENT.fullmatch(key) and value and not is_balanced:
            raise InputError(
                f"model.config.{key}: it would have no effect, as a {type(stock).__name__} "
                "trains without that loss. Remove the key."
            )


def choose_expert_kernel(stock: Any) -> None:
    """Loop over the experts if their widths do not suit the grouped product."""
    if not all(_is_aligned(experts, torch.float32) for experts in _stacked_experts(stock)):
        stock.set_experts_implementation("eager")


def keep_expert_capacity(stock: Any) -> None:
    """NLLB-MoE's router would train with the capacity of the last batch that it evaluated."""
    for router in stock.modules():
        if hasattr(router, "moe_eval_capacity_token_fraction"):
            router.register_forward_pre_hook(partial(_set_capacity, router.expert_capacity))


def _set_capacity(capacity: int | None, router: Any, inputs: Any) -> None:
    router.expert_capacity = capacity


def autocast_experts(model: torch.nn.Module) -> None:
    """Make the experts follow autocast, which the grouped product ignores."""
    for experts in _stacked_experts(model):
        experts.forward = MethodType(_autocast_forward, experts)


def _stacked_experts(model: torch.nn.Module) -> list[Any]:
    """Return the modules whose kernel transformers chooses, each with all of a layer's experts."""
    return [
        one for one in model.modules() if hasattr(one, "has_gate") and hasattr(one, "down_proj")
    ]


def _is_aligned(experts: Any, dtype: torch.dtype) -> bool:
    return all(size * dtype.itemsize % _ROW_BYTES == 0 for size in experts.down_proj.shape[1:])


def _autocast_forward(experts: Any, states: torch.Tensor, *routing: Any, **keywords: Any) -> Any:
    forward = type(experts).forward
    device = states.device.type
    if not torch.is_autocast_enabled(device):
        return forward(experts, states, *routing, **keywords)
    dtype = torch.get_autocast_dtype(device)
    if not _is_aligned(experts, dtype):
        # The architecture's own loop over the experts, whose linear layers follow autocast.
        return inspect.unwrap(forward)(experts, states, *routing, **keywords)
    cast = copy(experts)
    cast._parameters = {
        name: one.to(dtype) for name, one in experts.named_parameters(recurse=False)
    }
    return forward(cast, states.to(dtype), *routing, **keywords).to(states.dtype)
