"""Where a job's work runs: on Ray, or in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from orchestrator.connection import Connection
from orchestrator.faults import foreseen
from orchestrator.ledger import Ledger
from orchestrator.signals import Stop
from orchestrator.sizing import underfed
from orchestrator.spec import Job, is_hub_name
from orchestrator.terminal import Terminal
from orchestrator.training.loop import Assignment, train
from orchestrator.training.ranks import Ranks
from orchestrator.training.reports import Report
from orchestrator.user_task import uninstalled_modules
from pipelines.feed import Feed
from pipelines.places import Place, place

if TYPE_CHECKING:
    from orchestrator.ray_train import WorkerGroup
    from orchestrator.supply import Supply


class Cluster(ExitStack):
    """A context manager, within that of its connection."""

    def __init__(
        self,
        job: Job,
        files: dict[str, Place],
        connection: Connection,
        terminal: Terminal,
        *,
        trains: bool,
    ) -> None:
        """`files` are, by the job's key, inputs that tokenizing reads."""
        super().__init__()
        self._job, self._files, self._terminal, self._trains = job, files, terminal, trains
        self._connection, self.log = connection, connection.log
        self._supply: Supply | None = None
        self._group: WorkerGroup | None = None

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        """A `Mapper`."""
        if self._job.cluster.workers == 0:
            return map(function, items)
        self._connect().await_a_cpu()
        self._check_nodes(self._files, with_model=self._trains)
        from pipelines.ray_data import map_in_order

        return map_in_order(function, items, self._job.cluster.retries)

    def require_workers(self) -> None:
        """Refuses a job that the cluster could never train."""
        if self._job.cluster.workers != 0:
            self._connect()
            self._check_hub()

    def take_share(self, runs: int) -> Fraction:
        """Settles how much of the cluster the job takes while so many runs, itself too, want it."""
        return Fraction(1) if self._job.cluster.workers == 0 else self._connect().take_share(runs)

    def train(
        self, assignment: Assignment, feeds: dict[str, Feed], ledger: Ledger, stop: Stop
    ) -> None:
        """Runs the loop on one group of workers, until they finish, pause or fail."""
        if self._job.cluster.workers == 0:
            return _train_here(assignment, feeds, _DirectLink(ledger.post, stop.__bool__))
        supply = self._connect()
        from orchestrator.ray_train import WorkerGroup

        self._release()
        self._check_nodes({}, with_model=True)
        workers = supply.await_workers(stop.raise_if_asked)
        if warning := underfed(feeds["train"].order, workers, supply.resource == "GPU"):
            self._terminal.say_once(warning)
        self._group = group = WorkerGroup(
            assignment, feeds, workers, supply.for_each(workers), supply.environment
        )

        def pauses() -> bool:
            if stop and (stop.at_once or not group.has_begun):
                stop.raise_if_asked()
            elif stop:
                self._terminal.say_once("Stopping after this step. Ctrl-C again stops at once.")
            elif group.has_begun and supply.has_room_beyond(workers):
                self._terminal.say_once(f"The cluster has room for more workers than {workers}.")
                return True
            return bool(stop)

        try:
            for report in group.reports(pauses):
                ledger.post(report)
                if len(ledger.ended) == workers:
                    return None
        except BaseException:
            group.kill()
            raise

    def _connect(self) -> Supply:
        if self._supply:
            return self._supply
        self._connection.open()
        self.callback(self._release)
        from ray import cloudpickle

        from orchestrator.supply import Supply

        for module in uninstalled_modules():
            cloudpickle.register_pickle_by_value(module)
        self._supply = Supply(self._job.cluster, self._terminal, trains=self._trains)
        return self._supply

    def _check_nodes(self, inputs: dict[str, Place], *, with_model: bool) -> None:
        from orchestrator.node_check import check_nodes

        job = self._job
        output = {"output": job.folder} if self._trains else {}
        folders = output | {"data.cache": job.cache}
        origin = self._first_weights() if with_model else None
        if origin and not is_hub_name(origin):
            inputs = inputs | {"model.pretrained": place(origin)}
        check_nodes(folders, inputs, this_one_too=not self._connection.is_private)
        if with_model:
            self._check_hub()

    def _check_hub(self) -> None:
        from orchestrator.node_check import check_hub

        origin = self._first_weights()
        if origin and is_hub_name(origin):
            resource = self._connect().resource
            is_joined = not self._connection.is_private
            check_hub(origin, self._job.model.revision, resource, this_one_too=is_joined)

    def _first_weights(self) -> str | None:
        """Return where the workers get the weights from, unless a checkpoint has them."""
        return None if self._job.model.copy_at else self._job.model.pretrained

    def _release(self) -> None:
        if self._group:
            self._group.release()
        self._group = None


@dataclass(frozen=True)
class _DirectLink:
    post: Callable[[Report], None]
    wants_pause: Callable[[], bool]


def _train_here(assignment: Assignment, feeds: dict[str, Feed], link: Any) -> None:
    valid = {split: feed.local for split, feed in feeds.items() if split != "train"}
    alone = Ranks(Ranks.current().device)
    try:
        train(assignment, feeds["train"].local(), valid, alone, link)
    except Exception as error:
        if (known := foreseen(error)) and known is not error:
            raise known from None
        raise  # as it is, for a debugger
