"""MAVROS, for PX4 or ArduPilot, with a fixed camera or a MAVLink gimbal."""

from typing import Any

from misfit_ros.geolocation.autopilots.inputs import Autopilot, NavigationInput, Quantity, Reading
from misfit_ros.geolocation.autopilots.mavlink import convert_gimbal_status, parse_fix_type
from misfit_ros.geolocation.autopilots.standard import (
    FIX_TOPIC,
    HEIGHT_TOPIC,
    POSE_TYPE,
    create_fix_input,
    create_float_input,
    parse_pose,
)
from misfit_ros.settings.groups import GroundSettings


def _parse_gimbal(message: Any, _: GroundSettings) -> Reading:
    """Convert a GimbalDeviceAttitudeStatus, which MAVROS leaves in MAVLink's axes.

    Its stamp is ignored, because MAVROS adds the autopilot's boot time to a time since the gimbal's own boot.
    """
    quaternion_wxyz = message.q.w, message.q.x, message.q.y, message.q.z
    return convert_gimbal_status(0, quaternion_wxyz, message.flags, message.failure_flags)


MAVROS = Autopilot(
    "mavros",
    ".*",
    {
        FIX_TOPIC: create_fix_input("global_position/global", "ellipsoid"),
        HEIGHT_TOPIC: create_float_input("global_position/rel_alt", Quantity.HEIGHT),
        "body": NavigationInput("local_position/pose", (POSE_TYPE,), parse_pose),
        "gimbal": NavigationInput(
            "gimbal_control/device/attitude_status", ("mavros_msgs/msg/GimbalDeviceAttitudeStatus",), _parse_gimbal
        ),
        "rtk_status": NavigationInput("gpsstatus/gps1/raw", ("mavros_msgs/msg/GPSRAW",), parse_fix_type),
    },
)
