"""The camera's pose at each frame, with its rate of change and its time on a clock that spans files."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property

import cv2
import numpy as np
import pymap3d

from misfit_ros.frames import SECOND_NS, Array, Capture, Frame, Pair
from misfit_ros.geolocation.attitude import compute_optical_axes
from misfit_ros.geolocation.coordinates import EnuOrigin

VIDEO_TIMING_ERROR_S, PHOTO_TIMING_ERROR_S = 0.3, 0.1
"""Standard deviations of the offset between an image's exposure and the time at which its pose held."""
RATE_INTERVAL_S, MAX_RATE_INTERVAL_S = 0.4, 5.0
"""Range of the time between two poses whose difference gives the velocity and the angular velocity."""
MAX_SPEED_M_S = 60.0
"""Speed above which a step between positions is a discontinuity and not a velocity."""
MAX_CLOCK_DRIFT_S = 2.0
MAX_FLIGHT_GAP_S, MAX_FLIGHT_STEP_M, MAX_TAKEOFF_DRIFT_M = 1800.0, 5000.0, 15.0
"""Changes of time, position and take-off altitude from one pose to the next at which a new flight starts."""
_YEAR_2000_NS = 946_684_800 * SECOND_NS


@dataclass(frozen=True, eq=False)
class CameraPose:
    """One frame's camera position and attitude. Vectors are east-north-up (ENU)."""

    capture: Capture
    origin: EnuOrigin
    """The point directly below the aircraft."""
    ecef_m: Array
    """`origin` in Earth-centred, Earth-fixed coordinates."""
    optical_axes: Array
    velocity_m_s: Array
    angular_velocity_rad_s: Array
    timing_error_s: float
    stamp_ns: int
    time: datetime | None
    time_s: float
    """Time on the capture clock if there is one, because the stamps of separate files omit the time between them."""
    flight_index: int
    """Changes when `elevation_m` may have a new reference, or the ground is a different area."""

    @property
    def elevation_m(self) -> float:
        """The camera's height above take-off, else its altitude, else 0. Files record 0 for unknown."""
        return self.capture.height_m or self.capture.altitude_m or 0.0

    @property
    def takeoff_altitude_m(self) -> float:
        """The altitude of the take-off point, or NaN if the capture lacks the altitude or the height."""
        altitude_m, height_m = self.capture.altitude_m, self.capture.height_m
        return altitude_m - height_m if altitude_m and height_m else math.nan

    def convert_ecef_to_enu(self, ecef_m: Array) -> Array:
        """Convert ... x 3 ECEF points to ... x 2 metres east and north of the camera."""
        return (ecef_m - self.ecef_m) @ self._horizontal_axes.T

    def convert_enu_to_ecef(self, east_north_m: Array) -> Array:
        return self.ecef_m + east_north_m @ self._horizontal_axes

    @cached_property
    def _horizontal_axes(self) -> Array:
        """2 x 3: the east and north unit vectors in ECEF."""
        return np.array([pymap3d.enu2uvw(*axis, 0, *self.origin) for axis in ((1, 0), (0, 1))])


class PoseEstimator:
    """Converts each frame's capture to a pose, with rates from finite differences."""

    def __init__(self) -> None:
        self._previous: CameraPose | None = None
        self._rate_reference: CameraPose | None = None

    def estimate_pose(self, pair: Pair, frame: Frame) -> CameraPose:
        """Return the pose of `frame`, one of the frames of `pair`. Its capture must have a position and an attitude."""
        capture, previous = frame.capture, self._previous
        origin = EnuOrigin(capture.latitude_deg or 0, capture.longitude_deg or 0)
        axes = compute_optical_axes(capture.yaw_deg or 0, capture.pitch_deg or 0, capture.roll_deg or 0)
        stamp_ns, time = pair.stamp_ns + pair.skew_ns, get_capture_time(pair)
        time_s = time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp() if time else stamp_ns / SECOND_NS
        if previous and not pair.restart:  # stamps are more precise than a log's clock, which may count whole seconds
            stream_time_s = previous.time_s + (stamp_ns - previous.stamp_ns) / SECOND_NS
            time_s = stream_time_s if abs(stream_time_s - time_s) < MAX_CLOCK_DRIFT_S else time_s
        timing_error_s = math.hypot(
            PHOTO_TIMING_ERROR_S if pair.is_still_photo else VIDEO_TIMING_ERROR_S,
            0 if frame is pair.thermal else pair.skew_ns / SECOND_NS,
        )
        ecef_m = np.array(pymap3d.geodetic2ecef(*origin, 0))
        pose = CameraPose(capture, origin, ecef_m, axes, np.zeros(3), np.zeros(3), timing_error_s, stamp_ns, time,
                          time_s, previous.flight_index if previous else 0)  # fmt: skip
        if previous and _is_new_flight(previous, pose):
            pose, self._rate_reference = replace(pose, flight_index=previous.flight_index + 1), None
        pose = self._add_rates(pose)
        if pair.is_still_photo:  # a gimbal turns between photos, not during them
            pose = replace(pose, angular_velocity_rad_s=np.zeros(3))
        self._previous = pose
        return pose

    def _add_rates(self, pose: CameraPose) -> CameraPose:
        """Return `pose` with the velocity and angular velocity over the latest interval of at least RATE_INTERVAL_S."""
        if (reference := self._rate_reference) and 0 <= (
            interval_s := pose.time_s - reference.time_s
        ) < MAX_RATE_INTERVAL_S:
            if interval_s < RATE_INTERVAL_S:
                return replace(
                    pose, velocity_m_s=reference.velocity_m_s, angular_velocity_rad_s=reference.angular_velocity_rad_s
                )
            step_m = np.append(-pose.convert_ecef_to_enu(reference.ecef_m), pose.elevation_m - reference.elevation_m)
            rotation_rad = cv2.Rodrigues(pose.optical_axes @ reference.optical_axes.T)[0].ravel()
            if np.linalg.norm(step_m) < MAX_SPEED_M_S * interval_s:
                pose = replace(pose, velocity_m_s=step_m / interval_s, angular_velocity_rad_s=rotation_rad / interval_s)
        self._rate_reference = pose
        return pose


def get_capture_time(pair: Pair) -> datetime | None:
    """Return the pair's calendar time, or None if its clock counts from boot or from the start of a file."""
    for frame in (pair.thermal, pair.visible):
        if frame and frame.capture.time:
            return frame.capture.time
    stamp_ns = pair.reference_frame.stamp_ns
    is_unix_time = _YEAR_2000_NS < stamp_ns < 4 * _YEAR_2000_NS
    return datetime.fromtimestamp(stamp_ns / SECOND_NS, timezone.utc) if is_unix_time else None


def _is_new_flight(previous: CameraPose, pose: CameraPose) -> bool:
    return (
        abs(pose.time_s - previous.time_s) > MAX_FLIGHT_GAP_S
        or math.dist(pose.ecef_m, previous.ecef_m) > MAX_FLIGHT_STEP_M
        or abs(pose.takeoff_altitude_m - previous.takeoff_altitude_m) > MAX_TAKEOFF_DRIFT_M
        or bool(pose.capture.height_m) != bool(previous.capture.height_m)
    )
