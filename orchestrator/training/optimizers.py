"""AdamW, or Muon beside it, as one optimizer whose state goes by the names of the parameters."""

from typing import Any

import torch

from orchestrator.training.options import Training


class Optimizer:
    def __init__(self, model: torch.nn.Module, options: Training) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = _hidden_matrices(model) if options.optimizer == "muon" else set()
        rest = [p for p in self.parameters.values() if p not in matrices]
        groups = [
            {"params": [p for p in rest if p.ndim >= 2], "weight_decay": options.weight_decay},
            {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
        ]
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=options.betas, fused=True)
        ]
        if hidden := [p for p in self.parameters.values() if p in matrices]:
            # Scaled to AdamW's size of update, so that one learning rate serves both.
            self._parts.append(
                torch.optim.Muon(
                    hidden, weight_decay=options.weight_decay, adjust_lr_fn="match_rms_adamw"
                )
            )

    def step(self, lr: float, unless: torch.Tensor) -> None:
        """Fused AdamW reads `unless` on the device. Muon cannot, and steps anyway."""
        self._parts[0].found_inf = unless.float()  # type: ignore[attr-defined]
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr
            part.step()

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}/{key}": tensor
            for name, parameter in self.parameters.items()
            for key, tensor in self._owner(parameter).state[parameter].items()
        }

    def slot(self, entry: str, dimensions: int) -> torch.Tensor:
        """That tensor of `state`, made if need be: a counter, or one like its parameter."""
        name, key = entry.rsplit("/", 1)
        state = self._owner(parameter := self.parameters[name]).state[parameter]
        if key not in state:
            counter = torch.zeros((), device=parameter.device)
            state[key] = torch.zeros_like(parameter) if dimensions else counter
        return state[key]

    def _owner(self, parameter: torch.Tensor) -> torch.optim.Optimizer:
        return next(
            part
            for part in self._parts
            for group in part.param_groups
            if any(parameter is member for member in group["params"])
        )


def _hidden_matrices(model: torch.nn.Module) -> set[torch.Tensor]:
    """The weights of linear layers, but for those with a row for each token."""
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

    stocks: list[Any] = [m for m in model.modules() if hasattr(m, "get_output_embeddings")]
    heads = {stock.get_output_embeddings() for stock in stocks}
    linear = (m for m in model.modules() if isinstance(m, torch.nn.Linear | Conv1D))
    return {layer.weight for layer in linear if layer not in heads}
