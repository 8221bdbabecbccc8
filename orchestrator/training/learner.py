"""One update of the weights, the same however the step is divided among ranks and passes."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from orchestrator.models.attention import without_cudnn_attention
from orchestrator.models.cpu_kernels import CpuKernels, backward
from orchestrator.models.driver import checkpoint_activations, to_device
from orchestrator.models.experts import Balancing, autocast_experts
from orchestrator.tasks import Task
from orchestrator.training import state
from orchestrator.training.checkpoints import Checkpoints, Rows
from orchestrator.training.clock import Moment
from orchestrator.training.compiling import compile_model, compiles
from orchestrator.training.divergence import require_finite
from orchestrator.training.flops import FlopCounter
from orchestrator.training.micro_batching import MicroBatchSize, tokens_that_fit
from orchestrator.training.optimizers import Optimizer
from orchestrator.training.options import Schedule
from orchestrator.training.precision import trains_in_bf16
from orchestrator.training.ranks import Ranks
from orchestrator.training.sharding import Replicated, Sharded
from pipelines.draws import mix
from pipelines.feed import Batch, checksum


@dataclass(frozen=True)
class StepResult:
    """Of the whole step, over all ranks."""

    loss: float | None  # None when there was no target
    targets: int
    tokens: int
    padding: int
    flops: int
    checksum: int
    grad_norm: float
    lr: float
    aux_loss: float | None = None  # a mixture of experts' balancing loss, without its coefficient


@dataclass
class _Sums:
    """Over the micro-batches of one rank."""

    loss: torch.Tensor
    aux_loss: torch.Tensor  # each micro-batch's, times its targets
    targets: int = 0
    padding: int = 0


class QueuedStep:
    """A step that a GPU may still be computing."""

    def __init__(self, batch: Batch, lr: float, totals: dict[str, torch.Tensor]) -> None:
        self.batch = batch
        self._lr = lr
        self._names = list(totals)
        values = torch.stack(list(totals.values()))
        self._values = values.to("cpu", non_blocking=True)
        self.end = Moment(values.device)

    def wait(self) -> tuple[StepResult, bool]:
        """The step's result, and whether any rank wants a pause."""
        self.end.wait()
        totals = dict(zip(self._names, self._values.tolist(), strict=True))
        require_finite(self.batch.step, {"loss": totals["loss"], "gradient": totals["grad_norm"]})
        result = StepResult(
            loss=totals["loss"] / totals["targets"] if totals["targets"] else None,
            targets=int(totals["targets"]),
            tokens=int(totals["tokens"]),
            padding=int(totals["padding"]),
            flops=int(totals["flops"]),
            checksum=int(totals["checksum"]) % 2**32,
            grad_norm=totals["grad_norm"],
            lr=self._lr,
            aux_loss=totals["aux_loss"] / totals["targets"] if totals["aux_loss"] else None,
        )
        return result, totals["pauses"] > 0


class Learner:
    def __init__(
        self, task: Task, schedule: Schedule, ranks: Ranks, micro_tokens: int | None = None
    ) -> None:
        """`micro_tokens` replaces the job's, once that has proved too many."""
        self.task, self.schedule, self.ranks = task, schedule, ranks
        self._given_micro_tokens = micro_tokens
        self._set_up()

    def _set_up(self, untied: Sequence[str] = ()) -> None:
        task = self.task
        ranks = self.ranks
        job = task.job
        options = self.schedule.options
        device = ranks.device
        torch.manual_seed(job.seed)
        self.model, self.notes = task.build(device)
        state.untie(self.model, untied)
        for parameter in self.model.parameters():
            ranks.copy_leader(parameter.detach())
        if options.activation_checkpointing:
            checkpoint_activations(self.model)
        self._flops = FlopCounter(self.model)

        self.bf16 = trains_in_bf16(options, device, self.model)
        if self.bf16:
            autocast_experts(self.model)
        self._balancing = Balancing.of(self.model) if options.aux_loss else None
        work = self.work_of_a_rank()
        self.is_compiled = compiles(self.schedule, self.model, device, self.bf16, work)
        self.is_sharded = job.cluster.sharding == "fsdp" and ranks.size > 1
        micro_tokens = self._given_micro_tokens or self._micro_tokens()
        self.micro_batch = MicroBatchSize(micro_tokens, job.longest_example, not self.is_sharded)
        self.sharding = (Sharded if self.is_sharded else Replicated)(self.model, task, ranks)
        self.optimizer = Optimizer(self.model, options)

        self.kernels: Callable[[], AbstractContextManager[object]] = nullcontext
        if device.type == "cuda":
            self.kernels = without_cudnn_attention
        elif not self.is_compiled:
            self.kernels = CpuKernels
        if self.is_compiled:
            for_tensor_cores = device.type == "cuda" and self.bf16
            compile_model(self.model, insist=bool(options.compile), in_bf16=for_tensor_cores)

    def step(self, batch: Batch) -> StepResult:
        """Takes a step, and waits for it."""
        return self.queue(batch).wait()[0]

    def queue(self, batch: Batch, wants_pause: Callable[[], bool] = bool) -> QueuedStep:
        """Queues all of a step's work, without reading anything from a GPU."""
        tokens = int(batch.examples["length"].to_numpy().sum())
        sums = self.micro_batch.fit(partial(self._backward, batch), tokens)
        totals = self._sum_over_ranks(
            sums,
            targets=sums.targets,
            tokens=tokens,
            padding=sums.padding,
            flops=self._flops.count(batch.examples, sums.targets),
            checksum=checksum(batch.examples),
            pauses=wants_pause(),
        )
        target_count = totals["targets"].clamp(min=1)
        grad_norm = self.sharding.reduce() / target_count
        clipping = (grad_norm / (self.schedule.options.clip or math.inf)).clamp(min=1)
        self.sharding.scale((target_count * clipping).reciprocal().float())
        lr = self.schedule.lr(batch.step)
        self.optimizer.step(lr, unless=~(totals["loss"] + grad_norm).isfinite())
        return QueuedStep(batch, lr, totals | {"grad_norm": grad_norm})

    def snapshot(self, step: int) -> list[Rows]:
        share = state.snapshot(self.model, self.optimizer, self.ranks)
        weights = (rows.values for rows in share if "/" not in rows.name and rows.values.numel())
        require_finite(step, {"size of the weights": sum(w.abs().max().item() for w in weights)})
        return share

    def load(self, checkpoints: Checkpoints, step: int) -> None:
        try:
            self._restore(checkpoints, step)
            return
        except state.UntiedWeights as error:
            untied = error.args[0]
        del self.model, self.sharding, self.optimizer, self._balancing
        self._set_up(untied)
        self._restore(checkpoints, step)

    def _restore(self, checkpoints: Checkpoints, step: int) -> None:
        state.restore(self.model, self.optimizer, checkpoints.read(step, self.ranks), self.ranks)

    def _backward(self, batch: Batch, micro_tokens: int) -> _Sums:
        """Take the gradient of this rank's summed loss."""
        job, device = self.task.job, self.ranks.device
        torch.manual_seed(int(mix(job.seed, "dropout", batch.step, self.ranks.rank)[0]))
        self.model.train()
        sums = _Sums(*torch.zeros((2,), dtype=torch.float64, device=device))
        balancing = self._balancing
        for forward in self.sharding.passes(batch.examples, micro_tokens):
            with self.kernels(), balancing.recording() if balancing else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                    loss = forward()
                objective = loss.total
                if balancing and (aux := balancing.loss()):
                    # It is a mean, and the step's gradient will be divided by all the targets.
                    objective = objective + loss.count * aux.weighted
                    sums.aux_loss += loss.count * aux.balancing.detach()
                backward(objective)
            sums.loss += loss.total.detach()
            sums.targets += loss.count
            sums.padding += loss.padding
        return sums

    def _sum_over_ranks(self, sums: _Sums, **counts: int) -> dict[str, torch.Tensor]:
        """All in one all-reduce."""
        losses = torch.stack([sums.loss, sums.aux_loss])
        own = torch.cat([losses, to_device(list(counts.values()), losses.dtype, losses.device)])
        return dict(zip(["loss", "aux_loss", *counts], self.ranks.add_up(own), strict=True))

    def work_of_a_rank(self) -> float:
        """Roughly, in floating-point operations over the whole run."""
        size, unit = self.task.job.step_size
        tokens = size * (self.task.job.longest_example / 2 if unit == "examples" else 1)
        weights = sum(weight.numel() for weight in self.model.parameters())
        return 6 * weights * tokens * self.schedule.steps / self.ranks.size

    def _micro_tokens(self) -> int:
        job, device = self.task.job, self.ranks.device
        if job.batch.micro_tokens or device.type != "cuda":
            return job.micro_tokens
        return tokens_that_fit(
            job,
            self.model,
            torch.cuda.get_device_properties(device).total_memory,
            shards=self.ranks.size if self.is_sharded else 1,
            bf16=self.bf16,
            is_compiled=self.is_compiled,
        )
