"""The tracking stage: creating, continuing and ending tracks."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from misfit_ros.detection import Detections
from misfit_ros.frames import SECOND_NS, Array
from misfit_ros.tracking.association import is_body_part, match_detections
from misfit_ros.tracking.osd import MIN_FRAME_COUNT, OsdClassifier
from misfit_ros.tracking.photo_matching import PhotoFeatures
from misfit_ros.tracking.track import Track, TrackSnapshot

TRACK_TIMEOUT_S = 5.0
"""The time for which an undetected track, occluded or outside the image, can still be matched."""
PHOTO_INTERVAL_S = 0.25
"""The time that one still photo counts for in the timeouts."""
TRACK_RETENTION_S = 15.0
"""The time for which an undetected track is stored, so that infrequent output images can still mark it."""
CONTINUATION_SCORE_RATIO = 0.6
"""The fraction of the score threshold that continues a track, so that a faint target does not flicker."""
LOW_SCORE_TIMEOUT_S = 1.0
"""A track whose detections stay below the score threshold for longer is not reported, but keeps its id."""
LOW_SCORE_GATE_SCALE = 0.6
MAX_TRACKS, MAX_UNREPORTED = 512, 32

TrackIdSource = Callable[[Array, Array], int | None]
"""Takes a new track's centre and size, and returns the id that it continues, or None for a new id."""


@dataclass(frozen=True)
class TrackingResult:
    """The tracker's output for one frame."""

    reported: Sequence[TrackSnapshot]
    """The tracks detected in this frame, by descending score."""
    unreported: Sequence[TrackSnapshot]
    """Low-scoring detections that belong to no reported track, with a track id of 0."""
    osd_track_ids: tuple[int, ...]
    """The tracks that this frame newly classified as on-screen display."""


class Tracker:
    """Assigns a persistent id and an accumulated score to detections, compensating for the camera's motion."""

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._track_ids = count(1)
        self._camera_motion: Array = np.eye(3)
        self._previous_frame: tuple[int, tuple[int, ...], PhotoFeatures] | None = None
        """The stamp, shape and features of the previous frame."""
        self._history: deque[tuple[Array, Array]] = deque(maxlen=MIN_FRAME_COUNT)
        """The latest frames, each with the motion that led to it, in which a new track may be recognised as OSD."""
        self._is_restart_pending = self._can_match_photos = self._had_visible = False

    def restart(self, *, has_visible: bool = False) -> None:
        """Mark the next frame as discontinuous. Its tracks end, unless it is a later photo of the same ground.

        Tracks continue only between photos that both have a visible image, in which a reviewer can verify that they
        show the same person.
        """
        self._is_restart_pending, self._can_match_photos = True, has_visible and self._had_visible
        self._had_visible = has_visible

    def allocate_track_id(self) -> int:
        """Return an id that no other track of this tracker has."""
        return next(self._track_ids)

    def add_camera_motion(self, motion: Array | None) -> None:
        """Accumulate the 3 x 3 transform from one frame's pixels to the next's; None if it is unknown.

        Call it for every frame, searched or not, so that `update` has the motion since the last searched one.
        """
        if motion is not None:
            self._camera_motion = motion @ self._camera_motion

    def update(
        self,
        detections: Detections,
        grey: Array,
        stamp_ns: int,
        score_threshold: float,
        inherit_track_id: TrackIdSource = lambda centre, size: None,
    ) -> TrackingResult:
        """Advance the tracks to the uint8 image `grey`, and associate its `detections` with them.

        A detection of at least `score_threshold` that matches no track starts a new one.
        """
        features, is_photo = PhotoFeatures(grey), self._is_restart_pending
        previous_ns, previous_shape, previous_features = self._previous_frame or (stamp_ns, (), features)
        motion: Array | None = self._camera_motion
        self._camera_motion = np.eye(3)
        if is_photo:
            can_match = self._can_match_photos and stamp_ns > previous_ns and self._tracks
            motion = features.estimate_homography(previous_features) if can_match else None
        if previous_shape != grey.shape or (is_photo and motion is None):
            self._tracks = []
            self._history.clear()
        self._previous_frame = stamp_ns if is_photo else max(stamp_ns, previous_ns), grey.shape, features
        self._is_restart_pending = False
        elapsed_s = PHOTO_INTERVAL_S if is_photo else max(stamp_ns - previous_ns, 0) / SECOND_NS
        motion = np.eye(3) if motion is None else motion
        osd_track_ids = self._predict_tracks(grey, motion, elapsed_s)
        tracks = self._associate_detections(detections, score_threshold, grey, is_photo, inherit_track_id)
        self._history.append((grey.copy(), motion))  # the caller may reuse its array
        return TrackingResult(*tracks, osd_track_ids)

    def get_recent_tracks(self, stamp_ns: int, period_s: float) -> list[TrackSnapshot]:
        """Return the tracks that were reported at most `period_s` before `stamp_ns`."""
        if self._previous_frame is None or self._is_restart_pending:
            return []
        period_s -= max(stamp_ns - self._previous_frame[0], 0) / SECOND_NS
        return [track.get_snapshot() for track in self._tracks if track.unreported_s <= period_s and not track.is_osd]

    def _predict_tracks(self, grey: Array, motion: Array, elapsed_s: float) -> tuple[int, ...]:
        """Age the tracks by `elapsed_s`, move them by the homography `motion`, and return the ids of new OSD tracks."""
        retained = [track for track in self._tracks if track.undetected_s + elapsed_s <= TRACK_RETENTION_S]
        self._tracks = sorted(retained, key=lambda track: track.undetected_s)[:MAX_TRACKS]
        osd_track_ids = []
        for track in self._tracks:
            was_osd, track.is_osd = track.is_osd, track.osd_classifier.classify_frame(grey, motion)
            track.predict_state(motion, elapsed_s)
            if track.is_osd:
                track.reset_motion(track.osd_classifier.centre)
                osd_track_ids += [] if was_osd else [track.track_id]
        return tuple(osd_track_ids)

    def _associate_detections(
        self,
        detections: Detections,
        score_threshold: float,
        grey: Array,
        is_photo: bool,
        inherit_track_id: TrackIdSource,
    ) -> tuple[list[TrackSnapshot], list[TrackSnapshot]]:
        """Match high-scoring and then low-scoring detections, and return the reported tracks and unreported detections.

        This is ByteTrack's two-stage association. In a photo, low-scoring detections continue no track. In video, a
        track that begins as a likely body part of a tracked person ranks last until it separates from them.
        """
        centres, sizes, scores = detections.centres, detections.sizes, detections.scores
        high_indices = np.flatnonzero(scores >= score_threshold)
        low_indices = np.flatnonzero(
            (scores < score_threshold) & (scores >= CONTINUATION_SCORE_RATIO * score_threshold)
        )
        active = [track for track in self._tracks if track.undetected_s <= TRACK_TIMEOUT_S]
        matches = match_detections(detections, high_indices, active)
        if not is_photo:
            unmatched = [track for track in active if track not in matches.values()]
            matches |= match_detections(detections, low_indices, unmatched, LOW_SCORE_GATE_SCALE)
        for index, track in matches.items():
            track.add_detection(centres[index], sizes[index], float(scores[index]))
            if is_photo:
                track.reset_motion(centres[index])
        continued = list(matches.values())
        for index in high_indices.tolist():
            if index not in matches:
                centre, size = centres[index], sizes[index]
                osd_classifier = OsdClassifier(grey, centre, size)
                is_osd = osd_classifier.classify_history(self._history)
                track_id = (not is_osd and inherit_track_id(centre, size)) or self.allocate_track_id()
                matches[index] = Track(track_id, centre, size, float(scores[index]), osd_classifier)
                matches[index].is_osd = is_osd
                matches[index].max_score = 1.0 if is_photo else CONTINUATION_SCORE_RATIO * score_threshold
                self._tracks.append(matches[index])
            matches[index].low_score_s = 0.0
        for track in matches.values():
            if track.max_score < 1 and not any(is_body_part(track.position, track.size, other) for other in continued):
                track.max_score = 1.0

        reported = [
            track for track in matches.values() if track.low_score_s <= LOW_SCORE_TIMEOUT_S and not track.is_osd
        ]
        for track in reported:
            track.unreported_s = 0.0
        explained = {index for index, track in matches.items() if track.is_osd or track in reported}
        unreported_indices = [index for index in low_indices.tolist() if index not in explained]
        unreported = [
            TrackSnapshot(0, tuple(centres[index].tolist()), tuple(sizes[index].tolist()), float(scores[index]))
            for index in unreported_indices[:MAX_UNREPORTED]
        ]
        return sorted((track.get_snapshot() for track in reported), key=lambda track: -track.score), unreported
