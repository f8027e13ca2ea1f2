"""Estimation of the camera motion between the visible and the thermal exposure of a pair."""

from collections import deque

import numpy as np

from misfit_ros.alignment.geometry import IDENTITY, Box, invert_matrix, pixels_to_unit, transform_points, unit_to_pixels
from misfit_ros.alignment.lens import Lens
from misfit_ros.frames import Array, Size

HISTORY_DURATION_NS = 500_000_000


class MotionHistory:
    """The visible camera's motion over the last HISTORY_DURATION_NS."""

    def __init__(self) -> None:
        self._transforms: deque[tuple[int, Array]] = deque()
        """Stamps, each with the similarity transform from the newest frame's points to the frame at that stamp."""

    def update_skew_motion(self, motion: Array | None, size: Size, lens: Lens, stamp_ns: int, skew_ns: int) -> Array:
        """Record `motion`, and return the similarity from this frame's points to their positions `skew_ns` later.

        `motion` is MotionEstimator's pixel transform from the previous frame to this one; None clears the history. The
        result is in unit coordinates, and is interpolated or extrapolated linearly.
        """
        history = []
        if motion is not None:
            to_previous = _fit_backward_similarity(motion, size, lens)
            history = [
                (past_ns, to_past @ to_previous)
                for past_ns, to_past in self._transforms
                if stamp_ns - past_ns < HISTORY_DURATION_NS
            ]
        self._transforms = deque([*history, (stamp_ns, IDENTITY)])
        if len(self._transforms) < 2 or not skew_ns:
            return IDENTITY
        thermal_ns = stamp_ns + skew_ns
        next_index = min(
            max(sum(past_ns < thermal_ns for past_ns, _ in self._transforms), 1), len(self._transforms) - 1
        )
        (first_ns, first), (second_ns, second) = self._transforms[next_index - 1], self._transforms[next_index]
        return first + (second - first) * min(max((thermal_ns - first_ns) / (second_ns - first_ns), -3), 4)


def _fit_backward_similarity(motion: Array, size: Size, lens: Lens) -> Array:
    """Fit a least-squares similarity, in undistorted unit coordinates, to the inverse pixel transform of `motion`."""
    box = Box.from_image_size(size)
    current_points = box.add_margin(-0.15 * min(box.height, 1)).sample_points(4, 3)
    previous_points = transform_points(
        pixels_to_unit(size) @ invert_matrix(motion) @ unit_to_pixels(size), current_points
    )
    source, target = (lens.undistort(points) @ (1, 1j) for points in (current_points, previous_points))
    centred = source - source.mean()
    rotation_scale = np.vdot(centred, target) / np.vdot(centred, centred)
    translation = target.mean() - rotation_scale * source.mean()
    return np.array(
        [
            [rotation_scale.real, -rotation_scale.imag, translation.real],
            [rotation_scale.imag, rotation_scale.real, translation.imag],
            [0, 0, 1],
        ]
    )
