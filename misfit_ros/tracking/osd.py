"""Distinguishing on-screen display (OSD) text and crosshairs from a person whom the camera follows."""

from collections.abc import Iterable
from copy import copy

import cv2
import numpy as np

from misfit_ros.frames import Array

MIN_GROUND_TRAVEL_PX = 8
"""The distance that the ground must move under a stationary pattern before the pattern counts as OSD."""
MIN_STEP_PX = 0.7
"""Smaller ground displacements are ignored, because estimation error would accumulate during a hover."""
MIN_FRAME_COUNT = 3
MIN_STROKE_IOU = 0.7
MIN_PLATEAU_FRACTION = 0.6
"""The fraction of stroke pixels that rendered text has within 8 levels of its peak. A body's heat is graded."""
MIN_EDGE_SHARPNESS = 0.45
"""The strokes' area over that of everything above 30% contrast near them. A lens blurs a body, but not an overlay."""


class OsdClassifier:
    """Classifies one track as OSD if it looks like rendered strokes and stays on the same pixels as the ground moves.

    Staying in place is no evidence by itself, because a person does so when the camera follows them or hovers over
    flowing water.
    """

    def __init__(self, grey: Array, centre: Array, size: Array) -> None:
        radius = size.max() / 2 + 4
        x, y = centre.tolist()
        self._window = np.s_[
            max(round(y - radius), 0) : round(y + radius) + 1, max(round(x - radius), 0) : round(x + radius) + 1
        ]
        self.centre = self._ground_position = centre
        patch = grey[self._window]
        self._stroke_threshold = int(patch.max()) - 30
        self._stroke_mask: Array = patch > self._stroke_threshold
        self._is_candidate = self._stroke_threshold > 180 and _is_text_like(patch, self._stroke_mask.view(np.uint8))
        self._frame_count = 0

    def classify_history(self, history: Iterable[tuple[Array, Array]]) -> bool:
        """Return whether the frames before the track's first, each an image and a motion, show it to be OSD.

        If not, they are disregarded, because the text may only just have appeared.
        """
        trial = copy(self)
        if is_osd := self._is_candidate and [False, *(trial.classify_frame(*frame) for frame in history)][-1]:
            self._frame_count, self._ground_position = trial._frame_count, trial._ground_position
        return is_osd

    def classify_frame(self, grey: Array, motion: Array) -> bool:
        """Add the next frame, whose ground moved by the 3 x 3 `motion`, and return whether the track is OSD."""
        if self._is_candidate:
            stroke_mask = grey[self._window] > self._stroke_threshold
            intersection, union = (stroke_mask & self._stroke_mask).sum(), (stroke_mask | self._stroke_mask).sum()
            self._is_candidate = bool(intersection >= MIN_STROKE_IOU * union)
            step = motion[:2, :2] @ self.centre + motion[:2, 2] - self.centre
            self._ground_position = self._ground_position + step * (np.linalg.norm(step) > MIN_STEP_PX)
            self._frame_count += 1
        has_ground_moved = np.linalg.norm(self._ground_position - self.centre) > MIN_GROUND_TRAVEL_PX
        return bool(self._is_candidate and self._frame_count >= MIN_FRAME_COUNT and has_ground_moved)


def _is_text_like(patch: Array, stroke_mask: Array) -> bool:
    """Return whether the pixels of `patch` in `stroke_mask` form thin, non-convex, flat and sharp-edged strokes."""
    if stroke_mask.sum() < 14 or cv2.erode(stroke_mask, np.ones((5, 5)), borderValue=0).any():
        return False
    hull = cv2.fillConvexPoly(np.zeros_like(stroke_mask), cv2.convexHull(cv2.findNonZero(stroke_mask)), 1)
    surroundings = patch[cv2.dilate(stroke_mask, np.ones((5, 5))) == 0]
    peak, background = float(patch.max()), float(np.median(surroundings) if surroundings.size else patch.min())
    is_bright = (patch > background + 0.3 * (peak - background)) & (cv2.dilate(stroke_mask, np.ones((9, 9))) > 0)
    return bool(
        stroke_mask.sum() < 0.75 * hull.sum()
        and np.mean(patch[stroke_mask > 0] >= peak - 8) >= MIN_PLATEAU_FRACTION
        and stroke_mask.sum() >= MIN_EDGE_SHARPNESS * is_bright.sum()
    )
