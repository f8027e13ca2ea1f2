"""MAVLink's conventions for attitudes, gimbals and fix types, which PX4 and MAVROS both pass on unchanged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.geolocation.autopilots.inputs import InvalidMessageError, Quantity, Reading, convert_quaternion
from misfit_ros.settings.groups import GroundSettings

_ENU_FROM_NED = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
_FRD_FROM_FLU = np.diag([1.0, -1, -1])
_YAW_LOCK, _YAW_IN_VEHICLE_FRAME, _YAW_IN_EARTH_FRAME = 16, 32, 64
_GIMBAL_FAULTS = {
    8: "an encoder error",
    16: "a power error",
    32: "a motor error",
    64: "a software error",
    128: "a communication error",
    256: "a running calibration",
}
"""The GIMBAL_DEVICE_ERROR_FLAGS that invalidate the attitude. The lower bits only report mechanical limits."""
_FIX_TYPE_RTK_FIXED = 6


def convert_ned_quaternion(quaternion_wxyz: Sequence[float]) -> Array:
    """Convert a rotation from forward-right-down to north-east-down into one from forward-left-up to east-north-up."""
    w, x, y, z = map(float, quaternion_wxyz)
    return _ENU_FROM_NED @ convert_quaternion(x, y, z, w) @ _FRD_FROM_FLU


def convert_gimbal_status(stamp_ns: int, quaternion_wxyz: Sequence[float], flags: int, failure_flags: int) -> Reading:
    """Convert GIMBAL_DEVICE_ATTITUDE_STATUS, whose roll and pitch are always relative to the horizon.

    Its yaw is from north or from the airframe's heading, as the frame flags say. Without them, the yaw lock decides.
    """
    for bit, fault in _GIMBAL_FAULTS.items():
        if failure_flags & bit:
            raise InvalidMessageError(f"the gimbal reports {fault}")
    if flags & _YAW_IN_VEHICLE_FRAME and flags & _YAW_IN_EARTH_FRAME:
        raise InvalidMessageError("its flags put the yaw in both the vehicle frame and the earth frame")
    is_relative = bool(flags & _YAW_IN_VEHICLE_FRAME) or not flags & (_YAW_IN_EARTH_FRAME | _YAW_LOCK)
    rotation = convert_ned_quaternion(quaternion_wxyz)
    return Reading(stamp_ns, {Quantity.GIMBAL_ATTITUDE: [*rotation.ravel(), is_relative]})


def parse_fix_type(message: Any, _: GroundSettings) -> Reading:
    """Convert a message with a GPS_FIX_TYPE in `fix_type`."""
    return Reading(0, {Quantity.RTK_STATUS: [message.fix_type == _FIX_TYPE_RTK_FIXED]})
