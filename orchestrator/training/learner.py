"""One update of the weights, the same however the step is divided among ranks and passes."""

import math
from dataclasses import dataclass

import torch

from orchestrator.tasks import Task
from orchestrator.training.optimizers import Optimizer
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from pipelines.draws import mix
from pipelines.errors import JobError
from pipelines.feed import Batch, checksum, micro_batches


@dataclass(frozen=True)
class StepResult:
    """Of the whole step, over all ranks."""

    loss: float | None  # None when there was no target
    targets: int
    tokens: int
    padding: int
    checksum: int
    grad_norm: float
    lr: float


class Learner:
    def __init__(self, task: Task, schedule: Schedule, ranks: Ranks) -> None:
        self.task, self.schedule, self.ranks = task, schedule, ranks
        torch.manual_seed(task.job.seed)
        self.model, self.notes = task.build(ranks.device)
        for parameter in self.model.parameters():
            ranks.copy_leader(parameter.detach())
        self.optimizer = Optimizer(self.model, schedule.options)
        precision = schedule.options.precision
        self.bf16 = precision == "bf16" or (precision == "auto" and _has_bf16(ranks.device))

        # All gradients are views of one buffer, which is summed over the ranks once a step.
        # DistributedDataParallel regroups its buckets after the first step of a process, which
        # changes the order of the sums, and so a resumed run would not be bit-exact.
        parameters = self.optimizer.parameters.values()
        sizes = [parameter.numel() for parameter in parameters]
        self._gradient = torch.zeros(sum(sizes), device=ranks.device)
        self._shares = self._gradient.split(sizes)
        for parameter, share in zip(parameters, self._shares, strict=True):
            parameter.grad = share.view_as(parameter)

    def step(self, batch: Batch) -> StepResult:
        loss, targets, tokens, padding, digest = self.ranks.add_up(self._backward(batch)).tolist()
        gradient = self.ranks.add_up(self._gradient).div_(max(targets, 1))
        norm = torch.nn.utils.get_total_norm(self._shares).item()
        require_finite(batch.step, {"loss": loss, "gradient": norm})
        if 0 < (clip := self.schedule.options.clip) < norm:
            gradient.mul_(clip / norm)
        lr = self.schedule.lr(batch.step)
        self.optimizer.step(lr)
        mean = loss / targets if targets else None
        return StepResult(
            mean, int(targets), int(tokens), int(padding), int(digest) % 2**32, norm, lr
        )

    def _backward(self, batch: Batch) -> torch.Tensor:
        """Leaves the gradient of this rank's summed loss in the buffer, and returns its counts."""
        job, device = self.task.job, self.ranks.device
        torch.manual_seed(int(mix(job.seed, "dropout", batch.step, self.ranks.rank)[0]))
        self.model.train()
        self._gradient.zero_()
        total, targets, padding = torch.zeros((), dtype=torch.float64, device=device), 0, 0
        for examples in micro_batches(batch.examples, job.micro_tokens):
            with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                loss = self.task.loss(self.model, examples)
            loss.total.backward()
            total += loss.total.detach()
            targets, padding = targets + loss.count, padding + loss.padding
        tokens = int(batch.examples["length"].to_numpy().sum())
        counts = total.new_tensor([targets, tokens, padding, checksum(batch.examples)])
        return torch.cat([total[None], counts])


def require_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise JobError(
                f"Step {step}: the {name} is {value}, so the run stopped without saving it. "
                "Try a lower train.lr or more train.warmup_steps."
            )


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
