"""Writing bags that are compatible with ROS 2 Humble and later."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Final

import numpy as np
from rosbags.interfaces import Connection
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.rosbag2.storage_sqlite3 import Sqlite3Writer

from misfit_ros.errors import OutputError
from misfit_ros.frames import Array, Camera, Frame, Size, get_image_size
from misfit_ros.imaging.encodings import get_ros_encoding
from misfit_ros.imaging.video_packets import COMPRESSED_IMAGE_TYPE, IMAGE_TYPE
from misfit_ros.recordings.bags.messages import create_stamped_message, load_typestore, serialize_message
from misfit_ros.recordings.bags.telemetry import TelemetryEncoder

DEFAULT_IMAGE_TOPICS = {Camera.VISIBLE: "/camera/image", Camera.THERMAL: "/thermal/image"}
STORAGE_BY_SUFFIX = {".db3": "sqlite3", ".mcap": "mcap"}
_MAX_HUMBLE_FORMAT_VERSION: Final = 8


class _Sqlite3Writer(Sqlite3Writer):
    """A rosbags SQLite writer that opens the database by path.

    The base class inserts the path into a URI without escaping, so `#`, `?` or `%` would select a different file.
    """

    def __init__(self, path: Path, compression: CompressionMode) -> None:
        self.path = path / f"{path.name}.db3"
        self.conn = sqlite3.connect(self.path, check_same_thread=False)
        self.conn.executescript(f"PRAGMA page_size = 32768; PRAGMA journal_mode = MEMORY; {self.SQLITE_SCHEMA}")
        self.cursor = self.conn.cursor()


class BagWriter:
    """Context manager that writes a bag directory at `path`, or a single file if `path` ends in .db3 or .mcap.

    `storage` is `sqlite3` (the default) or `mcap`. SQLite errors are re-raised as OSError.
    """

    def __init__(self, path: Path, storage: str | None = None) -> None:
        self._path = path
        suffix_storage = STORAGE_BY_SUFFIX.get(path.suffix.lower())
        if suffix_storage and storage and storage != suffix_storage:
            raise OutputError(f"{path.name} has a suffix that conflicts with --storage {storage}; change one of them")
        self._bag_directory = path.with_name(f".{path.name}.parts") / path.stem if suffix_storage else path
        plugin = StoragePlugin[(suffix_storage or storage or "sqlite3").upper()]
        self._writer = Writer(self._bag_directory, version=_MAX_HUMBLE_FORMAT_VERSION, storage_plugin=plugin)
        self._writer.STORAGE_PLUGINS = {**Writer.STORAGE_PLUGINS, StoragePlugin.SQLITE3: _Sqlite3Writer}
        if plugin is StoragePlugin.MCAP:
            self._writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        self._connections: dict[str, Connection] = {}
        self._telemetry_encoder = TelemetryEncoder()

    def __enter__(self) -> "BagWriter":
        try:
            self._writer.open()
        except sqlite3.Error as error:
            raise OSError(str(error)) from error
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finalize_bag()
        except sqlite3.Error as finalize_error:
            error = finalize_error
        finally:
            with suppress(OSError, sqlite3.Error):
                self._writer.abort()
        if isinstance(error, sqlite3.Error):
            raise OSError(str(error)) from error

    def write_frame(self, frame: Frame) -> None:
        """Write a frame as a raw Image, with its capture metadata, on the node's input topics."""
        self.write_capture(frame, get_image_size(image := frame.load()))
        self.write_image(DEFAULT_IMAGE_TOPICS[frame.camera], image, frame)

    def write_image(self, topic: str, image: Array, source_frame: Frame) -> None:
        """Write an RGB or single-channel `image` as an Image, with the header and arrival time of `source_frame`."""
        height, width = image.shape[:2]
        data = np.ascontiguousarray(image).reshape(-1).view(np.uint8)
        self._write_stamped_message(
            topic, IMAGE_TYPE, source_frame, height, width, get_ros_encoding(image), 0, data.size // height, data
        )

    def write_compressed_image(self, topic: str, format: str, data: bytes, source_frame: Frame) -> None:
        """Write encoded `data` as a CompressedImage, with the header and arrival time of `source_frame`."""
        self._write_stamped_message(topic, COMPRESSED_IMAGE_TYPE, source_frame, format, np.frombuffer(data, np.uint8))

    def write_capture(self, frame: Frame, image_size: Size) -> None:
        """Write the frame's CameraInfo, position fix and pose, where known, on the node's input topics."""
        for topic, message in self._telemetry_encoder.encode_capture(frame, image_size):
            self._write_message(f"/{topic}", message, frame)

    def _write_stamped_message(self, topic: str, message_type: str, source_frame: Frame, *fields: Any) -> None:
        self._write_message(
            topic,
            create_stamped_message(message_type, source_frame.stamp_ns, source_frame.frame_id, *fields),
            source_frame,
        )

    def _write_message(self, topic: str, message: Any, source_frame: Frame) -> None:
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(
                topic, message.__msgtype__, typestore=load_typestore()
            )
        self._writer.write(self._connections[topic], source_frame.arrival_ns, serialize_message(message))

    def _finalize_bag(self) -> None:
        """Close the bag. For single-file output, move the storage file to `path` and remove the bag directory."""
        assert self._writer.storage
        storage_path = self._writer.storage.path
        self._writer.close()
        if self._bag_directory != self._path:
            storage_path.rename(self._path)
            self._writer.metapath.unlink()
            self._bag_directory.rmdir()
            self._bag_directory.parent.rmdir()


def write_bag(frames: Iterable[Frame], path: Path, storage: str | None = None) -> None:
    """Write `frames` as raw images to a new bag at `path`. See `BagWriter` for `path` and `storage`."""
    with BagWriter(path, storage) as writer:
        for frame in frames:
            writer.write_frame(frame)
