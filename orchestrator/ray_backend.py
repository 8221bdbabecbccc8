"""How the workers form their process group. Ray's controller imports this, so it imports little."""

import os
import socket
import tempfile
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.train.torch.config import (
    TorchConfig,
    _set_torch_distributed_env_vars,
    _setup_torch_process_group,
    _TorchBackend,
)


@dataclass
class FileStoreConfig(TorchConfig):
    """The ranks meet in a file, as torch's TCPStore listens on every interface, with no token."""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileStoreBackend


class _FileStoreBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        session = ray._private.worker.global_worker.node.get_session_dir_path()
        url = f"file://{tempfile.mkdtemp(dir=session)}/store"
        size, backend, timeout = len(worker_group), backend_config.backend, backend_config.timeout_s
        worker_group.execute(_set_torch_distributed_env_vars)
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _setup_torch_process_group, backend, rank, size, url, timeout
                )
                for rank in range(size)
            ]
        )


@dataclass
class NetworkConfig(TorchConfig):
    """The ranks reach each other over the network that Ray itself uses."""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _NetworkBackend


class _NetworkBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(_use_rays_interface)
        super().on_start(worker_group, backend_config)


def _use_rays_interface() -> None:
    """gloo would offer the host name's address, which Debian's /etc/hosts puts on loopback."""
    found = socket.getaddrinfo(ray.util.get_node_ip_address(), None)
    rays = {address[0] for *_, address in found}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address in rays for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
