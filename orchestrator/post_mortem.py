"""How a worker died. Ray reports only that it did, and guesses at the rest."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.faults import LESS_MEMORY
from pipelines.errors import one_line

_ANSWER_SECONDS = 20
_TAIL_BYTES = 1 << 16
_SIGNAL = re.compile(r"\*\*\* (SIG[A-Z]+) received|Fatal Python error: ([\w -]+)")


@dataclass(frozen=True)
class WorkerProcess:
    rank: int
    node_id: str
    address: str
    pid: int
    error_log: str | None
    memory_counter: Path | None  # the file that counts the kernel's kills for memory
    memory_kills: int  # as of the worker's start

    @classmethod
    def current(cls, rank: int) -> Self:
        counter = _memory_counter()
        error_log = ray._private.worker.global_worker.get_err_file_path()
        node_id = ray.get_runtime_context().get_node_id()
        address = ray.util.get_node_ip_address()
        pid = psutil.Process().pid
        return cls(rank, node_id, address, pid, error_log, counter, _memory_kills(counter))

    def __str__(self) -> str:
        return f"Worker {self.rank}, process {self.pid} on {self.address},"


def causes_of_death(workers: Sequence[WorkerProcess], *, are_dead: bool) -> list[str]:
    """Return a sentence for each worker or node that shows how it ended.

    Unless the workers are known to have died, Ray may have ended them, which leaves no sign.
    """
    examine = ray.remote(num_cpus=0, max_retries=0)(_examine)
    nodes = sorted({worker.node_id for worker in workers})
    answers = []
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        own = [worker for worker in workers if worker.node_id == node]
        answers.append(examine.options(scheduling_strategy=there).remote(own, are_dead))
    ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS)

    causes = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            causes += ray.get(answer, timeout=0)
        except RayError:
            causes += _fate_of_node(node)
    return causes


def _fate_of_node(node_id: str) -> list[str]:
    for node in ray.nodes():
        if node["NodeID"] == node_id and not node["Alive"]:
            reason = one_line(node.get("DeathReasonMessage") or "Ray gives no reason")
            return [f"The node {node['NodeManagerAddress']} is gone: {reason}"]
        if node["NodeID"] == node_id:
            return [f"The node {node['NodeManagerAddress']} does not answer"]
    return []


def _examine(workers: Sequence[WorkerProcess], are_dead: bool) -> list[str]:
    causes = []
    for worker in workers:
        signal = _SIGNAL.search(_tail(worker.error_log))
        if signal and (are_dead or signal[1] != "SIGTERM"):
            causes.append(f"{worker} was ended by {signal[1] or signal[2]}")
        elif _memory_kills(worker.memory_counter) > worker.memory_kills:
            killed = "the kernel killed a process there for lack of memory"
            causes.append(f"{worker} ended when {killed}. {LESS_MEMORY}")
        elif are_dead and not _is_running(worker.pid):
            causes.append(f"{worker} died without an error of its own, as by SIGKILL")
    return causes


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _tail(file: str | None) -> str:
    with suppress(OSError), Path(file or "").open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _TAIL_BYTES))
        return log.read().decode(errors="replace")
    return ""


def _memory_counter() -> Path | None:
    """Return the file of this process's control group, of version 2 or 1, or else the machine's."""
    root = Path("/sys/fs/cgroup")
    candidates = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                candidates.append(root / group.lstrip("/") / "memory.events")
            elif "memory" in controllers.split(","):
                candidates.append(root / "memory" / group.lstrip("/") / "memory.oom_control")
    candidates += [root / "memory.events", root / "memory/memory.oom_control", Path("/proc/vmstat")]
    return next((file for file in candidates if file.exists()), None)


def _memory_kills(counter: Path | None) -> int:
    with suppress(OSError):
        if counter and (found := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE)):
            return int(found[1])
    return 0
