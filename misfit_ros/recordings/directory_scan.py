"""Pairing of the visible and thermal files in an input's inventory."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Camera
from misfit_ros.recordings import time_matching
from misfit_ros.recordings.camera_identification import identify_cameras_by_content, identify_cameras_by_labels
from misfit_ros.recordings.filename_matching import (
    MAX_LENS_DELAY_S,
    FilePair,
    ThermalMatch,
    match_files,
    parse_vendor_filename,
    split_by_camera,
)
from misfit_ros.recordings.inventory import FileStatus, InputInventory
from misfit_ros.recordings.photos.image_file import is_image, read_image_metadata
from misfit_ros.recordings.vendors import dji
from misfit_ros.recordings.videos.reader import VideoReader, is_video

log = logging.getLogger(__name__)
_CAMERA_BY_NAME = {camera.value: camera for camera in Camera}


class DirectoryScan:
    """Assigns the photos and videos of an inventory to cameras, and collects them as (visible, thermal) file pairs."""

    def __init__(self, inventory: InputInventory) -> None:
        self.metadata_sources: dict[Path, Path] = {}
        """Maps a thermal file to a lower-bit-depth file of the same capture, from which its metadata is read."""
        self._inventory, self._read_metadata = inventory, cache(read_image_metadata)
        self._thermal_groups: list[list[FilePair]] = []
        self._visible_groups: list[list[FilePair]] = []

    @property
    def groups(self) -> list[list[FilePair]]:
        """File pairs, grouped so that each list contains either the photos or the videos of one directory.

        Visible files without a partner come last, because another lens's image size would reset the alignment.
        """
        return self._thermal_groups + self._visible_groups

    def add_directory_tree(self, root_directory: Path) -> None:
        """Pair the files of each directory, or of two directories whose paths differ only in visible/ and thermal/.

        Beside visible/ and thermal/, a data set has masks and results. There, content does not identify a camera.
        """
        directories_by_key: dict[tuple[str, ...], list[tuple[Camera | None, Path]]] = defaultdict(list)
        for directory in self._inventory.files_by_directory:
            parts = directory.relative_to(root_directory).parts
            cameras = [_CAMERA_BY_NAME.get(part.lower()) for part in parts]
            key = tuple("" if camera else part for part, camera in zip(parts, cameras, strict=True))
            directories_by_key[key].append((next(filter(None, reversed(cameras)), None), directory))
        data_set_directories = {
            directory.parent
            for directory in self._inventory.files_by_directory
            if directory != root_directory and directory.name.lower() == Camera.THERMAL
        }
        for directories in directories_by_key.values():
            if len(directories) == len(directories_by_camera := dict(directories)) == len(Camera):
                self.add_camera_files(*(self._list_media_files(directories_by_camera[camera]) for camera in Camera))
                continue
            for camera, directory in directories:
                is_in_data_set = not camera and not data_set_directories.isdisjoint((directory, *directory.parents))
                self.add_mixed_files(self._list_media_files(directory), use_content=not is_in_data_set)

    def add_camera_directories(self, visible_directory: Path, thermal_directory: Path) -> None:
        """Pair the files under `thermal_directory` with those at the same relative path under `visible_directory`."""
        root_directories = {visible_directory: Camera.VISIBLE, thermal_directory: Camera.THERMAL}
        paths: dict[Path, dict[Camera, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for directory in self._inventory.files_by_directory:
            root_directory = next(path for path in (directory, *directory.parents) if path in root_directories)
            camera = root_directories[root_directory]
            paths[directory.relative_to(root_directory)][camera] = self._list_media_files(directory)
        for paths_by_camera in paths.values():
            self.add_camera_files(paths_by_camera[Camera.VISIBLE], paths_by_camera[Camera.THERMAL])

    def add_file_pair(self, visible_path: Path, thermal_path: Path) -> None:
        self._thermal_groups.append([(visible_path, thermal_path)])

    def add_camera_files(self, visible_paths: list[Path], thermal_paths: list[Path]) -> None:
        """Pair `thermal_paths` with `visible_paths`, and add the photos and the videos to `groups` separately."""
        for is_media_type in (is_image, is_video):
            visible_files, thermal_files = (
                list(filter(is_media_type, paths)) for paths in (visible_paths, thermal_paths)
            )
            paired_files: set[Path | None] = set()
            if thermal_files:
                pairs = self._match_remaining_files(
                    match_files(visible_files, self._select_highest_bit_depth(thermal_files)),
                    visible_files,
                    is_media_type is is_image,
                )
                paired_files = {visible_path for visible_path, _ in pairs}
                if visible_files and not any(paired_files):
                    log.warning(
                        "no filenames or capture times match (for example %s and %s); each camera is searched alone",
                        *(min(visible_files), min(thermal_files)),
                    )
                self._thermal_groups.append(list(pairs))
            if unpaired_files := [path for path in visible_files if path not in paired_files]:
                self._visible_groups.append([(path, None) for path in unpaired_files])

    def add_mixed_files(self, paths: list[Path], use_content: bool = True) -> None:
        """Identify the camera of each of one directory's photos and videos, and pair them.

        If neither name nor metadata identifies a file, its pixels do if `use_content`. Otherwise it is not read.
        """
        visible, thermal = split_by_camera(paths)
        filename_infos = {path: parse_vendor_filename(path) for path in paths}
        unnamed_paths = [path for path, info in filename_infos.items() if not info]
        cameras = identify_cameras_by_labels(unnamed_paths, self._read_metadata)
        if use_content:
            content_cameras = identify_cameras_by_content(
                [path for path in unnamed_paths if path not in cameras], self._read_metadata
            )
            _log_visible_guesses(content_cameras)
            cameras |= content_cameras
        screen_paths = [path for path, info in filename_infos.items() if info and not info.camera]
        duplicate_paths = _find_duplicate_screen_files(screen_paths, thermal)
        self._inventory.set_status(duplicate_paths, FileStatus.DUPLICATE)
        for path in filter(cameras.__contains__, unnamed_paths):
            (visible if cameras[path] is Camera.VISIBLE else thermal).append(path)
        self.add_camera_files(visible, thermal)
        cameras = identify_cameras_by_content(sorted(set(screen_paths) - set(duplicate_paths)), self._read_metadata)
        # A screen recording has no partner, because it shows whichever cameras the pilot selected.
        self.add_camera_files([], [path for path, camera in cameras.items() if camera is Camera.THERMAL])
        self.add_camera_files([path for path, camera in cameras.items() if camera is Camera.VISIBLE], [])

    def _list_media_files(self, directory: Path) -> list[Path]:
        return [path for path in self._inventory.files_by_directory[directory] if is_image(path) or is_video(path)]

    def _select_highest_bit_depth(self, thermal_paths: list[Path]) -> list[Path]:
        """Return `thermal_paths`, keeping only the higher-bit-depth file where two images share a stem.

        A high-bit-depth image ranks above a radiometric JPEG, which ranks above an 8-bit image. The discarded file is
        recorded in `metadata_sources`.
        """
        paths_by_stem = defaultdict(list)
        for path in thermal_paths:
            paths_by_stem[path.stem.casefold()].append(path)
        selected = []
        for paths in paths_by_stem.values():
            if len(paths) == 2 and is_image(paths[0]):
                (low_score, low_depth_path), (high_score, high_depth_path) = sorted(
                    (
                        2 * self._read_metadata(candidate).is_high_bit_depth
                        + bool(self._read_metadata(candidate).raw_units),
                        candidate,
                    )
                    for candidate in paths
                )
                if high_score > low_score:
                    selected.append(high_depth_path)
                    self.metadata_sources[high_depth_path] = low_depth_path
                    continue
            selected += paths
        return selected

    def _match_remaining_files(
        self, pairs: list[ThermalMatch], visible_paths: list[Path], are_photos: bool
    ) -> list[ThermalMatch]:
        """Return `pairs` with a visible file filled in for thermal files that did not match by filename.

        Matching uses adjacent sequence numbers, and for photos also the capture time and then an embedded visible
        image.
        """
        unmatched_thermal, matches = [thermal for visible, thermal in pairs if not visible], {}
        matched_keys = {
            info[1:3]
            for visible, _ in pairs
            if visible and (info := parse_vendor_filename(visible)) and info.sequence_number >= 0
        }
        unmatched_visible = set(visible_paths) - {visible for visible, _ in pairs}
        unmatched_visible = {
            path
            for path in unmatched_visible
            if not (info := parse_vendor_filename(path)) or info[1:3] not in matched_keys
        }
        if unmatched_thermal and unmatched_visible:
            visible_times, thermal_times = (
                dict(self._read_match_times(unmatched_visible)),
                dict(self._read_match_times(unmatched_thermal)),
            )
            matches = time_matching.match_by_adjacent_number(visible_times, thermal_times)
            if are_photos and not matches:
                matches = time_matching.match_by_time(visible_times, thermal_times)
        if are_photos:
            matches |= {
                path: path
                for path in unmatched_thermal
                if path not in matches and self._read_metadata(path).has_embedded_visible
            }
        return [(visible or matches.get(thermal), thermal) for visible, thermal in pairs]

    def _read_match_times(self, paths: Iterable[Path]) -> Iterator[tuple[Path, float]]:
        """Yield (path, seconds) to match by: a video's duration or a photo's capture time, where it is readable."""
        for path in paths:
            if is_video(path):
                with suppress(RecordingError):
                    yield path, VideoReader(path, Camera.VISIBLE).duration_s
            elif time := self._read_metadata(self.metadata_sources.get(path, path)).capture.time:
                yield path, (time.replace(tzinfo=None) - datetime.min).total_seconds()


def _find_duplicate_screen_files(screen_paths: list[Path], thermal_paths: list[Path]) -> list[Path]:
    """Return the screen captures that a thermal file of the same sequence number, time and duration covers."""
    thermal_by_key = defaultdict(list)
    for path in thermal_paths if screen_paths else ():
        if info := dji.parse_filename(path.stem):
            thermal_by_key[info.sequence_number, is_video(path)].append((info.time_s, path))
    return [
        path
        for path in screen_paths
        if (info := parse_vendor_filename(path))
        and any(
            abs(time_s - info.time_s) <= MAX_LENS_DELAY_S and (is_image(path) or _covers_video(thermal_path, path))
            for time_s, thermal_path in thermal_by_key[info.sequence_number, is_video(path)]
        )
    ]


def _covers_video(path: Path, other_path: Path) -> bool:
    """Return whether both videos are readable, and their durations differ by at most MAX_LENS_DELAY_S."""
    with suppress(RecordingError):
        duration_s, other_duration_s = (VideoReader(each, Camera.THERMAL).duration_s for each in (path, other_path))
        return abs(duration_s - other_duration_s) <= MAX_LENS_DELAY_S
    return False


def _log_visible_guesses(cameras: dict[Path, Camera]) -> None:
    """Log how many files of `cameras` are visible by their content alone, and how to override that."""
    if paths := [path for path, camera in cameras.items() if camera is Camera.VISIBLE]:
        log.info(
            "%d file%s, such as %s, taken as visible by content. If thermal, use a directory named thermal",
            *(len(paths), "s" * (len(paths) != 1), paths[0]),
        )
