"""The base class of photo and video recordings, and the concatenation of several such recordings."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from misfit_ros.coverage import CoverageGap
from misfit_ros.frames import SECOND_NS, Camera, Frame, Pair
from misfit_ros.recordings.filename_matching import FilePair
from misfit_ros.recordings.recording import START_NS, Recording
from misfit_ros.settings import Settings

T = TypeVar("T", Frame, Pair)


class FileRecording(Recording):
    """Base class for a recording made of (visible, thermal) file pairs, with timestamps that begin at `start_ns`."""

    def __init__(self, file_pairs: list[FilePair], settings: Settings) -> None:
        super().__init__(dict.fromkeys(path for pair in file_pairs for path in pair if path), settings)
        self.file_pairs = file_pairs
        """The files that are read, by camera."""
        self.unreadable_reasons: dict[Path, str] = {}
        """The error message for each file that cannot be opened, and is therefore not in `file_pairs`."""
        self.start_ns = START_NS
        self.root_directories: Sequence[Path] = ()
        """The directories to which display names are relative, where filenames may repeat across directories."""

    @cached_property
    def cameras(self) -> frozenset[Camera]:  # type: ignore[override]
        return frozenset(camera for pair in self.file_pairs for camera, path in zip(Camera, pair, strict=True) if path)

    def get_display_name(self, path: Path) -> str:
        """Return `path` relative to the one of `root_directories` that contains it, or else its filename."""
        return next(
            (path.relative_to(root).as_posix() for root in self.root_directories if path.is_relative_to(root)),
            path.name,
        )


class ConcatenatedRecording(Recording):
    """Several file recordings read in sequence, such as the directories of one memory card.

    Each part's timestamps start 1 s after the last timestamp of the previous part.
    """

    def __init__(self, parts: Sequence[FileRecording], settings: Settings) -> None:
        super().__init__((path for part in parts for path in part.input_paths), settings)
        self.parts = parts
        self.rate_hz = max(part.rate_hz for part in parts)
        self.frame_count = sum(part.frame_count for part in parts)
        self.pair_count = sum(part.pair_count for part in parts)
        self.cameras = frozenset(camera for part in parts for camera in part.cameras)
        self.has_still_photos = any(part.has_still_photos for part in parts)

    def list_frame_gaps(self) -> list[CoverageGap]:
        return [gap for part in self.parts for gap in part.list_frame_gaps()]

    def read_frames(self) -> Iterator[Frame]:
        return self._read_parts(lambda part: part.read_frames())

    def read_pairs(self) -> Iterator[Pair]:
        return self._read_parts(lambda part: part.read_pairs())

    def _read_parts(self, read_part: Callable[[FileRecording], Iterator[T]]) -> Iterator[T]:
        """Yield the items of `read_part(part)` for each part, setting its `start_ns` so that timestamps increase."""
        start_ns = START_NS
        for part in self.parts:
            part.start_ns = start_ns
            for item in read_part(part):
                start_ns = max(start_ns, item.stamp_ns + SECOND_NS)
                yield item
