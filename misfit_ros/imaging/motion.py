"""Global frame-to-frame motion estimation, used for the clock offset, alignment lag compensation and tracking."""

from functools import lru_cache

import cv2
import numpy as np

from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.imaging.resizing import downsample_image

WORKING_SIDE_PX = 160
FLOW_GRID_SIZE = (7, 6)
"""Columns and rows of the point grid that optical flow tracks."""
MIN_INLIER_COUNT = 10
MIN_PHASE_CORRELATION_RESPONSE = 0.25


class MotionEstimator:
    """Estimator of the similarity transform between consecutive images from one camera."""

    def __init__(self) -> None:
        self._previous_frame: tuple[Size, Array, Array] | None = None

    def estimate_motion(self, image: Array) -> Array | None:
        """Return the 3 x 3 transform from the previous image's pixels to those of `image`, grey or RGB uint8.

        Phase correlation finds a translation of up to a third of the image. Lucas-Kanade optical flow, initialised with
        it, adds rotation and scale. Returns None for the first image, after a size change, and on featureless scenes.
        """
        size = get_image_size(image)
        scale = min(WORKING_SIDE_PX / max(size), 1)
        width, height = (max(round(length * scale / 2) * 2, 16) for length in size)
        working = downsample_image(image, (width, height))
        working = cv2.cvtColor(working, cv2.COLOR_RGB2GRAY) if working.ndim == 3 else working.copy()
        half_size = cv2.pyrDown(working).astype(np.float32)
        half_size -= half_size.mean()
        previous, self._previous_frame = self._previous_frame, (size, working, half_size)
        if (
            previous is None
            or previous[0] != size
            or (motion := _estimate_similarity(*previous[1:], working, half_size)) is None
        ):
            return None
        x_scale, y_scale = np.divide(size, (width, height))
        working_to_full = np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])
        return working_to_full @ np.vstack([motion, [0, 0, 1]]) @ cv2.invert(working_to_full)[1]

    def reset(self) -> None:
        """Discard the previous image, so that the next estimate is None."""
        self._previous_frame = None


def _estimate_similarity(previous: Array, previous_half: Array, current: Array, current_half: Array) -> Array | None:
    """Return the 2 x 3 similarity transform from `previous` to `current`, fitted to optical flow by RANSAC.

    The `_half` arguments are zero-mean, half-size copies for phase correlation. With too few inliers the result is the
    phase correlation's translation, or None if its response is also weak.
    """
    window = _get_hann_window(get_image_size(previous_half))
    half_shift, response = cv2.phaseCorrelate(previous_half * window, current_half * window)
    shift = (
        2 * np.array(half_shift, np.float32) if response > MIN_PHASE_CORRELATION_RESPONSE else np.zeros(2, np.float32)
    )
    points = _get_flow_grid(get_image_size(previous))
    tracked_points, status, _ = cv2.calcOpticalFlowPyrLK(
        previous, current, points, points + shift, winSize=(16, 16), maxLevel=2, flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03), minEigThreshold=5e-4,
    )  # fmt: skip
    tracked_mask = status.ravel() > 0
    if tracked_mask.sum() >= MIN_INLIER_COUNT:
        similarity, inlier_mask = cv2.estimateAffinePartial2D(
            points[tracked_mask], tracked_points[tracked_mask], ransacReprojThreshold=1, maxIters=60
        )
        if similarity is not None and inlier_mask.sum() >= MIN_INLIER_COUNT:
            return similarity
    return np.column_stack([np.eye(2), shift]) if response > MIN_PHASE_CORRELATION_RESPONSE else None


@lru_cache(maxsize=4)
def _get_hann_window(size: Size) -> Array:
    return cv2.createHanningWindow(size, cv2.CV_32F)


@lru_cache(maxsize=4)
def _get_flow_grid(size: Size) -> Array:
    """Return N x 2 float32 (x, y) points on a regular grid over the central 80% of an image of `size`."""
    x, y = (np.linspace(0.1, 0.9, count) * length for length, count in zip(size, FLOW_GRID_SIZE, strict=True))
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2).astype(np.float32)
