"""The load on a worker's machine, under the names that MLflow gives its own system metrics."""

import resource
import time
from contextlib import suppress

import psutil
import torch

_SECONDS = 10


def peak_memory(device: torch.device) -> int:
    """In bytes: of this process's tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Gauge:
    def __init__(self, device: torch.device) -> None:
        self._device, self._due = device, 0.0
        psutil.cpu_percent()  # Each reading covers the time since the one before.

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def read(self) -> dict[str, float]:
        self._due, memory = time.monotonic() + _SECONDS, psutil.virtual_memory()
        load = {
            "cpu_utilization_percentage": psutil.cpu_percent(),
            "system_memory_usage_megabytes": (memory.total - memory.available) / 1e6,
            "system_memory_usage_percentage": memory.percent,
            "worker_memory_usage_megabytes": psutil.Process().memory_info().rss / 1e6,
        }
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            load["gpu_0_memory_usage_megabytes"] = (total - free) / 1e6
            load["gpu_0_memory_usage_percentage"] = 100 * (1 - free / total)
            with suppress(Exception):  # It needs NVIDIA's own library, which torch does not bring.
                load["gpu_0_utilization_percentage"] = torch.cuda.utilization(self._device)
        return load
