"""Coordination of the processes that torchrun starts for distributed training. Without torchrun there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)
"""Timeout of collective operations. It is long because other ranks block while one decodes the recordings."""


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank in a distributed run. The defaults describe a single-process run."""

    device: torch.device
    world_size: int = 1
    rank: int = 0
    local_rank: int = 0

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def run_in_rank_order(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, then on each other machine's local rank 0, then on all remaining ranks.

        This order ensures that each machine builds its cache once. Returns this process's result.
        """
        stage_index = 0 if self.is_main_process else 1 if self.local_rank == 0 else 2
        self._wait_at_barriers(stage_index)
        result = function()
        self._wait_at_barriers(2 - stage_index)
        return result

    def broadcast_result(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only and return its result on every rank.

        Use it to read files that other machines may not have access to.
        """
        objects: list[Any] = [function() if self.is_main_process else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def _wait_at_barriers(self, barrier_count: int) -> None:
        for _ in range(barrier_count if self.world_size > 1 else 0):
            distributed.barrier()


@contextmanager
def join_process_group(device_type: str) -> Iterator[ProcessGroup]:
    """Join the process group that torchrun's environment variables describe, and destroy it on exit.

    `device_type` is "cuda" (NCCL backend) or "cpu" (Gloo). Without torchrun it yields a single-process group.
    """
    world_size, rank, local_rank = (int(os.environ.get(name, 0)) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
    device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    if world_size <= 1:
        yield ProcessGroup(device)
        return
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield ProcessGroup(device, world_size, rank, local_rank)
    finally:
        distributed.destroy_process_group()
