"""Moments in a device's own time, which for a GPU comes later than the host's."""

import time

import torch


class Moment:
    """When the device has done all the work that is queued now."""

    def __init__(self, device: torch.device) -> None:
        self._on_the_host = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """Work that was queued later goes on meanwhile."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Only once this moment has come."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._on_the_host - earlier._on_the_host
