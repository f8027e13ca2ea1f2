"""Access to cached frames, and their split into training and validation sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array
from misfit_ros.training.settings import TrainSettings


@dataclass(frozen=True)
class FrameRange:
    """A range of consecutive frames of one cached recording, stored as `<directory>/<index>.npy`."""

    directory: Path
    indices: range

    def load_frame(self, index: int) -> Array:
        """Memory-map the frame at position `index` within this range.

        It is H x W x 5 uint8: RGB, the aligned tone-mapped thermal image, and a mask that is 255 on detected people.
        """
        return _load_memory_mapped(self.directory / f"{self.indices[index]}.npy")


@lru_cache(maxsize=512)
def _load_memory_mapped(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r"))


@dataclass(frozen=True)
class FrameSet:
    """A training or validation set, made of one frame range per recording."""

    ranges: tuple[FrameRange, ...]

    def __len__(self) -> int:
        return sum(len(frame_range.indices) for frame_range in self.ranges)

    def sample_frame(self, rng: Generator) -> Array:
        """Load a random frame, weighting each recording by the square root of its frame count.

        The weight is sublinear because the frames of a long recording are highly redundant.
        """
        weights = np.sqrt([len(frame_range.indices) for frame_range in self.ranges])
        frame_range = self.ranges[rng.choice(len(weights), p=weights / weights.sum())]
        return frame_range.load_frame(int(rng.integers(len(frame_range.indices))))


def split_recordings(recordings: Sequence[FrameRange], settings: TrainSettings) -> tuple[FrameSet, FrameSet]:
    """Split cached recordings into (training, validation) sets.

    The validation set is the end of each recording, or the last recordings if `settings.split` is "recording", so no
    validation frame lies between two training frames. Raises RecordingError if it would be empty.
    """
    if settings.split == "recording":
        training_count = _count_training_items(len(recordings), settings.held_out)
        training, validation = list(recordings[:training_count]), list(recordings[training_count:])
    else:
        split_points = [
            (recording, _count_training_items(len(recording.indices), settings.held_out)) for recording in recordings
        ]
        training = [FrameRange(recording.directory, recording.indices[:end]) for recording, end in split_points]
        validation = [
            FrameRange(recording.directory, recording.indices[end:])
            for recording, end in split_points
            if recording.indices[end:]
        ]
    if not validation:
        requirement = "two recordings" if settings.split == "recording" else "a recording with two usable frames"
        raise RecordingError(f"the validation set is empty: train.split={settings.split} needs {requirement}")
    return FrameSet(tuple(training)), FrameSet(tuple(validation))


def _count_training_items(total_count: int, validation_fraction: float) -> int:
    """Return how many of `total_count` items to train on: at least one, leaving one for validation if possible."""
    return max(1, min(total_count - 1, round(total_count * (1 - validation_fraction))))
