"""A private Ray on this machine: on loopback only, behind a token, and gone afterwards."""

import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from orchestrator.signals import ENDING, WARNING

_EXIT_SECONDS = 5
_MAX_TEMP_PATH = 24  # Ray's sockets lie some 80 bytes deeper, and their paths hold only 107.


@contextmanager
def local_ray(dashboard_port: int | None = None) -> Iterator[Any]:
    """Starts Ray and connects to it. With a dashboard it takes submitted jobs too."""
    with ExitStack() as stack:
        short = len(tempfile.gettempdir()) <= _MAX_TEMP_PATH
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(
                prefix="ray-", dir=None if short else "/tmp", ignore_cleanup_errors=True
            )
        )
        # With no dashboard, Ray Train would look for the API of any other cluster on this machine.
        # This port is ours and never listens. Train's warnings about that are kept from the log.
        dead_end = stack.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        api = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        stack.callback(_reload_ray_settings)
        stack.enter_context(
            environment(
                RAY_ADDRESS=None,
                RAY_API_SERVER_ADDRESS=None if dashboard_port else api,
                RAY_DEDUP_LOGS_SKIP_REGEX="Failed to query Ray Train Controller actor state",
                RAY_USAGE_STATS_ENABLED="0",
                RAY_USAGE_STATS_REPORT_URL="off",
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds to loopback, on Linux too
                # At Ray's 15, any other busy program would get most of the cores.
                RAY_worker_niceness=os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
                GLOO_SOCKET_IFNAME="lo",
                NCCL_SOCKET_IFNAME="lo",
                RAY_AUTH_MODE="token",
                RAY_AUTH_TOKEN=secrets.token_hex(32),
            )
        )
        _reload_ray_settings()
        import ray

        from orchestrator.ray_path import DriversPathOnly

        # Even with usage statistics off, a head asks the cloud metadata services where it runs,
        # unless its home holds this file.
        home = Path(scratch, "home")
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        workers = {"env_vars": {"HOME": str(Path.home())}}

        stack.callback(_shut_down, set(psutil.Process().children(recursive=True)))
        with environment(HOME=str(home)), _deaf_to_signals():
            context = ray.init(
                address="local",
                runtime_env=workers,
                job_config=DriversPathOnly(),
                num_cpus=max(2, usable_cpus()),  # one is for the feed
                _temp_dir=scratch,
                include_dashboard=dashboard_port is not None,
                dashboard_port=dashboard_port,
            )
        yield context


@contextmanager
def environment(**variables: str | None) -> Iterator[None]:
    """Sets variables, or with None unsets them, for a while."""

    def apply(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


def usable_cpus() -> int:
    """Within a container's limit, and within what a batch system has pinned this process to."""
    from ray._private.utils import get_num_cpus

    cpus = int(get_num_cpus())
    return min(cpus, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cpus


def _reload_ray_settings() -> None:
    """Ray reads these variables once, and a caller from Python may have imported it already."""
    if "ray" not in sys.modules:
        return
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, sys.platform == "linux"
    )
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _deaf_to_signals() -> Iterator[None]:
    """Slurm and shells signal all of a job's processes. Ray's must stay until it has saved."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING + WARNING)  # Children inherit this.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _shut_down(others: set[psutil.Process]) -> None:
    """`ray.shutdown` returns while the workers are still alive."""
    import ray

    started = set(psutil.Process().children(recursive=True)) - others
    if node := ray._private.worker._global_node:
        # Ray would wait a second for each of its processes to heed the SIGTERM that it cannot hear.
        node.kill_all_processes = lambda **_: None
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=_EXIT_SECONDS)
