"""Which failures may pass on another try, and which would only come again."""

import errno
import re
import traceback
from dataclasses import dataclass
from typing import Self

from pipelines.errors import JobError, one_line

_OUT_OF_MEMORY = re.compile(r"OutOfMemory|MemoryError|out of memory|can't allocate memory")
_OF_THE_CLUSTER = re.compile(r"gloo|NCCL|Dist\w*Error|Timed out|CUDA error(?!: device-side)")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS)


class Fault(JobError):
    """A process, a node, the network or the store has failed, and not the job."""


@dataclass(frozen=True)
class Failed:
    """A worker's or a feed task's report of what it raised."""

    error: JobError
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(judge(error), "".join(traceback.format_exception(error)))


def judge(error: BaseException) -> JobError:
    """A `Fault`, if another try may help."""
    while (cause := getattr(error, "cause", None)) and isinstance(cause, BaseException):
        error = cause  # Ray wraps what a task raises.
    if known := foreseen(error):
        return known
    described = f"{type(error).__name__}: {one_line(error)}"
    is_rays = type(error).__module__.startswith("ray.")
    is_torchs = isinstance(error, RuntimeError) and _OF_THE_CLUSTER.search(f"{error!r}")
    if is_rays or is_torchs or isinstance(error, OSError):
        return Fault(described)
    return JobError(f"Training failed: {described}. The traceback is in the run's ray.log.")


def foreseen(error: BaseException) -> JobError | None:
    """What to say of a failure that has a known cure."""
    if isinstance(error, JobError):
        return error
    if _OUT_OF_MEMORY.search(f"{type(error).__name__} {error}"):
        return JobError(
            "A worker ran out of memory. Lower batch.micro_tokens, or set "
            "train.activation_checkpointing: true or cluster.sharding: fsdp. None of them changes "
            "the batches, and the run goes on from its last checkpoint."
        )
    if isinstance(error, OSError) and error.errno in (*_NO_ROOM, *_LASTING):
        fix = "Make room" if error.errno in _NO_ROOM else "Let every node write there"
        return JobError(f"{one_line(error)}. {fix}, and the same command goes on.")
    return None
