"""Which failures may pass on another try, and which would only come again."""

import errno
import re
import traceback
from dataclasses import dataclass
from typing import Self

from pipelines.errors import JobError, one_line
from pipelines.remote import Refused

LESS_MEMORY = (
    "Lower batch.micro_tokens, or set train.activation_checkpointing: true or cluster.sharding: "
    "fsdp. None of them changes the batches"
)

_OUT_OF_MEMORY = re.compile(r"OutOfMemory|MemoryError|out of memory|can't allocate memory")
_MEMORY_MONITOR = re.compile(r"NODE_OUT_OF_MEMORY|running low on memory")
_MEMORY_IN_USE = re.compile(r"([\d.]+GB)(?: used)? / ([\d.]+GB)")
_RAYS_GUESSES = re.compile(
    r"(Some common causes|There are some potential root causes|Potential causes).*", re.DOTALL
)
_LAST_OF_A_TRACEBACK = re.compile(r"(?s:.*)^([\w.]+(?:Error|Exception)\b.*)", re.MULTILINE)
_PLACE_IN_TORCH = re.compile(r"\[(enforce fail at )?\S+\.(cc|cpp|h):\d+\] ")
_LOST_CONTACT = re.compile(r"[Gg]loo|NCCL|Dist\w*Error|Timed out")
_OF_THE_DEVICE = re.compile(r"CUDA error(?!: device-side assert)")
_UNUSABLE_GPU = re.compile(
    r"no kernel image is available|driver .*(too old|is insufficient)|Found no NVIDIA driver"
    r"|No CUDA GPUs are available|no CUDA-capable device|no GPUs found|forward compatibility"
    r"|unsupported (toolchain|display driver)"
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS)


class Fault(JobError):
    """A process, a node, the network or the store has failed, and not the job."""


class LostContact(Fault):
    """The workers cannot reach each other. It may be the echo of one's death."""


class WorkerDied(Fault):
    """A worker's process has ended, or its node has."""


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
    for wrapped in ("health_check_failure", "controller_failure", "cause"):  # by Ray
        if isinstance(cause := getattr(error, wrapped, None), BaseException):
            return judge(cause)
    if known := foreseen(error):
        return known
    seen = _gist(error)
    described = f"{type(error).__name__}: {seen}"
    if "ActorDiedError" in described or "ActorUnavailableError" in described:
        return WorkerDied(f"A worker or its node died: {seen}")
    is_rays = type(error).__module__.startswith("ray.")
    if (is_rays or isinstance(error, RuntimeError)) and _LOST_CONTACT.search(f"{error!r}"):
        return LostContact(f"The workers could not reach each other: {seen}")
    is_stores = isinstance(error, OSError) and not isinstance(error, _WRONG_PATH)
    if is_rays or is_stores or _OF_THE_DEVICE.search(described):
        return Fault(described)
    return JobError(f"Training failed: {described}. The traceback is in ray.log.")


def foreseen(error: BaseException) -> JobError | None:
    """What to say of a failure that has a known cure."""
    if isinstance(error, JobError):
        return error
    if isinstance(error, Refused):
        return JobError(str(error))
    seen = f"{type(error).__name__} {_RAYS_GUESSES.sub('', str(error))}"
    if _OUT_OF_MEMORY.search(seen) or _MEMORY_MONITOR.search(seen):
        return JobError(
            f"A worker ran out of memory. {LESS_MEMORY}, and the run goes on from its last "
            f"checkpoint. {_sign_of_memory(error)}."
        )
    if re.search("NCCL built in|not compiled with CUDA", str(error)):
        return JobError("The cluster has GPUs, but its torch lacks CUDA. Install a build with it.")
    if _UNUSABLE_GPU.search(str(error)):
        return JobError(
            f"torch cannot use a worker's GPU: {one_line(error)}. Install a build of torch for "
            "that GPU and its driver, or a newer driver. The same command then goes on."
        )
    if type(error).__module__ in ("torch._dynamo.exc", "torch._inductor.exc"):
        return JobError(
            f"train.compile: torch could not compile the model: {one_line(error)}. Set it to "
            "false, and the same command goes on."
        )
    if isinstance(error, OSError) and error.errno in (*_NO_ROOM, *_LASTING):
        fix = "Make room" if error.errno in _NO_ROOM else "Let every node write there"
        return JobError(f"{one_line(error)}. {fix}, and the same command goes on.")
    return None


def _gist(error: BaseException) -> str:
    """Return what was seen, without Ray's preamble, its tracebacks and its guesses at a cause."""
    text = _RAYS_GUESSES.sub("", str(error))
    if "Traceback" in text and (last := _LAST_OF_A_TRACEBACK.match(text)):
        text = last[1]
    elif "actor_id:" in text:
        lines = text.splitlines()[1:]
        text = " ".join(line for line in lines if not line.startswith("\t"))
    return one_line(_PLACE_IN_TORCH.sub("", text))


def _sign_of_memory(error: BaseException) -> str:
    if not _MEMORY_MONITOR.search(str(error)):
        return f"The error was {type(error).__name__}: {_gist(error)}".removesuffix(": ")
    in_use = _MEMORY_IN_USE.search(str(error))
    amount = f", with {in_use[1]} of the node's {in_use[2]} in use" if in_use else ""
    return f"Ray's memory monitor killed it{amount}"
