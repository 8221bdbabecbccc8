"""A process group for one machine. Ray's controller imports this, so it imports little."""

import tempfile
from dataclasses import dataclass
from typing import Any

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
