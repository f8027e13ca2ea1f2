"""A minimal buffer for /tf and /tf_static. Bags are read without ROS, so tf2's buffer cannot be used."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from misfit_ros.frames import Array, stamp_to_ns
from misfit_ros.geolocation.attitude import interpolate_rotation
from misfit_ros.geolocation.autopilots.inputs import InvalidMessageError, convert_quaternion
from misfit_ros.geolocation.time_series import Dynamics, ExposureTime, Interval, TimeSeries

MAX_TF_FRAME_COUNT, MAX_TREE_DEPTH = 1000, 50
POSE_DYNAMICS = Dynamics(max_age_s=0.5, rate=8.0, acceleration=8.0, moves_abruptly=True)
HEIGHT_DYNAMICS = Dynamics(max_age_s=1.5, rate=1.5, acceleration=1.0)
_MAVROS_GIMBAL_FRAME = re.compile(r"gimbal_\d+")


class Attitude(NamedTuple):
    """A 3 x 3 rotation into the parent frame, with the standard deviation that its age and interpolation add."""

    rotation: Array
    error_deg: float


class Position(NamedTuple):
    """A position in metres, with the standard deviation that its age and interpolation add to z."""

    position_m: Array
    height_error_m: float


class TransformTree:
    """The tree of tf coordinate frames, with a time series for each dynamic transform."""

    def __init__(self, retention_ns: int | None) -> None:
        self._retention_ns = retention_ns
        self._links: dict[str, tuple[str, TimeSeries | Array]] = {}
        """For each child frame ID: its parent's ID, and its static pose or series of poses in that parent.

        A pose is a row-major rotation followed by a translation.
        """

    def add_transform(self, transform: Any, arrival_ns: int, is_static: bool) -> None:
        """Store a TransformStamped, or raise InvalidMessageError."""
        child, parent = transform.child_frame_id.lstrip("/"), transform.header.frame_id.lstrip("/")
        if child not in self._links and len(self._links) >= MAX_TF_FRAME_COUNT:
            raise InvalidMessageError(f"the tree already has {MAX_TF_FRAME_COUNT} frames")
        if parent.endswith("_frd") and _MAVROS_GIMBAL_FRAME.fullmatch(child):
            raise InvalidMessageError(
                "MAVROS's gimbal frame is relative to the horizon, not to its parent. "
                "Its gimbal_control/device/attitude_status topic is used instead, if autopilot.name is mavros"
            )
        offset, quaternion = transform.transform.translation, transform.transform.rotation
        rotation = convert_quaternion(quaternion.x, quaternion.y, quaternion.z, quaternion.w)
        if not np.isfinite(pose := np.append(rotation, (offset.x, offset.y, offset.z))).all():
            raise InvalidMessageError("a translation is not finite")
        previous_parent, series = self._links.get(child, ("", pose))
        if is_static:
            self._links[child] = parent, pose
            return
        if previous_parent != parent or not isinstance(series, TimeSeries):
            self._links[child] = parent, (series := TimeSeries(self._retention_ns))
        series.add_sample(stamp_to_ns(transform.header.stamp), arrival_ns, pose)

    def look_up_pose(
        self, frame_id: str, world_frame_id: str, exposure: ExposureTime
    ) -> tuple[Attitude, Position] | None:
        """Return the pose of `frame_id` in its ancestor `world_frame_id` at `exposure`.

        Returns None if a transform in the chain is missing or older than POSE_DYNAMICS allows.
        """
        frame_id = frame_id.lstrip("/")
        attitude, position = Attitude(np.eye(3), 0.0), Position(np.zeros(3), 0.0)
        for _ in range(MAX_TREE_DEPTH):
            if frame_id not in self._links:
                break
            frame_id, link = self._links[frame_id]
            if not isinstance(link, TimeSeries):
                turn, offset = Attitude(link[:9].reshape(3, 3), 0.0), Position(link[9:], 0.0)
            elif interval := link.find_interval(exposure, POSE_DYNAMICS.max_age_s):
                turn = interpolate_attitude(interval, POSE_DYNAMICS, exposure.error_s)
                offset = interpolate_position(interval, exposure.error_s)
            else:
                break
            attitude = Attitude(turn.rotation @ attitude.rotation, math.hypot(attitude.error_deg, turn.error_deg))
            position = Position(
                turn.rotation @ position.position_m + offset.position_m,
                math.hypot(position.height_error_m, offset.height_error_m),
            )
            if frame_id == world_frame_id:
                return attitude, position
        return None


def interpolate_attitude(interval: Interval, dynamics: Dynamics, time_error_s: float) -> Attitude:
    """Interpolate the rotation in the first nine values of the interval's samples."""
    start, end = interval.start[:9].reshape(3, 3), interval.end[:9].reshape(3, 3)
    rotation, change_deg = interpolate_rotation(start, end, interval.fraction)
    return Attitude(rotation, interval.estimate_error(change_deg, dynamics, time_error_s))


def interpolate_position(interval: Interval, time_error_s: float) -> Position:
    """Interpolate the position in the last three values of the interval's samples, or the height if they have one."""
    error_m = interval.estimate_error(interval.end[-1] - interval.start[-1], HEIGHT_DYNAMICS, time_error_s)
    return Position(interval.interpolate()[-3:], error_m)
