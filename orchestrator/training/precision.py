"""Which precision a job's forward passes take on a device."""

import torch

from orchestrator.training.options import Training


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def trains_in_bf16(options: Training, device: torch.device, model: object = None) -> bool:
    if options.precision == "auto":
        return has_bf16(device) and getattr(model, "takes_bf16", True)
    return options.precision == "bf16"


def evaluates_in_bf16(options: Training, device: torch.device, model: object = None) -> bool:
    """A CPU loses little to fp32. A GPU would lose its tensor cores and its attention kernels."""
    return device.type == "cuda" and trains_in_bf16(options, device, model)
