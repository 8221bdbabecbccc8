"""How the ranks hold a model: each all of it, or with FSDP2 each some rows of every weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from orchestrator.models.driver import MIN_FILL, Driver, rectangles, repeated_layers
from orchestrator.tasks import Loss, Task
from orchestrator.training.ranks import Ranks
from pipelines.feed import micro_batches
from pipelines.recipes import Examples


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")  # DTensor's module takes a second to import.


def local(tensor: Any) -> torch.Tensor:
    """The rows that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


class Replicated:
    def __init__(self, model: Module, task: Task, ranks: Ranks) -> None:
        self._model, self._task, self._ranks = model, task, ranks
        # All gradients are views of one buffer, which is summed over the ranks once a step.
        # DistributedDataParallel regroups its buckets after the first step of a process, which
        # changes the order of the sums, and so a resumed run would not be bit-exact.
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sizes = [parameter.numel() for parameter in parameters]
        self._gradient = torch.zeros(sum(sizes), device=ranks.device)
        self._shares = self._gradient.split(sizes)
        for parameter, share in zip(parameters, self._shares, strict=True):
            parameter.grad = share.view_as(parameter)

    def passes(self, examples: Examples, micro_tokens: int) -> Iterator[Callable[[], Loss]]:
        """Begins a step. Gives the forward pass of each micro-batch."""
        self._gradient.zero_()
        for some in micro_batches(examples, micro_tokens):
            yield partial(self._task.loss, self._model, some)

    def reduce(self) -> torch.Tensor:
        """Makes the gradient that of the loss summed over all ranks, and returns its norm."""
        self._ranks.add_up(self._gradient)
        return torch.nn.utils.get_total_norm(self._shares)

    def scale(self, factor: torch.Tensor) -> None:
        self._gradient.mul_(factor)

    @contextmanager
    def whole(self) -> Iterator[Module]:
        """A model that each rank may run as often as it likes. All ranks must ask for it."""
        yield self._model


class Sharded:
    """Has the methods of `Replicated`. Every rank must run every layer equally often."""

    def __init__(self, model: Module, task: Task, ranks: Ranks) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self._model, self._task, self._ranks = model, task, ranks
        hollow = {id(p): Parameter(p.new_empty(0), p.requires_grad) for p in model.parameters()}
        self._plain = deepcopy(model, hollow)
        self._pairs = [(name, hollow[id(p)]) for name, p in model.named_parameters()]

        self._root = _Root(model)
        # A model of the user's own may call its layers in any way, so it is gathered as one.
        layers = repeated_layers(model) if isinstance(model, Driver) else []
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        for unit in (*reversed(layers), self._root):
            fully_shard(unit, mesh=mesh)
        if isinstance(model, Driver):
            model.in_one_pass = True

    def passes(self, examples: Examples, micro_tokens: int) -> Iterator[Callable[[], Loss]]:
        self._model.zero_grad()
        own = list(self._micro_batches(examples, micro_tokens))
        counts = self._ranks.add_up(self._one_hot(len(own))).tolist()
        filler = examples.take(np.arange(len(examples))[-1:])  # a copy: a slice pickles whole
        if not all(counts):
            filler = self._ranks.from_rank(counts.index(max(counts)), filler)
        for some in own:
            yield partial(self._loss, some)
        for _ in range(max(counts) - len(own)):
            yield partial(self._idle, filler)

    def reduce(self) -> torch.Tensor:
        torch._foreach_mul_(gradients := self._gradients(), self._ranks.size)  # FSDP took the mean.
        return self._ranks.add_up(torch.nn.utils.get_total_norm(gradients).square()).sqrt()

    def scale(self, factor: torch.Tensor) -> None:
        torch._foreach_mul_(self._gradients(), factor)

    @contextmanager
    def whole(self) -> Iterator[Module]:
        sharded: dict[str, Any] = dict(self._model.named_parameters())
        for name, plain in self._pairs:
            plain.data = self._ranks.join_rows(local(sharded[name].detach()), len(sharded[name]))
        try:
            yield self._plain
        finally:
            for _, plain in self._pairs:
                plain.data = plain.new_empty(0)

    def _micro_batches(self, examples: Examples, tokens: int) -> Iterator[Examples]:
        if getattr(self._model, "packed", True):
            return micro_batches(examples, tokens)
        lengths = examples["length"].to_numpy()
        min_fill = getattr(self._model, "min_fill", MIN_FILL)
        return (examples[rows] for rows in rectangles(lengths, tokens=tokens, min_fill=min_fill))

    def _loss(self, examples: Examples) -> Loss:
        total, loss = self._root(lambda model: self._task.loss(model, examples))
        return replace(loss, total=total)

    def _idle(self, filler: Examples) -> Loss:
        return Loss(self._loss(filler).total * 0, 0, padding=filler["length"][0].as_py())

    def _one_hot(self, count: int) -> torch.Tensor:
        ranks = self._ranks
        return (torch.arange(ranks.size, device=ranks.device) == ranks.rank) * count

    def _gradients(self) -> list[torch.Tensor]:
        """Zeros where there is none, as when replicated, so that weight decay is the same."""
        learning = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        for parameter in learning:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [local(parameter.grad) for parameter in learning]


class _Root(Module):
    """FSDP gathers weights around `forward`, and a task may reach for them by any other way."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss_of: Callable[[Module], Loss]) -> tuple[torch.Tensor, Loss]:
        loss = loss_of(self.model)
        return loss.total, loss
