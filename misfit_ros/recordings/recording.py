"""The `Recording` interface, through which the commands read bags, photos and videos."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from misfit_ros.coverage import CoverageGap
from misfit_ros.frames import Camera, Frame, Pair
from misfit_ros.pairing import DropReason, Pairer
from misfit_ros.recordings.concurrency import prefetch
from misfit_ros.recordings.inventory import InputInventory
from misfit_ros.recordings.positions import AircraftPosition
from misfit_ros.settings import Settings
from misfit_ros.settings.groups import SyncSettings

log = logging.getLogger(__name__)

START_NS = 10**9
"""Timestamp of the first frame of photos and videos. It is non-zero because zero denotes an unset timestamp."""


class Recording(ABC):
    """Visible and thermal frames, or one camera's frames, stored on disk.

    Each call of `read_frames` or `read_pairs` restarts from the beginning.
    """

    rate_hz: float
    """Frame rate of the output images."""
    frame_count: int
    pair_count: int
    """`frame_count` and `pair_count` are estimates, intended for progress bars."""
    cameras = frozenset(Camera)
    """The cameras of which the recording has frames."""
    has_still_photos = False
    """Whether any pair is an independent photo, and not a frame of a sequence."""

    def __init__(self, input_paths: Iterable[Path], settings: Settings) -> None:
        self.input_paths = tuple(input_paths)
        """The files and directories being read, which no output may overwrite."""
        self.settings = settings
        self.inventory = InputInventory()
        """The status of every file under the input. `open_recording` sets it."""

    @property
    def is_thermal_only(self) -> bool:
        return Camera.VISIBLE not in self.cameras

    @property
    def is_visible_only(self) -> bool:
        return Camera.THERMAL not in self.cameras

    @property
    def gaps(self) -> list[CoverageGap]:
        """The files that are not read, and the frames that were lost in the part of the recording read so far."""
        return self.inventory.list_gaps() + self.list_frame_gaps()

    def list_frame_gaps(self) -> list[CoverageGap]:
        """Return the frames that are corrupt or missing in the files read so far."""
        return []

    @abstractmethod
    def read_frames(self) -> Iterator[Frame]:
        """Yield both cameras' frames in arrival order."""

    def read_pairs(self) -> Iterator[Pair]:
        """Yield the frames paired as in the ROS node, including thermal frames that have no output image."""
        return self._pair_frames(self.read_frames())

    def get_source_name(self, pair: Pair) -> str:
        """Return the name of the file or topic of the thermal frame of `pair`, or else of its visible frame."""
        return (pair.thermal or pair.reference_frame).file

    def position_of(self, pair: Pair) -> AircraftPosition | None:
        """Return the aircraft's position when `pair` was captured, or None if neither frame records one."""
        for frame in filter(None, (pair.visible, pair.thermal)):
            if frame.capture.latitude_deg is not None and frame.capture.longitude_deg is not None:
                return AircraftPosition(
                    frame.capture.latitude_deg, frame.capture.longitude_deg, frame.capture.altitude_m
                )
        return None

    def read_camera_infos(self) -> dict[Camera, tuple[Any, str]]:
        """Return (first CameraInfo message, image topic) for each camera that has a CameraInfo message."""
        return {}

    def _pair_frames(self, frames: Iterable[Frame], sync: SyncSettings | None = None) -> Iterator[Pair]:
        """Pair `frames` using `sync` (by default `settings.sync`), and then log the counts of dropped frames."""
        pairer = Pairer(sync or self.settings.sync, every_thermal=True)
        for frame in prefetch(frames):
            yield from pairer.add(frame)
        yield from pairer.flush()
        for camera, drop_counts in pairer.dropped_counts.items():
            if reasons := [
                f"{count} ({reason.value})" for reason, count in drop_counts.items() if reason is not DropReason.SURPLUS
            ]:
                log.warning("%s frames without an output image: %s", camera.value, ", ".join(reasons))
