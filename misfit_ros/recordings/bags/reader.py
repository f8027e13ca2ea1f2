"""Reading a bag: a directory of storage files, with or without metadata.yaml, or a single storage file."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import yaml

from misfit_ros.errors import RecordingError
from misfit_ros.imaging.codecs import ZSTD_MAGIC, zstd
from misfit_ros.imaging.limits import MAX_IMAGE_BYTES
from misfit_ros.recordings.bags.messages import BagMessage, BagTopic
from misfit_ros.recordings.bags.staging import StagedStorage, is_zstd_compressed
from misfit_ros.recordings.bags.storage import STORAGE_MAGIC_BYTES, read_magic_bytes
from misfit_ros.recordings.filename_matching import list_files, make_natural_sort_key

log = logging.getLogger(__name__)

METADATA_FILE_NAME = "metadata.yaml"
STORAGE_SUFFIXES = (".db3", ".mcap", ".bag", ".active", ".zstd")


@dataclass(frozen=True)
class _BagMetadata:
    """The file names and message counts in metadata.yaml.

    They serve only to avoid decompression and to detect missing data. The storage files are authoritative.
    """

    file_names: list[str] = field(default_factory=list)
    message_counts: Counter[BagTopic] = field(default_factory=Counter)


class BagReader:
    """Reads a ROS 1 or ROS 2 bag, recovering the readable part if it is truncated or corrupt.

    `path` is a bag directory, its metadata.yaml or one storage file. Raises RecordingError if it is unreadable, is not
    a bag or contains several recordings.
    """

    def __init__(self, path: Path) -> None:
        self.path = path = Path(path)
        self.loss_reports: list[str] = []
        """Descriptions of the missing or corrupt data detected so far. Each is also logged once."""
        self._cached_storage: StagedStorage | None = None
        with self._translate_os_errors():
            bag_directory = path.parent if path.name == METADATA_FILE_NAME else path
            self.storage_paths = find_storage_files(path)
            self._metadata = _read_metadata(bag_directory / METADATA_FILE_NAME)
        listed_prefixes = set(map(_get_recording_prefix, self._metadata.file_names))
        self.storage_paths = [
            storage_path
            for storage_path in self.storage_paths
            if _get_recording_prefix(storage_path.name) in listed_prefixes
        ] or self.storage_paths
        if not self.storage_paths:
            raise RecordingError(f"{path} is not a bag: it has no sqlite3, MCAP or ROS 1 data")
        if len({_get_recording_prefix(storage_path.name) for storage_path in self.storage_paths} - listed_prefixes) > 1:
            raise RecordingError(f"{path} contains several recordings; specify one, such as {self.storage_paths[0]}")
        existing_names = {storage_path.name.removesuffix(".zstd") for storage_path in self.storage_paths}
        for name in self._metadata.file_names:
            if name.removesuffix(".zstd") not in existing_names:
                self._report_loss(f"{bag_directory / name} is listed in {METADATA_FILE_NAME} but missing")

    @cached_property
    def message_counts(self) -> dict[BagTopic, int]:
        """The number of messages per topic, taken from metadata.yaml if counting would require decompression."""
        counts: Counter[BagTopic] = Counter()
        with self._translate_os_errors():
            if self._metadata.file_names == [storage_path.name for storage_path in self.storage_paths] and any(
                map(is_zstd_compressed, self.storage_paths)
            ):
                return dict(self._metadata.message_counts)
            for storage_path in self.storage_paths:
                staged = self._stage_storage(storage_path)
                counts.update(staged.storage.count_messages() if staged.storage else {})
        return dict(counts)

    def get_metadata_count(self, topic_name: str) -> int:
        """Return the message count that metadata.yaml lists for `topic_name`, or 0 if it lists none."""
        return sum(count for topic, count in self._metadata.message_counts.items() if topic.name == topic_name)

    def read_messages(self, topic_names: Collection[str] | None = None) -> Iterator[BagMessage]:
        """Yield the messages on `topic_names` (default: all topics) in recording order.

        Reports a loss at the end if fewer messages were read than metadata.yaml lists.
        """
        topic_names = {topic.name for topic in self.message_counts} if topic_names is None else topic_names
        read_count = 0
        with self._translate_os_errors():
            for storage_path in self.storage_paths:
                staged = self._stage_storage(storage_path)
                for message in staged.storage.read_messages(topic_names) if staged.storage else ():
                    read_count += 1
                    yield _decompress_message(message)
        expected_count = sum(map(self.get_metadata_count, topic_names))
        if read_count < expected_count:
            self._report_loss(
                f"{self.path} gave {read_count} of the {expected_count} messages "
                f"that {METADATA_FILE_NAME} lists for these topics"
            )

    def _stage_storage(self, storage_path: Path) -> StagedStorage:
        """Open a storage file, caching the most recent one so that a single-file bag is decompressed only once."""
        staged = self._cached_storage
        if staged is None or staged.source_path != storage_path:
            # Capturing `self` would create a reference cycle that keeps the temporary copy on disk.
            loss_reports = self.loss_reports
            staged = self._cached_storage = StagedStorage(
                storage_path, lambda description: _record_loss(loss_reports, f"{storage_path} {description}")
            )
        return staged

    def _report_loss(self, description: str) -> None:
        _record_loss(self.loss_reports, description)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        """Re-raise an OSError in the block as a RecordingError that names the file."""
        try:
            yield
        except OSError as error:
            raise RecordingError(f"cannot read {error.filename or self.path}: {error.strerror}") from error


def find_storage_files(path: Path) -> list[Path]:
    """Return the storage files of the bag at `path` in natural sort order, or an empty list if it is not a bag."""
    if path.is_file() and path.name != METADATA_FILE_NAME:
        return [path] if read_magic_bytes(path).startswith((*STORAGE_MAGIC_BYTES, ZSTD_MAGIC)) else []
    paths_by_name = {
        storage_path.name: storage_path
        for storage_path in list_files(path.parent if path.name == METADATA_FILE_NAME else path)
    }
    # A file can exist in both forms. `ros2 bag play` leaves a decompressed copy beside each compressed file. An
    # interrupted recorder leaves an incomplete compressed copy, and no metadata.yaml.
    prefer_uncompressed = METADATA_FILE_NAME not in paths_by_name
    for name in [
        name for name in paths_by_name if name.endswith(".zstd") and name.removesuffix(".zstd") in paths_by_name
    ]:
        del paths_by_name[name if prefer_uncompressed else name.removesuffix(".zstd")]
    return sorted(
        (storage_path for storage_path in paths_by_name.values() if storage_path.suffix.lower() in STORAGE_SUFFIXES),
        key=lambda storage_path: make_natural_sort_key(storage_path.name),
    )


def _get_recording_prefix(file_name: str) -> str:
    """Strip the digits and suffixes from `file_name`, leaving the part that a recording's split files share."""
    return re.sub(r"\d|\..*", "", file_name)


def _record_loss(loss_reports: list[str], description: str) -> None:
    """Append `description` to `loss_reports` and log it, unless it is already listed."""
    if description not in loss_reports:
        loss_reports.append(description)
        log.warning(description)


def _read_metadata(path: Path) -> _BagMetadata:
    """Parse metadata.yaml, returning empty metadata if the file is missing or malformed."""
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        information = yaml.safe_load(path.read_bytes())["rosbag2_bagfile_information"]
        counts: Counter[BagTopic] = Counter()
        for entry in information["topics_with_message_count"]:
            topic = entry["topic_metadata"]
            counts[BagTopic(topic["name"], topic["type"], topic["serialization_format"])] += int(entry["message_count"])
        return _BagMetadata([Path(name).name for name in information["relative_file_paths"]], counts)
    return _BagMetadata()


def _decompress_message(message: BagMessage) -> BagMessage:
    """Undo per-message zstd compression. CDR starts with a zero byte, so it never matches the zstd magic number."""
    if message.topic.serialization == "cdr" and message.data.startswith(ZSTD_MAGIC):
        with suppress(zstd.ZstdError):  # deserialize() reports the corruption later
            return replace(message, data=zstd.ZstdDecompressor().decompress(message.data, MAX_IMAGE_BYTES))
    return message
