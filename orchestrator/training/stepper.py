"""Taking steps and reporting them. On a GPU, the host queues a step while the one before runs."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

from orchestrator.training.clock import Moment
from orchestrator.training.flops import peak_tflops
from orchestrator.training.gauge import Gauge, peak_memory
from orchestrator.training.learner import Learner, QueuedStep
from orchestrator.training.micro_batching import SmallerMicroBatches
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Link
from pipelines.feed import Batch


class _Running(NamedTuple):
    step: QueuedStep
    start: Moment
    waited: float  # seconds, for its batch


def runs_ahead(ranks: Ranks) -> bool:
    """A CPU has finished a step by the time that it is queued, so there is nothing to overlap."""
    return ranks.device.type == "cuda"


class Stepper:
    def __init__(self, learner: Learner, link: Link) -> None:
        self._learner = learner
        self._link = link
        self._ranks = learner.ranks
        self._gauge = Gauge(self._ranks.device)
        self._peak_tflops = peak_tflops(self._ranks.device, learner.bf16)
        self._running: _Running | None = None
        self._waited = 0.0
        self._asked = Moment(self._ranks.device)
        # The first step compiles, and on a GPU loads its kernels.
        self._warms_up = learner.is_compiled or self._ranks.device.type == "cuda"
        self.wants_pause = False  # the same on all ranks

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, each of which is for `take`. The feed's start-up is not counted."""
        asked = None
        for batch in batches:
            if asked is None:
                self._asked = Moment(self._ranks.device)
            else:
                self._waited = time.perf_counter() - asked
            yield batch
            self._asked = Moment(self._ranks.device)
            asked = time.perf_counter()

    def take(self, batch: Batch) -> None:
        """Queues that step, and then waits for the one before."""
        start = self._running.step.end if self._running else self._asked
        micro_tokens = self._learner.micro_batch.tokens
        queued = self._learner.queue(batch, lambda: self._ranks.leads and self._link.wants_pause())
        self.finish()
        self._running = _Running(queued, start, self._waited)
        if self._ranks.leads and self._learner.micro_batch.tokens < micro_tokens:
            note = str(SmallerMicroBatches(self._learner.micro_batch.tokens))
            self._link.post({"step": batch.step, "note": note})
        if self._warms_up or not runs_ahead(self._ranks):
            self.finish()

    def finish(self) -> None:
        """Waits for the step that is running, if there is one, and reports it."""
        if not self._running:
            return
        queued, start, waited = self._running
        self._running = None
        result, wants_pause = queued.wait()
        self.wants_pause |= wants_pause
        was_warming_up, self._warms_up = self._warms_up, False
        if not self._ranks.leads:
            return

        row = asdict(result) | {
            "seconds": queued.end.seconds_since(start),
            "waited": waited,
            "workers": self._ranks.size,
            "peak_memory": peak_memory(self._ranks.device),
        }
        if result.aux_loss is None:
            del row["aux_loss"]
        if self._peak_tflops:
            row["peak_tflops"] = self._peak_tflops
        if was_warming_up:
            row["warm_up"] = True
        if source_tokens := queued.batch.source_tokens:
            names = self._learner.task.job.data.source_names
            row["sources"] = dict(zip(names, source_tokens, strict=True))
        self._link.post({"step": queued.batch.step, "train": row})
        if self._gauge.is_due():
            self._link.post({"step": queued.batch.step, "system": self._gauge.read()})
