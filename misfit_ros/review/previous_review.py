"""Migration of version 1 marks, which name only the track IDs of their review, to source frames and boxes."""

import json
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from misfit_ros.datasets import review_frames
from misfit_ros.errors import RecordingError
from misfit_ros.frames import Array, Pair

MIN_CORRELATION = 0.8
"""Normalised cross-correlation above which two thermal images of the same name are the same frame."""
_ANCHORS_FILENAME = "version_1_tracks.json"
_THUMBNAIL_SIZE = 80, 64


class PreviousReview:
    """Finds the frames of an earlier review's tracks among the frames of a new run.

    `anchors` maps a version 1 review's ID, and then a track ID, to the `source`, `camera` and `box` of a mark.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.anchors: dict[str, dict[str, Any]] = {}
        self._tracks_by_frame: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
        if not directory:
            return
        self._frames_directory = directory / review_frames.FRAMES_DIRECTORY_NAME
        try:
            if review_frames.is_version_1_review(directory):
                self._review_id = review_frames.read_review_id(directory)
                self._read_tracks(directory / "index.html")
            elif (self._frames_directory / _ANCHORS_FILENAME).is_file():
                self.anchors = json.loads((self._frames_directory / _ANCHORS_FILENAME).read_bytes())
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise RecordingError(
                f"cannot read the earlier review in {directory} ({error}); move it away to continue without its marks"
            ) from error

    def match_frame(self, pair: Pair, thermal_grey: Array, thermal_source: str) -> None:
        """Add an anchor for each earlier track whose best frame is the thermal frame of `pair`."""
        if not (self._tracks_by_frame and pair.thermal):
            return
        time_s = pair.thermal.capture.file_time_s
        key = _build_frame_key(pair.thermal.file, time_s, pair.reference_frame.stamp_ns / 1e9)
        for track in self._tracks_by_frame.get(key, ()):
            if _is_same_image(self._frames_directory / f"{track['frame']}_thermal.jpg", thermal_grey):
                anchor = {"source": thermal_source, "camera": "thermal", "box": track["boxes"][1]}
                self.anchors.setdefault(self._review_id, {})[str(track["track_id"])] = anchor

    def write_anchors(self, output_directory: Path) -> None:
        """Store `anchors`, so that they outlast the earlier review if this one is replaced too."""
        if self.anchors:
            path = output_directory / review_frames.FRAMES_DIRECTORY_NAME / _ANCHORS_FILENAME
            path.write_text(json.dumps(self.anchors))

    def _read_tracks(self, page_path: Path) -> None:
        """Read the tracks from a version 1 page, which has one target's JSON on each line of its `targets` array."""
        targets_text = page_path.read_text("utf-8").split("const targets = [")[1].split("\n];")[0]
        for target in json.loads(f"[{targets_text.rstrip(',')}]"):
            for track in target["tracks"]:
                key = _build_frame_key(track["source"], track["file_time_s"], track["stamp_s"])
                self._tracks_by_frame[key].append({name: track[name] for name in ("track_id", "frame", "boxes")})


def _build_frame_key(source: str, file_time_s: float | None, stamp_s: float) -> tuple[str, int]:
    """Return a frame's file or topic name, and its time in milliseconds within a video or bag; 0 for a photo."""
    path = PurePosixPath(source)
    if not path.suffix:
        return source, round(1000 * round(stamp_s, 3))
    return path.name, round(1000 * (file_time_s or 0))


def _is_same_image(path: Path, thermal_grey: Array) -> bool:
    """Return whether the image file `path` shows `thermal_grey`, in any tone mapping and polarity."""
    if not path.is_file() or (image := cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)) is None:
        return False
    first, second = (cv2.resize(each, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for each in (image, thermal_grey))
    return bool(abs(cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED)[0, 0]) > MIN_CORRELATION)
