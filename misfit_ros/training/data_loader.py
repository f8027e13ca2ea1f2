"""Deterministic data loading.

A batch depends only on the seed, rank and step, so a resumed run gets the same batches as an uninterrupted one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from misfit_ros.frames import Array
from misfit_ros.training.process_group import ProcessGroup
from misfit_ros.training.settings import TrainSettings

Sampler = Callable[[np.random.Generator], tuple[Array, ...]]


@dataclass(frozen=True)
class _SeededDataset(Dataset[tuple[Array, ...]]):
    """An unbounded dataset that generates each sample with a random generator seeded by (seed, rank, index)."""

    sampler: Sampler
    seed: int
    rank: int

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        return self.sampler(np.random.default_rng([self.seed, self.rank, index]))


def create_data_loader(
    sampler: Sampler, steps: range, settings: TrainSettings, process_group: ProcessGroup
) -> Iterable[list[Tensor]]:
    """Create a loader that yields one batch of `settings.batch` samples for each step in `steps`."""
    cv2.setNumThreads(1)  # OpenCV's thread pool is not fork-safe
    return DataLoader(
        _SeededDataset(sampler, settings.seed, process_group.rank),
        settings.batch,
        sampler=range(steps.start * settings.batch, steps.stop * settings.batch),
        num_workers=settings.workers,
        pin_memory=process_group.device.type == "cuda",
    )
