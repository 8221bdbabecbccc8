"""Quicker ways than torch's own to multiply and to drop out on a CPU, for any stock model."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# torch gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN does not.
USES_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)
LEAST_ONEDNN_PRODUCTS = 1 << 24  # It makes a kernel for each new shape, which fewer do not repay.
_BLOCK_ROWS = 1024  # of a wide layer's factors, whose copies then stay in the cache
_LEVELS = 1 << 16  # of a dropout's rate


class CpuKernels(TorchFunctionMode):
    """Within it, linear layers and dropout use the functions below."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _QUICKER.get(function, function)(*args, **(kwargs or {}))


def backward(loss: torch.Tensor) -> None:
    """`loss.backward()` would leave the mode, and a layer that runs again would drop out anew."""
    torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss))


def product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b.T + bias"""
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if _suits_onednn(a, b) and not needs_gradient:
        return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")
    return functional.linear(a, b, bias)


def weight_gradient(errors: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """errors.T @ inputs. oneDNN must copy its first factor, so that is the narrower one."""
    if not _suits_onednn(inputs.T, errors.T):
        return errors.T @ inputs
    narrow, wide = sorted((errors, inputs), key=lambda factor: factor.shape[1])
    rows = _BLOCK_ROWS if narrow.shape[1] >= _BLOCK_ROWS / 2 else len(narrow)
    blocks = zip(narrow.split(rows), wide.split(rows), strict=True)
    total = reduce(torch.Tensor.add_, (product(one.T, other.T) for one, other in blocks))
    return total if narrow is errors else total.T.contiguous()


class DropoutMasks:
    """16 random bits for each element. Its seed is torch's next, so torch's state decides all."""

    def __init__(self, rate: float) -> None:
        self._bits = np.random.SFC64(int(torch.randint(1 << 62, ())))
        self._dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._dropped)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """1 for an element that is kept, and 0 for the others."""
        count = tensor.numel()
        lots = torch.from_numpy(self._bits.random_raw(math.ceil(count / 4)).view(np.int16)[:count])
        return lots.ge_(self._dropped - _LEVELS // 2).to(tensor.dtype).view(tensor.shape)


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if inplace or not (training and 0 < p < 1 and input.is_cpu):
        return functional.dropout(input, p, training, inplace)
    masks = DropoutMasks(p)
    return input * masks.like(input).mul_(masks.scale)


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if not _suits_onednn(input, weight):
        return functional.linear(input, weight, bias)
    rows = input.flatten(0, -2).contiguous()
    return _Linear.apply(rows, weight, bias).unflatten(0, input.shape[:-1])


def _addmm(*args: torch.Tensor, **options: Any) -> torch.Tensor:
    """GPT-2's linear layers call this."""
    if options or args[0].shape != args[2].shape[1:]:
        return torch.addmm(*args, **options)
    return _linear(args[1], args[2].T, args[0])


_QUICKER: dict[Any, Callable[..., torch.Tensor]] = {
    functional.dropout: _dropout,
    functional.linear: _linear,
    torch.addmm: _addmm,
}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, errors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), errors = context.saved_tensors, errors.contiguous()
        of_inputs, of_weight, of_bias = context.needs_input_grad
        return (
            product(errors, weight.T) if of_inputs else None,
            weight_gradient(errors, inputs) if of_weight else None,
            errors.sum(0) if of_bias else None,
        )


def _suits_onednn(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (
        USES_ONEDNN
        and a.is_cpu
        and a.ndim >= b.ndim == 2
        and a.dtype == b.dtype == torch.float32
        and a.numel() * len(b) >= LEAST_ONEDNN_PRODUCTS
        and (b.is_contiguous() or b.T.is_contiguous())  # as its quick kernels expect
        and not torch.is_autocast_enabled("cpu")
    )
