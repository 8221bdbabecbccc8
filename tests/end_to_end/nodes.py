"""More nodes for the tests' Ray, on this machine."""

from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from orchestrator.local_ray import environment
from tests.end_to_end.processes import wait_until


@contextmanager
def extra_node(**resources):
    """Yields its id, and what kills all its processes at once."""
    head = ray._private.worker.global_worker.node
    options = RayParams(
        gcs_address=head.gcs_address,
        object_store_memory=1 << 28,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
        **{"num_gpus": 0} | resources,
    )
    with environment(HOME=str(Path(head.get_temp_dir_path(), "home"))):
        node = Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False)
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def is_alive():
        return any(n["Alive"] and n["NodeID"] == node.node_id for n in ray.nodes())

    def kill(processes=None):
        for process in processes or [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    wait_until(is_alive)
    try:
        yield node.node_id, kill
    finally:
        family = raylet.children(recursive=True) if is_alive() else []
        if family:
            raylet.terminate()  # which tells the head, so that no health check is waited for
        wait_until(lambda: not is_alive())
        kill([raylet, *family])
        node.kill_all_processes(check_alive=False)
