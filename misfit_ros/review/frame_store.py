"""Storage of every frame of a review at its original resolution, with the data that manual marks need."""

import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from misfit_ros.datasets import review_frames
from misfit_ros.frames import Array, Camera, CameraState, Frame, Pair, Size, get_image_size
from misfit_ros.geolocation.pose import get_capture_time
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.recordings.videos.writer import VideoWriter
from misfit_ros.review.image_store import write_jpeg
from misfit_ros.review.position_grid import build_position_grid
from misfit_ros.review.tables import format_time

FRAME_JPEG_QUALITY = 95
SEGMENT_RATE_HZ = 10
"""Nominal frame rate of the visible video segments, which the page uses only to seek to a frame."""
SIGNATURE_BYTES = 65536


class FrameStore(ExitStack):
    """A context manager that writes a review's frames/ directory.

    A visible JPEG photo is copied, and visible video is stored as short H.264 segments, which are far smaller than
    single images. Thermal images are tone-mapped JPEG files, which the trainer reads too.
    """

    def __init__(self, output_directory: Path, input_paths: Sequence[Path]) -> None:
        super().__init__()
        self.frame_count = 0
        self.sources_hash = hashlib.sha256()
        self._directory, self._input_paths = output_directory / review_frames.FRAMES_DIRECTORY_NAME, input_paths
        self._directory.mkdir(parents=True)
        self._sources_file = self.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))  # noqa: SIM115
        self._segment_stack = self.enter_context(ExitStack())
        self._segment: tuple[VideoWriter, str, Size] | None = None
        self._serialized_records: list[str] = []
        self._previous_thermal: dict[str, Any] | None = None
        self._video_sizes: dict[str, int] = {}

    def add_frame(self, pair: Pair, result: Result, video_s: float) -> dict[str, Any]:
        """Store the images of `result`, and return the frame's record. A camera without an image is None in it."""
        visible = thermal = None
        if pair.visible and result.visible_state is not CameraState.LOST:
            visible = self._describe_image(pair.visible, result) | self._store_visible(pair, result.visible)
        if pair.thermal and pair.is_thermal_repeat and self._previous_thermal:
            thermal = self._previous_thermal
        elif pair.thermal and result.thermal_state is not CameraState.LOST:
            thermal = self._describe_image(pair.thermal, result) | {"file": f"{self.frame_count}_thermal.jpg"}
            write_jpeg(self._directory / thermal["file"], result.thermal_grey, FRAME_JPEG_QUALITY)
        if pair.thermal:
            self._previous_thermal = thermal
        record = {
            "visible": visible,
            "thermal": thermal,
            "homography": _normalize_homography(result).tolist() if visible and thermal else None,
            "aligned": bool(visible and thermal and result.aligned),
            "time": format_time(get_capture_time(pair)),
            "video_s": round(video_s, 3),
            "detections": {hot_spot.track_id: normalize_boxes(result, hot_spot) for hot_spot in result.hot_spots},
        }
        sources = json.dumps([image and image["source"] for image in (visible, thermal)]) + "\n"
        self._sources_file.write(sources)
        self.sources_hash.update(sources.encode())
        self._serialized_records.append(json.dumps(record, separators=(",", ":")))
        self.frame_count += 1
        if len(self._serialized_records) == review_frames.FRAMES_PER_CHUNK:
            self._write_chunk()
        return record

    def write_index(self) -> None:
        """Write the last records and video segment, and the list of all source keys."""
        if self._serialized_records:
            self._write_chunk()
        self._sources_file.seek(0)
        review_frames.write_list_script(self._directory / review_frames.SOURCES_FILENAME, self._sources_file)

    def _write_chunk(self) -> None:
        path = self._directory / review_frames.get_chunk_filename(self.frame_count - 1)
        review_frames.write_list_script(path, self._serialized_records)
        self._segment_stack.close()
        self._serialized_records, self._segment = [], None

    def _describe_image(self, frame: Frame, result: Result) -> dict[str, Any]:
        image, state, projection, is_searched = (
            (result.visible, result.visible_state, result.visible_projection, result.visible_searched)
            if frame.camera is Camera.VISIBLE
            else (result.thermal_grey, result.thermal_state, result.projection, result.searched)
        )
        return {
            "source": self._build_source_key(frame),
            "name": replace_surrogates(frame.file),
            "file_time_s": frame.capture.file_time_s,
            "size": get_image_size(image),
            "searched": is_searched,
            # A frozen image was taken from an earlier pose.
            "grid": build_position_grid(projection) if projection and state is not CameraState.FROZEN else None,
        }

    def _store_visible(self, pair: Pair, image: Array) -> dict[str, Any]:
        """Store the pair's visible `image`, and return its `file`, with its `seek_s` if that is a video segment."""
        assert pair.visible
        path, filename = pair.visible.path, f"{self.frame_count}_visible.jpg"
        is_embedded = bool(pair.thermal and pair.thermal.path == path)
        if path and path.suffix.lower() in (".jpg", ".jpeg") and not is_embedded:
            shutil.copyfile(path, self._directory / filename)
        elif path or pair.is_still_photo:
            write_jpeg(self._directory / filename, image, FRAME_JPEG_QUALITY)
        else:
            if not self._segment or self._segment[2] != get_image_size(image):
                self._segment_stack.close()
                filename = f"{self.frame_count}_visible.mp4"
                writer = self._segment_stack.enter_context(VideoWriter(self._directory / filename, SEGMENT_RATE_HZ))
                self._segment = writer, filename, get_image_size(image)
            time_s = self._segment[0].write(image)
            return {"file": self._segment[1], "seek_s": round(time_s + 0.5 / SEGMENT_RATE_HZ, 3)}
        return {"file": filename}

    def _build_source_key(self, frame: Frame) -> str:
        """Return a key that identifies `frame` in every run, whatever the settings and the input directory.

        Every card has the same file names, so the key ends with a signature: a checksum of a photo's start, a video's
        size, or a bag message's stamp.
        """
        name = PurePosixPath(frame.file).name
        if frame.path:
            with frame.path.open("rb") as file:
                signature = zlib.crc32(file.read(SIGNATURE_BYTES))
        elif frame.capture.file_time_s is not None:
            if frame.file not in self._video_sizes:
                self._video_sizes[frame.file] = _find_file_size(frame.file, self._input_paths)
            signature = self._video_sizes[frame.file]
        else:
            return f"{frame.camera.value}:{replace_surrogates(frame.file)}:{frame.stamp_ns or frame.arrival_ns}"
        return f"{frame.camera.value}:{replace_surrogates(name)}:{frame.index}:{signature:x}"


def normalize_boxes(result: Result, hot_spot: HotSpot) -> dict[str, list[float]]:
    """Return the hot spot's (centre x, centre y, width, height) in each camera that sees it, in image sizes."""
    visible_size = hot_spot.right - hot_spot.left, hot_spot.bottom - hot_spot.top
    boxes = {}
    for camera, state, image, x, y, size in (
        ("visible", result.visible_state, result.visible, hot_spot.x, hot_spot.y, visible_size),
        ("thermal", result.thermal_state, result.thermal_grey, hot_spot.thermal_x, hot_spot.thermal_y,
         hot_spot.thermal_size),
    ):  # fmt: skip
        box = np.divide([x + 0.5, y + 0.5, *size], get_image_size(image) * 2)
        is_detecting_camera = (hot_spot.sensor == "visible") == (camera == "visible")
        if is_detecting_camera or (state is CameraState.LIVE and 0 <= min(box[:2]) <= max(box[:2]) < 1):
            boxes[camera] = box.round(5).tolist()
    return boxes


def replace_surrogates(name: str) -> str:
    """Replace lone surrogates with "?", since a file name that is not valid Unicode cannot be written as UTF-8."""
    return name.encode(errors="replace").decode()


def _normalize_homography(result: Result) -> Array:
    """Return the homography from the visible to the thermal image, for coordinates from 0 to 1 in each."""
    visible_to_pixels, thermal_to_pixels = (
        np.array([(width, 0, -0.5), (0, height, -0.5), (0, 0, 1)])
        for width, height in (result.alignment.visible_size, result.alignment.thermal_size)
    )
    return np.asarray(np.linalg.solve(thermal_to_pixels, result.alignment.homography @ visible_to_pixels).round(6))


def _find_file_size(name: str, input_paths: Sequence[Path]) -> int:
    """Return the size of the shallowest input file whose path ends with `name`, or 0 if there is none."""
    suffix_parts = PurePosixPath(name).parts
    paths = (path for root in input_paths for path in (root.rglob("*") if root.is_dir() else [root]))
    matches = [path for path in paths if path.absolute().parts[-len(suffix_parts) :] == suffix_parts and path.is_file()]
    return min(matches, key=lambda path: (len(path.parts), path)).stat().st_size if matches else 0
