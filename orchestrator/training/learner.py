"""One update of the weights, the same however the step is divided among ranks and passes."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from orchestrator.models.cpu_kernels import CpuKernels, backward
from orchestrator.models.driver import checkpoint_activations, to_device
from orchestrator.tasks import Task
from orchestrator.training import state
from orchestrator.training.checkpoints import Checkpoints, Rows
from orchestrator.training.compiling import compile_layers, compiles
from orchestrator.training.optimizers import Optimizer
from orchestrator.training.options import Schedule
from orchestrator.training.ranks import Ranks
from orchestrator.training.sharding import Replicated, Sharded
from pipelines.draws import mix
from pipelines.errors import JobError
from pipelines.feed import Batch, checksum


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
        if schedule.options.activation_checkpointing:
            checkpoint_activations(self.model)
        self.is_sharded = task.job.cluster.sharding == "fsdp" and ranks.size > 1
        self.sharding = (Sharded if self.is_sharded else Replicated)(self.model, task, ranks)
        self.optimizer = Optimizer(self.model, schedule.options)
        precision = schedule.options.precision
        self.bf16 = precision == "bf16" or (precision == "auto" and has_bf16(ranks.device))
        self.is_compiled = compiles(schedule, self.model, ranks.device, self.bf16)
        if self.is_compiled:
            compile_layers(self.model, insist=bool(schedule.options.compile))
        self.kernels = (
            CpuKernels if ranks.device.type == "cpu" and not self.is_compiled else nullcontext
        )

    def step(self, batch: Batch) -> StepResult:
        """The host reads nothing from a GPU until all of the step's work has been queued."""
        sums = self.ranks.add_up(self._backward(batch))
        count, lr = sums[1].clamp(min=1), self.schedule.lr(batch.step)
        norm = self.sharding.reduce() / count
        clipping = (norm / (self.schedule.options.clip or math.inf)).clamp(min=1)
        self.sharding.scale((count * clipping).reciprocal().float())
        self.optimizer.step(lr, unless=~(sums[0] + norm).isfinite())

        loss, targets, tokens, padding, digest, size = torch.cat([sums, norm[None]]).tolist()
        require_finite(batch.step, {"loss": loss, "gradient": size})
        mean = loss / targets if targets else None
        return StepResult(
            mean, int(targets), int(tokens), int(padding), int(digest) % 2**32, size, lr
        )

    def snapshot(self, step: int) -> list[Rows]:
        share = state.snapshot(self.model, self.optimizer, self.ranks)
        weights = (rows.values for rows in share if "/" not in rows.name and rows.values.numel())
        require_finite(step, {"size of the weights": sum(w.abs().max().item() for w in weights)})
        return share

    def load(self, checkpoints: Checkpoints, step: int) -> None:
        state.restore(self.model, self.optimizer, checkpoints.read(step, self.ranks), self.ranks)

    def _backward(self, batch: Batch) -> torch.Tensor:
        """Takes the gradient of this rank's summed loss, and returns that loss and its counts."""
        job, device = self.task.job, self.ranks.device
        torch.manual_seed(int(mix(job.seed, "dropout", batch.step, self.ranks.rank)[0]))
        self.model.train()
        total, targets, padding = torch.zeros((), dtype=torch.float64, device=device), 0, 0
        for forward in self.sharding.passes(batch.examples):
            with self.kernels():
                with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                    loss = forward()
                backward(loss.total)
            total += loss.total.detach()
            targets, padding = targets + loss.count, padding + loss.padding
        tokens = int(batch.examples["length"].to_numpy().sum())
        counts = [targets, tokens, padding, checksum(batch.examples)]
        return torch.cat([total[None], to_device(counts, total.dtype, device)])


def require_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise JobError(
                f"Step {step}: the {name} is {value}, so the run stopped without saving it. "
                "Try a lower train.lr or more train.warmup_steps."
            )


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
