"""Selection and construction of the `Recording` for a list of input paths."""

import logging
from collections.abc import Sequence
from pathlib import Path

from misfit_ros.coverage import describe_gap
from misfit_ros.errors import RecordingError
from misfit_ros.recordings.bags.reader import METADATA_FILE_NAME, BagReader, find_storage_files
from misfit_ros.recordings.bags.recording import BagRecording
from misfit_ros.recordings.bags.topic_selection import list_image_topics
from misfit_ros.recordings.camera_identification import is_swapped
from misfit_ros.recordings.directory_scan import DirectoryScan
from misfit_ros.recordings.file_recording import ConcatenatedRecording, FileRecording
from misfit_ros.recordings.filename_matching import FilePair
from misfit_ros.recordings.inventory import FileStatus, InputInventory
from misfit_ros.recordings.photos.image_file import is_image
from misfit_ros.recordings.photos.recording import PhotoRecording
from misfit_ros.recordings.recording import Recording
from misfit_ros.recordings.videos.reader import is_video
from misfit_ros.recordings.videos.recording import VideoRecording
from misfit_ros.settings import Settings

log = logging.getLogger(__name__)
_SUPPORTED_INPUTS_HINT = (
    "Expected a bag; a memory card or one of its directories; a directory containing visible/ and thermal/; "
    "VISIBLE THERMAL as two images, two videos or two directories; or one image or video"
)


def open_recording(
    inputs: Sequence[Path | str],
    settings: Settings | None = None,
    *,
    visible_topic: str | None = None,
    thermal_topic: str | None = None,
    rate_hz: float | None = None,
    split: str = "auto",
) -> Recording:
    """Open a bag, a directory tree, a visible and a thermal path, or one image or video as a `Recording`.

    `visible_topic` and `thermal_topic` select a bag's image topics. With `rate_hz`, image files are consecutive frames
    at that rate instead of independent photos. `split` is the thermal half of a side-by-side video: left, right, none
    or auto. Raises RecordingError for an unreadable or unsupported input.
    """
    paths, settings = [Path(path) for path in inputs], settings or Settings()
    _raise_if(rate_hz is not None and not 0 < rate_hz <= 1000, f"rate_hz must be in (0, 1000], got {rate_hz}")
    _raise_if(split not in ("auto", "left", "right", "none"), f"split must be auto, left, right or none, got {split}")
    try:
        if is_bag_input(paths):
            _raise_if(rate_hz, "--rate applies only to image files; a bag has its own timestamps")
            _raise_if(split != "auto", "--split applies only to video files")
            recording: Recording = (bag_recording := BagRecording(paths[0], settings, visible_topic, thermal_topic))
            recording.inventory = create_bag_inventory(bag_recording.bag)
        else:
            _raise_if(visible_topic or thermal_topic, "--visible-topic and --thermal-topic are for a bag")
            recording = _open_files(paths, settings, rate_hz, split)
    except OSError as error:
        raise RecordingError(f"cannot read {error.filename}: {error.strerror}") from error
    for gap in recording.inventory.list_gaps():
        log.warning("not read: %s", describe_gap(vars(gap)))
    return recording


def is_bag_input(paths: Sequence[Path]) -> bool:
    """Return whether `paths` is one bag, other than a bag without images in a directory of photos or videos."""
    if len(paths) != 1 or not find_storage_files(paths[0]):
        return False
    files_by_directory = InputInventory(paths).files_by_directory
    has_media = any(is_image(path) or is_video(path) for files in files_by_directory.values() for path in files)
    return not (has_media and paths[0].is_dir()) or bool(list_image_topics(BagReader(paths[0])))


def create_bag_inventory(bag: BagReader) -> InputInventory:
    """Create the inventory of the input `bag.path`, in which only the files of `bag` are read.

    Other recordings cannot join a bag's stream, because its camera infos and alignment would apply to them.
    """
    input_path = bag.path.parent if bag.path.name == METADATA_FILE_NAME else bag.path
    inventory = InputInventory([input_path], FileStatus.BESIDE_BAG)
    paths, storage_names = inventory.files_by_directory.get(input_path, []), {path.name for path in bag.storage_paths}
    uncompressed_names = {name.removesuffix(".zstd") for name in storage_names}
    inventory.set_status(
        (path for path in paths if path.name.removesuffix(".zstd") in uncompressed_names), FileStatus.DUPLICATE
    )
    read_names = {METADATA_FILE_NAME, *(f"{name}-wal" for name in storage_names)}
    inventory.set_status([*bag.storage_paths, *(path for path in paths if path.name in read_names)], FileStatus.READ)
    return inventory


def _open_files(paths: list[Path], settings: Settings, rate_hz: float | None, split: str) -> Recording:
    """Open the photos and videos under `paths`, with one part for each group of file pairs."""
    for path in paths:
        path.stat()
    inventory = InputInventory(paths)
    scan = _scan_inputs(paths, inventory)
    parts: list[FileRecording] = [
        PhotoRecording(group, settings, rate_hz, scan.metadata_sources)
        if any(path and is_image(path) for path in group[0])
        else VideoRecording(group, settings, split, strict=paths[0].is_file())
        for group in scan.groups
    ]
    for part in parts:
        inventory.set_status(part.input_paths, FileStatus.READ)
        for path, reason in part.unreadable_reasons.items():
            inventory.set_status([path], reason)
    if not any(part.file_pairs for part in parts):
        causes = [describe_gap(vars(gap)) for gap in inventory.list_gaps()[:3]] or [_SUPPORTED_INPUTS_HINT]
        raise RecordingError(
            f"found no readable images or videos in {' and '.join(map(str, paths))}. {'; '.join(causes)}"
        )
    _raise_if(
        rate_hz and not any(isinstance(part, PhotoRecording) for part in parts),
        "--rate applies only to image files; a video has its own frame rate",
    )
    _set_root_directories(parts, scan.groups, paths)
    recording = parts[0] if len(parts) == 1 else ConcatenatedRecording(parts, settings)
    recording.inventory = inventory
    return recording


def _set_root_directories(parts: list[FileRecording], groups: list[list[FilePair]], input_paths: list[Path]) -> None:
    """Make the display names of `parts` relative to the input, wherever two directories may repeat a filename."""
    thermal_directories = {thermal.parent for group in groups for _, thermal in group[:1] if thermal}
    paired_directories = thermal_directories | {
        visible.parent for group in groups for visible, thermal in group if visible and thermal
    }
    directories = thermal_directories | {visible.parent for group in groups for visible, _ in group[:1] if visible}
    for part, ((visible, thermal), *_) in zip(parts, groups, strict=True):
        is_other_directory = not thermal and visible and visible.parent not in paired_directories
        if len(thermal_directories) > 1 or (is_other_directory and len(directories) > 1):
            part.root_directories = input_paths


def _scan_inputs(paths: list[Path], inventory: InputInventory) -> DirectoryScan:
    """Find the file pairs in one directory tree, one file, or a visible and a thermal file or directory."""
    scan, first, last = DirectoryScan(inventory), paths[0], paths[-1]
    _raise_if(
        len(paths) == 2 and first.samefile(last),
        f"{first} cannot be both the visible and the thermal input. {_SUPPORTED_INPUTS_HINT}",
    )
    if len(paths) == 1 and first.is_dir():
        scan.add_directory_tree(first)
    elif len(paths) == 1 and (is_image(first) or is_video(first)):
        scan.add_mixed_files(paths)
    elif len(paths) == 2 and first.is_dir() and last.is_dir():
        scan.add_camera_directories(first, last)
    elif len(paths) == 2 and (all(map(is_image, paths)) or all(map(is_video, paths))):
        scan.add_file_pair(first, last)
    else:
        raise RecordingError(f"unsupported input: {' and '.join(map(str, paths))}. {_SUPPORTED_INPUTS_HINT}")
    for visible_path, thermal_path in scan.groups[0][:1] if len(paths) == 2 and scan.groups else ():
        _raise_if(
            visible_path and thermal_path and is_swapped(visible_path, thermal_path),
            f"{visible_path} has thermal colours and {thermal_path} has visible ones; give the visible input first",
        )
    return scan


def _raise_if(condition: object, message: str) -> None:
    """Raise RecordingError with `message` if `condition` is truthy."""
    if condition:
        raise RecordingError(message)
