"""The visible search stage: it schedules the colour detector by time and image motion, and tracks its detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.alignment.geometry import transform_points
from misfit_ros.detection import get_score_threshold
from misfit_ros.detection.colour_detector import ColourDetector
from misfit_ros.detection.size_gate import demote_oversized_detections, select_clothing_sizes
from misfit_ros.frames import SECOND_NS, Array, CameraState, Size, get_image_size
from misfit_ros.geolocation import CameraProjection
from misfit_ros.imaging.motion import MotionEstimator
from misfit_ros.imaging.resizing import resize_image
from misfit_ros.preprocessing.preprocessor import PreprocessedPair
from misfit_ros.tracking.track import TrackSnapshot
from misfit_ros.tracking.tracker import CONTINUATION_SCORE_RATIO, Tracker

SEARCH_INTERVAL_S, UNKNOWN_MOTION_INTERVAL_S = 1 / 3, 0.1
"""The time after which a video frame is searched, if the image motion since the last search is known and if not."""
MAX_DISPLACEMENT_FRACTION = 1 / 8
"""The image motion, as a fraction of the image's shorter side, after which a video frame is searched sooner."""
MAX_CONFIRMATION_FRACTION = 1 / 4
"""The image motion between two searches beyond which a second detection cannot be expected."""
UNCONFIRMED_SCORE = 0.8
"""The score at which one detection in video is reported. A lower one is reported at its second detection."""
TRACKING_SIDE_PX = 800
"""The maximum side of the subsampled image in which tracks are kept, because the tracker's gates are in pixels."""


@dataclass(frozen=True)
class VisibleTracks:
    """The visible search's output for one pair. Boxes are in visible pixels, and ids are private to the search."""

    is_searched: bool = False
    """Whether the detector ran on this image, or on a recent one that shows nearly the same ground."""
    reported: Sequence[TrackSnapshot] = ()
    osd_track_ids: tuple[int, ...] = ()
    motion: Array | None = None
    """3 x 3 transform from the previous visible image's pixels to this one's, if it is known."""


class VisibleSearch:
    """Searches every still photo, and enough video frames for each piece of ground to be examined several times."""

    def __init__(self) -> None:
        self._detector, self._tracker, self._motion_estimator = ColourDetector(), Tracker(), MotionEstimator()
        self._image_size: Size = (0, 0)
        self._stride = 1
        """The number of visible pixels along one pixel of the tracker."""
        self.restart()

    def restart(self) -> None:
        """Mark the next image as discontinuous, so that it is searched. The flight's colour statistics are kept."""
        self._tracker.restart(has_visible=True)
        self._motion_estimator.reset()
        self._search_ns: int | None = None
        self._reported: Sequence[TrackSnapshot] = ()
        """The tracks of the last search, in the tracker's pixels."""
        self._motion: Array = np.eye(3)
        """The transform of visible pixels since the last search, without any frame whose motion is unknown."""
        self._is_motion_known = False
        self._thermal_motion: Array | None = None
        """The transform of thermal pixels since the last visible image, if it is known."""

    def update(
        self, frames: PreprocessedPair, alignment: Alignment, projection: CameraProjection | None, *, search: bool
    ) -> VisibleTracks:
        """Advance to the next pair, and run the detector if that is due and `search` allows it.

        `projection` maps visible pixels to the ground. Between searches, the tracks move with the image.
        """
        pair, thermal = frames.pair, frames.thermal
        if pair.thermal and not pair.is_thermal_repeat and self._thermal_motion is not None:
            is_known = thermal.state is CameraState.LIVE and thermal.motion is not None
            self._thermal_motion = thermal.motion @ self._thermal_motion if is_known else None
        if frames.visible_state is not CameraState.LIVE or (self._search_ns is None and not search):
            return VisibleTracks()
        if (size := get_image_size(frames.visible)) != self._image_size:
            self._image_size, self._stride = size, math.ceil(max(size) / TRACKING_SIDE_PX)
            self.restart()
        motion = None if pair.is_still_photo else self._estimate_motion(frames, alignment)
        self._is_motion_known &= motion is not None
        self._motion = self._motion if motion is None else motion @ self._motion
        osd_track_ids: tuple[int, ...] = ()
        if self._is_search_due(pair.stamp_ns):
            if not search:
                return VisibleTracks(motion=motion)
            osd_track_ids = self._search_image(frames, projection)
        return VisibleTracks(True, self._to_visible_pixels(self._reported), osd_track_ids, motion)

    def get_recent_tracks(self, stamp_ns: int, period_s: float) -> list[TrackSnapshot]:
        """Return the tracks that were detected at most `period_s` before `stamp_ns`, in visible pixels."""
        return self._to_visible_pixels(self._tracker.get_recent_tracks(stamp_ns, period_s))

    def _estimate_motion(self, frames: PreprocessedPair, alignment: Alignment) -> Array | None:
        """Return the transform from the previous visible image's pixels, reusing an earlier stage's if possible."""
        motion, thermal_motion, self._thermal_motion = frames.visible_motion, self._thermal_motion, np.eye(3)
        is_simultaneous = frames.are_both_live and not frames.pair.skew_ns
        if motion is None and thermal_motion is not None and is_simultaneous and alignment.locked:
            homography = alignment.homography
            motion = cv2.invert(homography)[1] @ thermal_motion @ homography
        if motion is None:
            return self._motion_estimator.estimate_motion(frames.visible)
        self._motion_estimator.reset()
        return motion

    def _is_search_due(self, stamp_ns: int) -> bool:
        interval_s = SEARCH_INTERVAL_S if self._is_motion_known else UNKNOWN_MOTION_INTERVAL_S
        return (
            self._search_ns is None
            or round((stamp_ns - self._search_ns) / SECOND_NS, 3) >= round(interval_s, 3)
            or self._compute_displacement_fraction() >= MAX_DISPLACEMENT_FRACTION
        )

    def _compute_displacement_fraction(self) -> float:
        """Return the largest motion of an image corner since the last search, over the image's shorter side."""
        corners = np.array([(0.0, 0), (0, 1), (1, 0), (1, 1)]) * self._image_size
        return float(np.abs(transform_points(self._motion, corners) - corners).max() / min(self._image_size))

    def _search_image(self, frames: PreprocessedPair, projection: CameraProjection | None) -> tuple[int, ...]:
        """Run the detector and the tracker on the visible image, and return the ids of new OSD tracks."""
        visible, stamp_ns, stride = frames.visible, frames.pair.stamp_ns, self._stride
        threshold = get_score_threshold(frames.settings.hot_spots.sensitivity)
        detections = self._detector.detect_clothing(
            visible, CONTINUATION_SCORE_RATIO * threshold, frames.settings.hot_spots.colours
        )
        if projection and (detections.scores >= threshold).any():
            min_sizes_m, max_sizes_m = projection.compute_pixel_sizes_m(detections.centres)
            keep_mask = select_clothing_sizes(detections, max_sizes_m)
            detections = demote_oversized_detections(detections[keep_mask], min_sizes_m[keep_mask], threshold)
        grey = visible[::stride, ::stride, 1]
        if frames.pair.is_still_photo:  # photos are matched by features, which subsampling would alias
            grey = cv2.cvtColor(resize_image(visible, get_image_size(grey)), cv2.COLOR_RGB2GRAY)
        scaling = np.diag([stride, stride, 1.0])
        self._tracker.add_camera_motion(cv2.invert(scaling)[1] @ self._motion @ scaling)
        detections = replace(detections, centres=detections.centres / stride, sizes=detections.sizes / stride)
        tracks = self._tracker.update(detections, grey, stamp_ns, threshold)
        can_confirm = self._is_motion_known and self._compute_displacement_fraction() < MAX_CONFIRMATION_FRACTION
        self._reported = [
            track
            for track in tracks.reported
            if not can_confirm or track.detection_count > 1 or track.score >= UNCONFIRMED_SCORE
        ]
        self._search_ns, self._motion, self._is_motion_known = stamp_ns, np.eye(3), True
        return tracks.osd_track_ids

    def _to_visible_pixels(self, tracks: Sequence[TrackSnapshot]) -> list[TrackSnapshot]:
        """Map `tracks` from the tracker's pixels at the last search to the latest image, and drop those outside it."""
        if not tracks:
            return []
        stride, (width, height) = self._stride, self._image_size
        centres = transform_points(self._motion, stride * np.array([track.centre for track in tracks])).tolist()
        return [
            replace(track, centre=(x, y), size=(stride * track.size[0], stride * track.size[1]))
            for track, (x, y) in zip(tracks, centres, strict=True)
            if 0 <= x < width and 0 <= y < height
        ]
