"""This process's place among the workers, and the few things that they do together."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    in_group: bool = False  # whether torch has a process group, though perhaps of one

    @classmethod
    def current(cls, on_gpu: bool | None = None) -> Self:
        """From torch's process group, if there is one. By default on a GPU, if there is one."""
        if on_gpu is None:
            on_gpu = torch.cuda.is_available()
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        if dist.is_initialized():
            return cls(device, dist.get_rank(), dist.get_world_size(), in_group=True)
        return cls(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def rows_of(self, count: int) -> tuple[int, int]:
        """Where this rank's share of so many rows starts and stops, as FSDP2 divides them."""
        each = -(-count // self.size)
        return min(self.rank * each, count), min((self.rank + 1) * each, count)

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return bool(self.add_up(torch.tensor(int(flag), device=self.device)))

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.in_group:
            dist.all_reduce(tensor)
        return tensor

    def join_rows(self, own: torch.Tensor, count: int) -> torch.Tensor:
        """The whole tensor of `count` rows, from each rank's `rows_of` it.

        DTensor's `full_tensor` does the same, but crashes with a GPU's tensors over gloo.
        """
        each = -(-count // self.size)
        padded = own.new_zeros((each, *own.shape[1:]))
        padded[: len(own)] = own
        whole = own.new_empty((each * self.size, *own.shape[1:]))
        dist.all_gather(list(whole.chunk(self.size)), padded)
        return whole[:count]

    def copy_leader(self, tensor: torch.Tensor) -> None:
        if self.in_group:
            dist.broadcast(tensor, src=0)

    def from_rank(self, rank: int, value: Any) -> Any:
        """That rank's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=rank)
        return values[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
