"""Between a learner's tensors and a checkpoint's rows, alike for whole and for sharded tensors."""

from collections.abc import Iterable

import torch

from orchestrator.training.checkpoints import Rows
from orchestrator.training.optimizers import Optimizer
from orchestrator.training.ranks import Ranks
from orchestrator.training.sharding import is_sharded, local
from pipelines.errors import JobError


class UntiedWeights(Exception):
    """The checkpoint holds separate values for these names, which the model ties to others.

    Whatever the config says, transformers unties pretrained weights that differ, as in T5 v1.1.
    """


def untie(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Give each of these parameters a tensor of its own."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        tied = model.get_parameter(name)
        own = torch.nn.Parameter(tied.detach().clone(), tied.requires_grad)
        setattr(model.get_submodule(path), attribute, own)


def snapshot(model: torch.nn.Module, optimizer: Optimizer, ranks: Ranks) -> list[Rows]:
    """A copy of this rank's share, which training may then go on without."""
    share = []
    for name, tensor in (_weights(model) | optimizer.state()).items():
        first, values = 0, local(tensor.detach())
        if tensor.ndim:
            first, stop = ranks.rows_of(len(tensor))
            values = values if is_sharded(tensor) else values[first:stop]
        if ranks.leads or (tensor.ndim and len(values)):
            share.append(Rows(name, first, values.to("cpu", copy=True).contiguous()))
    return share


@torch.no_grad()
def restore(
    model: torch.nn.Module, optimizer: Optimizer, stored: Iterable[Rows], ranks: Ranks
) -> None:
    weights = _weights(model)
    tied = model.state_dict().keys() - weights.keys()
    seen = set()
    for name, first, values in stored:
        owner = name.partition("/")[0]
        if owner in tied:
            seen.add(owner)
            continue
        if owner not in weights:
            raise _misfit(f"has no {owner}")
        seen.add(name)
        tensor = weights[name] if name == owner else optimizer.slot(name, values.ndim)
        if not tensor.ndim:
            tensor.copy_(values)
            continue
        if first + len(values) > len(tensor) or values.shape[1:] != tensor.shape[1:]:
            raise _misfit(f"has another shape for {name}")
        start, stop = ranks.rows_of(len(tensor)) if is_sharded(tensor) else (0, len(tensor))
        low, high = max(start, first), min(stop, first + len(values))
        if low < high:
            local(tensor)[low - start : high - start] = values[low - first : high - first]
    if untied := seen & tied:
        raise UntiedWeights(sorted(untied))
    if lacking := weights.keys() - seen:
        raise _misfit(f"also has {min(lacking)}")


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Tied weights once, by their first name."""
    names: dict[torch.Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _misfit(how: str) -> JobError:
    return JobError(
        f"The checkpoint does not fit the model, which {how}. "
        "Use the version of transformers that the run began with."
    )
