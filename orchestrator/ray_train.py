"""One group of Ray Train's workers, from its start to its end, as the driver sees it."""

import ipaddress
import pickle
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.faults import Failed, Fault, LostContact, WorkerDied, judge
from orchestrator.mailbox import Mailbox, MailboxLink
from orchestrator.post_mortem import causes_of_death
from orchestrator.ray_backend import FileStoreConfig, NetworkConfig
from orchestrator.ray_worker import dataset_name, work
from orchestrator.threads import in_thread
from orchestrator.training.loop import Assignment
from orchestrator.training.reports import Report
from pipelines.errors import JobError
from pipelines.feed import Feed
from pipelines.own_code import code_for
from pipelines.places import Place
from pipelines.ray_data import feed_dataset, feed_options
from pipelines.storage import current_umask, remove

_POLL_SECONDS, _EXIT_SECONDS = 0.2, 30
_ECHO_SECONDS = 10  # for Ray Train to say which worker has died
_START_SECONDS = 120  # on top of cluster.timeout, until the workers are first heard


class WorkerGroup:
    """Ray Train retries nothing here. The driver does, as it knows what a failure means."""

    def __init__(
        self,
        assignment: Assignment,
        feeds: dict[str, Feed],
        workers: int,
        each: dict[str, float],
        variables: dict[str, str],
    ) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = (
            ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        )
        self._timeout, self.has_begun = assignment.task.job.cluster.timeout, False
        # Ray insists on a folder of its own. It gets no checkpoint, so none of it is kept.
        self._scratch = assignment.folder.path / f".ray-{uuid.uuid4().hex}.partial"
        feeds = {split: replace(feed, ranks=workers) for split, feed in feeds.items()}
        link = MailboxLink(self._mailbox)
        # On the main thread, fit() would take over Ctrl-C.
        trainer = _trainer(assignment, feeds, workers, each, variables, link, self._scratch)
        self._fit = in_thread(trainer.fit)

    def reports(self, pauses: Callable[[], bool]) -> Iterator[Report]:
        """Until the caller has heard enough. Raises the first failure."""
        while True:
            has_ended = bool(wait([self._fit], _POLL_SECONDS).done)
            with _judged():
                letters, silence = ray.get(self._mailbox.collect.remote(pauses()))
            for report in map(pickle.loads, letters):
                self.has_begun = True
                if isinstance(report, Failed):
                    print(report.traceback)  # into the log
                    raise self._first_cause(report.error)
                yield report
            if has_ended:
                ending = self._fit.exception()
                if not ending:
                    raise Fault("The workers ended without a word")
                traceback.print_exception(ending)  # into the log
                raise self._first_cause(next(iter(_failures_in(ending).values())))
            if silence > self._timeout + _START_SECONDS * (not self.has_begun):
                raise Fault(f"The workers made no progress for {self._timeout} s, cluster.timeout")

    def _first_cause(self, heard: JobError) -> JobError:
        """When a worker dies, what is heard first is often that another has lost contact."""
        if not isinstance(heard, LostContact | WorkerDied):
            return heard
        has_ended = wait([self._fit], _ECHO_SECONDS).done
        ending = self._fit.exception() if has_ended else None
        failures = _failures_in(ending) if ending else {}
        for failure in failures.values():
            if not isinstance(failure, Fault):
                return failure
        dead = {rank for rank, failure in failures.items() if isinstance(failure, WorkerDied)}
        with suppress(RayError):
            joined = ray.get(self._mailbox.processes.remote(), timeout=_EXIT_SECONDS)
            workers = [one for one in map(pickle.loads, joined) if not dead or one.rank in dead]
            if causes := causes_of_death(workers, are_dead=bool(dead)):
                return WorkerDied(causes[0])
        return failures[min(dead)] if dead else heard

    def kill(self) -> None:
        """Those that are still starting end when they find no mailbox."""
        with suppress(RayError):
            ray.get(self._mailbox.kill_workers.remote(), timeout=_EXIT_SECONDS)
        ray.kill(self._mailbox)

    def release(self) -> None:
        """Waits for Ray to take the resources back."""
        wait([self._fit], _EXIT_SECONDS)
        ray.kill(self._mailbox)
        with suppress(OSError):
            remove(self._scratch)


def _trainer(
    assignment: Assignment,
    feeds: dict[str, Feed],
    workers: int,
    each: dict[str, float],
    variables: dict[str, str],
    link: MailboxLink,
    scratch: Place,
) -> TorchTrainer:
    options, on_gpus = assignment.task.job.cluster, "GPU" in each
    on_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    datasets = {
        dataset_name(split): feed_dataset(feed, options.retries, lambda e: link.post(Failed.of(e)))
        for split, feed in feeds.items()
        if feed.steps
    }
    pickled = cloudpickle.dumps((code_for(type(assignment.task)), assignment))
    umask = current_umask()
    return TorchTrainer(
        # A closure, since Ray's controller would unpickle a config, and import all that is in it.
        lambda: work(pickled, feeds, link, umask),
        torch_config=(FileStoreConfig if on_loopback else NetworkConfig)(
            backend="nccl" if on_gpus else "gloo", timeout_s=options.timeout + _START_SECONDS
        ),
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu=on_gpus,
            resources_per_worker=each,
            placement_strategy="PACK" if on_gpus else "SPREAD",
        ),
        datasets=datasets,
        dataset_config=DataConfig(execution_options=feed_options(), enable_shard_locality=False),
        run_config=RunConfig(
            name=scratch.name,
            storage_path=str(scratch.parent),
            failure_config=FailureConfig(max_preemption_failures=0, controller_failure_limit=0),
            worker_runtime_env={"env_vars": variables},
        ),
    )


@contextmanager
def _judged() -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        traceback.print_exception(error)  # into the log
        raise judge(error) from None


def _failures_in(ending: BaseException) -> dict[int, JobError]:
    """Return each failed rank's error, or under -1 that of the group as a whole."""
    errors = getattr(ending, "worker_failures", None) or {-1: ending}
    return {rank: judge(error) for rank, error in errors.items()}
