"""`samestep submit`: a job, its small inputs and this package, sent to a cluster's job server."""

import asyncio
import logging
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

import orchestrator
import pipelines
from orchestrator.job_file import read_job
from orchestrator.local_ray import environment
from orchestrator.ray_job import SHARED
from orchestrator.spec import Job
from orchestrator.study.spec import Study, load
from orchestrator.terminal import Terminal
from orchestrator.uploads import absolute, copy_inputs, locations, tree_of
from orchestrator.user_task import task_files
from orchestrator.yaml_text import dump_yaml
from pipelines.errors import InputError, JobError, hide_passwords, one_line
from pipelines.places import Place
from pipelines.sources.discovery import match_files
from pipelines.storage import digest, write_bytes

UPLOAD_BYTES = 64 << 20
_STOP_SECONDS = 600  # which `ray job stop` then gives the job to save
_RECONNECTS, _RECONNECT_SECONDS = 60, 5
_TALKATIVE = (
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.job.sdk",
    "ray._private.runtime_env.packaging",
)
_SECRET, _HOOK = ".tracking-uri", "orchestrator.python_on_path.setup"


def submit(file: str, overrides: Sequence[str], address: str, *, wait: bool, install: bool) -> int:
    """Returns the exit code."""
    terminal, job = Terminal(), load(file, overrides)
    for tree in (
        [read_job(file, overrides)] if isinstance(job, Job) else [one.tree for one in job.outlines]
    ):
        _refuse_relative_folders(tree)
    with tempfile.TemporaryDirectory() as folder:
        entry_point = pack(job, Path(folder), terminal)
        with _explained(address):
            client = _connect(address)
            job_id = client.submit_job(
                entrypoint=entry_point,
                runtime_env=_runtime_env(folder, install),
                metadata={"name": job.name, "folder": str(job.folder)},
            )
    stop = f"ray job stop --address {address} {job_id}"
    terminal.say(f"Submitted {job_id}. To save and stop it: {stop}")
    if not wait:
        print(job_id)
        return 0
    try:
        with _explained(address):
            return _follow(client, job_id)
    except (KeyboardInterrupt, SystemExit):
        terminal.say(f"The job goes on. To save and stop it: {stop}")
        raise


def _refuse_relative_folders(tree: dict[str, Any]) -> None:
    folders = {"output": tree.get("output") or "runs", "data.cache": tree["data"].get("cache")}
    for key, folder in folders.items():
        if folder and not str(folder).lower().startswith(("/", "s3://")):
            raise InputError(
                f"{key}: {folder} would lie in the Ray job's temporary folder, and be lost with "
                f"it. {SHARED}"
            )


def pack(job: Job | Study, folder: Path, terminal: Terminal) -> str:
    """Fills the working folder, and returns the command that is to run in it."""
    tree, room = tree_of(job), UPLOAD_BYTES
    _check(job, tree, terminal)

    def fits(key: str, files: Sequence[Place]) -> bool:
        nonlocal room
        if (size := sum(file.stat().st_size for file in files)) > room:
            terminal.say(f"{key} is too large to upload. Every node must have it at the same path.")
            return False
        room -= size
        return True

    copy_inputs(
        tree, fits, folder / "inputs", lambda copy: f"./{Path(str(copy)).relative_to(folder)}"
    )
    for task in _own_tasks(tree):
        code = Path(task["file"]).expanduser()
        files = task_files(str(task.get("type", "")), code.resolve())
        root = f"code/{digest(str(files))}"
        for name, source in files.items():
            write_bytes(folder / root / name, source)
        task["file"] = f"{root}/{next(iter(files))}"
    uri = (job if isinstance(job, Job) else job.first_job).tracking.uri
    if uri:
        tree["tracking"]["uri"] = hide_passwords(uri)
    (folder / "job.yaml").write_text(dump_yaml(tree), "utf-8")

    command = "python -m orchestrator run job.yaml"
    if not uri or uri == hide_passwords(uri):
        return command
    # Ray logs a job's command and its environment, so a password travels in a file.
    (folder / _SECRET).write_text(uri, "utf-8")
    return f'MLFLOW_TRACKING_URI="$(cat {_SECRET})" {command}'


def _own_tasks(tree: dict[str, Any]) -> list[dict[str, Any]]:
    tasks = (layer.get("task") for layer in (tree, *(tree.get("stages") or ())))
    return [task for task in tasks if isinstance(task, dict) and task.get("file")]


def _check(job: Job | Study, tree: dict[str, Any], terminal: Terminal) -> None:
    """As `samestep check` does, unless only the cluster may be able to read an input."""
    from orchestrator.inputs import Inputs
    from orchestrator.study.rehearsal import rehearsal

    for key, holder, name in locations(tree):
        given = absolute(key, holder[name])
        if "://" in given or (given[0] == "/" and not match_files(Path(given))[1]):
            if Path(given).is_relative_to(Path.cwd()) and Path.cwd() != Path("/"):
                break  # It is missing from the project, which the check will say.
            terminal.say(f"{key} is not on this machine, so the cluster checks the data.")
            return
    # The output and the cache are the cluster's too.
    with tempfile.TemporaryDirectory() as nothing:
        if isinstance(job, Study):
            elsewhere = job.overridden({"output": nothing, "data.cache": None})
            with rehearsal(elsewhere, terminal, sampled=True):
                return
        data = job.data.model_copy(update={"cache": None})
        here = job.model_copy(update={"output": Path(nothing), "data": data})
        Inputs.sampled(here).glance(terminal)


def _runtime_env(folder: str, install: bool) -> dict[str, Any]:
    from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

    packages = [*orchestrator.__path__, *pipelines.__path__]
    # Ray derives the second from the hook only once the job runs, which is too late for its shell.
    variables = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS),
        WORKER_PROCESS_SETUP_HOOK_ENV_VAR: _HOOK,
    }
    return {
        "working_dir": folder,
        "py_modules": packages,
        "excludes": ["__pycache__"],
        "env_vars": variables,
        "worker_process_setup_hook": _HOOK,
        **({"pip": _requirements()} if install else {}),
    }


def _requirements() -> list[str]:
    """At this machine's versions. Ray's is the cluster's own."""
    from packaging.requirements import Requirement

    needed = (Requirement(line) for line in requires("samestep") or ())
    names = (need.name for need in needed if not need.marker and need.name != "ray")
    return [f"{name}=={version(name).partition('+')[0]}" for name in names]


def _connect(address: str) -> Any:
    if not address.startswith(("http://", "https://")):
        raise InputError(f"--address: give the job server, as in http://HEAD:8265, not {address}.")
    from ray.job_submission import JobSubmissionClient

    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(logging.WARNING)
    # Ray lets these override the address that it is given.
    with environment(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None):
        return JobSubmissionClient(address)


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:  # Ray, requests and aiohttp each fail in their own ways
        if "Authentication" in f"{type(error).__name__} {error}":
            raise InputError(
                f"{address}: Ray's token is missing or wrong. Put the cluster's in RAY_AUTH_TOKEN; "
                "for a cluster that has none, set RAY_AUTH_MODE=disabled."
            ) from None
        raise JobError(f"--address {address}: {one_line(error)}. Check the address.") from None


def _follow(client: Any, job_id: str) -> int:
    log, failures = _Log(), 0
    while True:
        try:
            asyncio.run(log.tail(client, job_id))
            if (job := client.get_job_info(job_id)).status.is_terminal():
                break
            failures = 0
        except Exception:  # A tunnel to the cluster does not last for days.
            if (failures := failures + 1) > _RECONNECTS:
                raise
        time.sleep(_RECONNECT_SECONDS)
    log.show(whole := client.get_job_logs(job_id), 0)
    if job.status == "FAILED" and "\nModuleNotFoundError" in whole[-1000:]:
        raise JobError("The cluster lacks a library. Install it on every node, or add --install.")
    if job.status == "STOPPED":
        return 128 + signal.SIGTERM
    if job.driver_exit_code is None:
        raise JobError(f"Ray could not run {job_id}: {one_line(job.message)}.")
    return job.driver_exit_code if job.driver_exit_code >= 0 else 128 - job.driver_exit_code


class _Log:
    """Ray joins a job's two streams. The summary, whose braces open lines, is taken out again."""

    def __init__(self) -> None:
        self._shown, self._in_summary = 0, False

    async def tail(self, client: Any, job_id: str) -> None:
        offset, rest = 0, ""
        async for chunk in client.tail_job_logs(job_id):
            whole, feed, rest = (rest + chunk).rpartition("\n")
            self.show(whole + feed, offset)
            offset += len(whole + feed)

    def show(self, text: str, offset: int) -> None:
        """`text` starts at `offset` in the log."""
        for line in text[max(0, self._shown - offset) :].splitlines(keepends=True):
            self._in_summary |= line == "{\n"
            print(line, end="", file=sys.stdout if self._in_summary else sys.stderr, flush=True)
            self._in_summary &= line != "}\n"
        self._shown = max(self._shown, offset + len(text))
