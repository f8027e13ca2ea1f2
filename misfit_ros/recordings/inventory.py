"""The inventory of an input: every file under it, and either that it is read or the reason why it is not."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path

from misfit_ros.coverage import CoverageGap
from misfit_ros.errors import RecordingError
from misfit_ros.imaging.codecs import JPEG_MAGIC
from misfit_ros.recordings.bags.reader import STORAGE_SUFFIXES
from misfit_ros.recordings.filename_matching import make_natural_sort_key
from misfit_ros.recordings.photos.image_file import is_image
from misfit_ros.recordings.videos.reader import is_video

MAX_DIRECTORY_COUNT = 5000
_SIDECAR_SUFFIXES = (".txt", ".md", ".srt", ".xml", ".json", ".yaml", ".yml", ".csv", ".log", ".ini", ".db", ".mrk",
                     ".nav", ".obs", ".rtk", ".thm", ".scr", ".idx", ".ass", ".xmp", ".gpx", ".kml", ".kmz",
                     ".geojson", ".ulg", ".tlog", ".db3-wal", ".db3-shm")  # fmt: skip
"""Suffixes of labels, logs, thumbnails and GNSS data."""
_GENERIC_SUFFIXES = ("", ".bin", ".dat")
"""Suffixes of logs and of unfinished or recovered media files, which only the content distinguishes."""
_ALTERNATE_SUFFIXES = (".lrf", ".lrv", ".dng")
"""Suffixes of the proxy video or raw photo that a camera saves beside a file of the same stem."""
_REVIEW_FILE_NAMES = {"searched.json", "index.html"}


class FileStatus(str, Enum):
    """How a file under the input is used. The values appear in searched.json and in `misfit inspect`."""

    READ = "read"
    SIDECAR = "these files hold no images to search"
    DUPLICATE = "these files are copies of images that are read"
    HIDDEN = "these files and directories are hidden"
    REVIEW_OUTPUT = "these directories are the output of a review"
    UNSUPPORTED = "these files are of a kind that cannot be read"
    UNIDENTIFIED = "these files are outside visible/ and thermal/, and nothing identifies their camera"
    BESIDE_BAG = "these photos and videos are beside a bag; give a directory that has them and no bag"
    OTHER_BAG = "these files belong to a separate bag; give each bag as its own input"
    LINKED_DIRECTORY = "these directories are symbolic links; give each as its own input"
    INACCESSIBLE = "these files and directories cannot be opened"


_LOSSLESS_STATUSES = frozenset(
    (FileStatus.READ, FileStatus.SIDECAR, FileStatus.DUPLICATE, FileStatus.HIDDEN, FileStatus.REVIEW_OUTPUT)
)


class InputInventory:
    """Every file under the input paths, each with exactly one status.

    A file that no reader claims gets a status from its type, so a reader cannot omit a file from the report. A
    directory that is not entered is one entry.
    """

    def __init__(self, input_paths: Sequence[Path] = (), media_status: FileStatus = FileStatus.UNIDENTIFIED) -> None:
        """List `input_paths` recursively. `media_status` is the status of a photo or video that no reader claims."""
        self.files_by_directory: dict[Path, list[Path]] = {}
        """The regular files that a reader may claim, in natural order, with each directory before its children."""
        self._input_paths, self._media_status = input_paths, media_status
        self._statuses: dict[Path, FileStatus | str] = {}
        for path in input_paths:
            if path.is_dir():
                self._add_directory_tree(path)
            else:
                self.files_by_directory.setdefault(path.parent, []).append(path)

    def set_status(self, paths: Iterable[Path], status: FileStatus | str) -> None:
        """Set the status of `paths`. A `status` that is not a FileStatus is the reason why they cannot be read."""
        self._statuses.update(dict.fromkeys(paths, status))

    def get_report(self) -> dict[str, list[str]]:
        """Return the names of all entries, keyed by "read" or by the reason why they are not read."""
        return {getattr(status, "value", status): names for status, names in self._group_names().items()}

    def list_gaps(self) -> list[CoverageGap]:
        """Return the entries that are not read and may hold images of other ground, as one gap per reason."""
        return [
            CoverageGap(reason, files=names)
            for reason, names in self.get_report().items()
            if reason not in _LOSSLESS_STATUSES
        ]

    def count_entries(self) -> tuple[int, int, int]:
        """Count the entries that are read, that are in a gap, and that hold nothing else to search."""
        report = self.get_report()
        read_count = len(report.get(FileStatus.READ, ()))
        gap_count = sum(len(names) for reason, names in report.items() if reason not in _LOSSLESS_STATUSES)
        return read_count, gap_count, sum(map(len, report.values())) - read_count - gap_count

    def _add_directory_tree(self, root_directory: Path) -> None:
        """Add every entry under `root_directory`. Raises OSError if `root_directory` itself cannot be listed."""
        pending_directories = [root_directory]
        while pending_directories:
            directory = pending_directories.pop()
            if len(self.files_by_directory) >= MAX_DIRECTORY_COUNT:
                raise RecordingError(
                    f"{root_directory} contains more than {MAX_DIRECTORY_COUNT} directories; "
                    "specify the directory of one flight"
                )
            try:
                entries = sorted(
                    os.scandir(directory), key=lambda entry: (make_natural_sort_key(entry.name), entry.name)
                )
            except OSError:
                if directory == root_directory:
                    raise
                self._statuses[directory] = FileStatus.INACCESSIBLE
                continue
            if directory != root_directory and {entry.name for entry in entries} >= _REVIEW_FILE_NAMES:
                self._statuses[directory] = FileStatus.REVIEW_OUTPUT
                continue
            files = self.files_by_directory.setdefault(directory, [])
            subdirectories: list[Path] = []
            for entry in entries:
                path = directory / entry.name
                if status := _get_entry_status(entry):
                    self._statuses[path] = status
                else:
                    (subdirectories if entry.is_dir() else files).append(path)
            pending_directories += reversed(subdirectories)

    def _group_names(self) -> dict[FileStatus | str, list[str]]:
        """Return the entries' names by status. A name is relative to the inputs' common directory."""
        statuses = dict(self._statuses)
        for paths in self.files_by_directory.values():
            if unclaimed_paths := [path for path in paths if path not in statuses]:
                read_stems = {path.stem.casefold() for path in paths if statuses.get(path) is FileStatus.READ}
                statuses |= {path: self._infer_status(path, read_stems) for path in unclaimed_paths}
        directories = [(path if path.is_dir() else path.parent).absolute() for path in self._input_paths]
        prefix = os.path.commonpath(directories).rstrip(os.sep) + os.sep if directories else ""
        names: dict[FileStatus | str, list[str]] = {}
        for path, status in statuses.items():
            names.setdefault(status, []).append(str(path.absolute()).removeprefix(prefix))
        return names

    def _infer_status(self, path: Path, read_stems: set[str]) -> FileStatus:
        """Return the status of an unclaimed file. `read_stems` are those of the files read in its directory."""
        suffix = path.suffix.lower()
        if is_image(path) or is_video(path):
            return self._media_status
        if suffix in STORAGE_SUFFIXES:
            return FileStatus.OTHER_BAG
        if suffix in _ALTERNATE_SUFFIXES and path.stem.casefold() in read_stems:
            return FileStatus.DUPLICATE
        is_sidecar = suffix in _SIDECAR_SUFFIXES or (suffix in _GENERIC_SUFFIXES and not _has_media_signature(path))
        return FileStatus.SIDECAR if is_sidecar else FileStatus.UNSUPPORTED


def _get_entry_status(entry: os.DirEntry[str]) -> FileStatus | None:
    """Return the status of a directory entry that is neither a file to read nor a directory to enter, or else None.

    A symbolic link to a directory could form a cycle, so it is entered only as visible/ or thermal/ outside itself.
    """
    if entry.name.startswith("."):
        return FileStatus.HIDDEN
    with suppress(OSError):
        if entry.is_dir() and entry.is_symlink():
            path = Path(entry.path)
            is_cycle = any(path.samefile(ancestor) for ancestor in path.absolute().parents)
            return (
                None if entry.name.lower() in ("visible", "thermal") and not is_cycle else FileStatus.LINKED_DIRECTORY
            )
        if entry.is_dir() or entry.is_file():
            return None
    return FileStatus.INACCESSIBLE


def _has_media_signature(path: Path) -> bool:
    """Return whether the file begins like a JPEG, PNG, TIFF or MP4 file, or cannot be opened to check."""
    try:
        with path.open("rb") as file:
            header = file.read(8)
    except OSError:
        return True
    return header.startswith((JPEG_MAGIC, b"\x89PNG", b"II*\0", b"MM\0*")) or header[4:] in (b"ftyp", b"mdat")
