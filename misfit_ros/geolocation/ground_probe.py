"""Measurement of the ground's elevation from image motion, so that a flight without a rangefinder learns its relief."""

import math

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.geolocation.estimate import MIN_BASELINE_M, estimate_target
from misfit_ros.geolocation.projection import CameraProjection, Observation, create_unknown_range_prior

MIN_DEPRESSION_DEG = 40.0
"""At shallower angles the depth varies so much that one similarity transform does not describe the image's centre."""
MIN_PARALLAX_RAD, MAX_DURATION_S = math.radians(8), 15.0
MOTION_MODEL_ERROR = 0.1
"""Relative standard deviation of a depth due to the approximation of the image motion."""
MAX_RELATIVE_RANGE_ERROR = 0.2


class GroundProbe:
    """Follows the ground point at the image centre through the global image motion, and triangulates it."""

    def __init__(self) -> None:
        self._first: Observation | None = None
        self._pixel = np.zeros(3)

    def update(self, projection: CameraProjection, motion: Array | None) -> tuple[Array, float] | None:
        """Add a new frame, whose 3 x 3 `motion` maps the previous frame's pixels to its own.

        When there is enough parallax, returns the point in metres east, north and up from the camera, and the standard
        deviation of its elevation.
        """
        pose, first, point = projection.pose, self._first, None
        centre = (np.array(projection.image_size) - 1) / 2
        if pose.capture.range_m or -pose.optical_axes[2, 2] < math.sin(math.radians(MIN_DEPRESSION_DEG)):
            self._first = None
            return None
        if first and motion is not None and first.pose.flight_index == pose.flight_index:
            self._pixel = motion @ self._pixel
            displacement_px = math.dist(self._pixel[:2], centre)
            if displacement_px < min(MIN_PARALLAX_RAD / first.pixel_angle_rad, 0.7 * centre.min()):
                if 0 <= pose.time_s - first.pose.time_s < MAX_DURATION_S:
                    return None
            elif math.dist(pose.ecef_m, first.pose.ecef_m) > MIN_BASELINE_M:
                point = _triangulate_point(first, projection.create_observation(self._pixel[:2]))
        self._first = None if motion is None else projection.create_observation(centre)
        self._pixel = np.append(centre, 1)
        return point


def _triangulate_point(first: Observation, last: Observation) -> tuple[Array, float] | None:
    """Return the intersection of two rays and its elevation error, or None if they do not determine a point."""
    estimate = estimate_target([first, last], create_unknown_range_prior(last.ray), can_move=False)
    range_m = float(estimate.offset_m @ last.ray)
    first_camera_m = np.append(
        last.pose.convert_ecef_to_enu(first.pose.ecef_m), first.pose.elevation_m - last.pose.elevation_m
    )
    sight_line_m = estimate.offset_m - first_camera_m
    miss_rad = np.linalg.norm(sight_line_m / np.linalg.norm(sight_line_m) - first.ray)
    if not (estimate.range_error_m < MAX_RELATIVE_RANGE_ERROR * range_m and miss_rad < MIN_PARALLAX_RAD / 4):
        return None
    return estimate.offset_m, -last.ray[2] * math.hypot(estimate.range_error_m, MOTION_MODEL_ERROR * range_m)
