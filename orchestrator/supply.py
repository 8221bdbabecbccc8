"""How many workers a Ray cluster can hold: ever, and now."""

import math
import time
from collections.abc import Callable
from fractions import Fraction

import ray

from orchestrator.autoscaler import Autoscaler, may_autoscale
from orchestrator.spec import ClusterOptions
from orchestrator.terminal import Terminal
from orchestrator.training.process import worker_environment
from pipelines.errors import InputError, JobError

_CPUS_PER_WORKER = 2  # where there is a choice: one to train on, and one for the feed
_MOST_WORKERS_PER_CPU = 4
_RUNS_PER_NODE = 2  # without GPUs: one trains while the other starts, evaluates or saves
_SETTLE_SECONDS = 10  # Nodes come in groups, and resources that were given back take a moment.
_SAY_SECONDS, _LOOK_SECONDS = 60, 2


class Supply:
    def __init__(self, options: ClusterOptions, terminal: Terminal, *, trains: bool) -> None:
        """Refuses a job that the cluster could never train."""
        self._patience, self._threads, self._terminal = options.wait, options.threads, terminal
        self._autoscaler = Autoscaler() if may_autoscale() else None
        gpus, workers = _total("GPU"), options.workers or (1, max(1, _total("GPU")))
        self._least, self._most = (workers, workers) if isinstance(workers, int) else workers
        self.resource = "GPU" if gpus or (trains and self._could_grow("GPU", 1)) else "CPU"
        self._each = 1 if self.resource == "GPU" else _CPUS_PER_WORKER
        self._needed = self._least * self._each
        self._looked = self._short_since = math.inf
        self._share = Fraction(1)
        self.environment = worker_environment(on_gpu=self.resource == "GPU")
        if not trains or self._needed <= (total := _total(self.resource)):
            return
        if self.resource == "CPU" and not self._could_grow("CPU", self._needed):
            self._needed = math.ceil(self._least / _MOST_WORKERS_PER_CPU)
        if self._needed > total and self._could_grow(self.resource, self._needed) is False:
            fewest = f", at {_MOST_WORKERS_PER_CPU} to a CPU" * (self.resource == "CPU")
            raise InputError(
                f"cluster.workers: {self._least} need {self._needed} {self.resource}s{fewest}. The "
                f"cluster has {total}, and cannot grow to that. Lower it, or add nodes."
            )

    def take_share(self, runs: int) -> Fraction:
        """Settles how much of the cluster the job takes while so many runs, itself too, want it."""
        if runs == 1:
            return self._share
        total = max(1, _total(self.resource))
        if self.resource == "GPU":
            self._most = min(self._most, max(self._least, total // runs))
            share = Fraction(self._most, total)
        elif threads := self._threads:
            share = Fraction(self._workers_for(total) * threads, total)
        else:
            # Fewer threads would round otherwise, and a run must end as it would alone. So runs
            # take turns on the cores, where a thread that spins as it waits would waste them.
            nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes()) or 1
            share = Fraction(min(self._workers_for(total), nodes), nodes * _RUNS_PER_NODE)
            self.environment |= {"OMP_WAIT_POLICY": "PASSIVE"}
        self._share = min(share, Fraction(1))
        return self._share

    def await_a_cpu(self) -> None:
        self._await("CPU", 1, lambda: _total("CPU"), "to prepare the data", lambda: None)

    def await_workers(self, interrupt: Callable[[], None]) -> int:
        """How many to start. `interrupt` may raise to end the wait."""
        settled = time.monotonic() + _SETTLE_SECONDS
        while (
            self._usable() < min(_total(self.resource), self._most) and time.monotonic() < settled
        ):
            time.sleep(0.2)
        purpose = f"for {self._least} worker{'s' * (self._least > 1)}"
        self._await(self.resource, self._needed, self._usable, purpose, interrupt)
        self._looked, self._short_since = -math.inf, math.inf
        return self._workers_for(self._usable())

    def has_room_beyond(self, workers: int) -> bool:
        """Whether more than the running `workers` have fitted for a while. To be asked often."""
        if (now := time.monotonic()) >= self._looked + _LOOK_SECONDS:
            self._looked = now
            if self._autoscaler and workers < self._most:  # Ray Train asks for those that run.
                self._autoscaler.ask_up_to(self.resource, self._most * self._each - workers)
            is_short = self._workers_for(self._usable(held=workers)) > workers
            self._short_since = min(self._short_since, now) if is_short else math.inf
        return now >= self._short_since + _SETTLE_SECONDS

    def for_each(self, workers: int) -> dict[str, float]:
        """Workers that reserved every CPU would starve their feed. Threads do not go by this."""
        cpus = int(min(1, _total("CPU") * float(self._share) / 2 / workers) * 1000) / 1000
        return {"CPU": cpus} | ({"GPU": 1} if self.resource == "GPU" else {})

    def _usable(self, held: int = 0) -> int:
        """Jobs share CPUs, but not GPUs."""
        if self.resource == "CPU":
            return _total("CPU")
        return min(held + int(ray.available_resources().get("GPU", 0)), _total("GPU"))

    def _workers_for(self, amount: int) -> int:
        return max(self._least, min(amount // self._each, self._most))

    def _could_grow(self, resource: str, count: int) -> bool | None:
        return self._autoscaler.could_supply(resource, count) if self._autoscaler else False

    def _await(
        self,
        resource: str,
        needed: int,
        found: Callable[[], int],
        purpose: str,
        interrupt: Callable[[], None],
    ) -> None:
        wanted = f"{needed} {resource}{'s' * (needed > 1)} {purpose}"
        deadline, due = time.monotonic() + self._patience, 0.0
        while (count := found()) < needed:
            if (now := time.monotonic()) >= deadline:
                raise JobError(
                    f"After {self._patience} s the cluster has {count} of the {wanted}. Add nodes, "
                    "lower cluster.workers or raise cluster.wait, and run the same command."
                )
            if now >= due:
                self._terminal.say(
                    f"Waiting up to {deadline - now:.0f} s for {wanted}. The cluster has {count}."
                )
                due = now + _SAY_SECONDS
            if self._autoscaler:
                self._autoscaler.ask(resource, needed)
            interrupt()
            time.sleep(1)
        if self._autoscaler:
            self._autoscaler.withdraw()


def _total(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))
