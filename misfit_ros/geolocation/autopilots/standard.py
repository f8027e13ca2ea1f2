"""The node's own navigation topics, and parsers for the standard ROS messages that autopilots also publish."""

import math
from functools import partial
from typing import Any

from misfit_ros.geolocation.attitude import LINK_FROM_OPTICAL, compute_optical_axes
from misfit_ros.geolocation.autopilots.inputs import (
    Autopilot,
    InvalidMessageError,
    NavigationInput,
    Quantity,
    Reading,
    build_fix_row,
    convert_quaternion,
    get_stamp_ns,
)
from misfit_ros.settings.groups import GroundSettings

FIX_TOPIC, POSE_TOPIC, HEIGHT_TOPIC = "gps/fix", "camera/pose", "gps/height"
ALTITUDE_TOPIC, HOME_ALTITUDE_TOPIC, RANGE_TOPIC = "gps/altitude", "gps/home_altitude", "camera/range"
FIX_TYPE, POSE_TYPE = "sensor_msgs/msg/NavSatFix", "geometry_msgs/msg/PoseStamped"
ANGLES_TYPE = "geometry_msgs/msg/Vector3Stamped"
FLOAT_TYPES = "std_msgs/msg/Float64", "std_msgs/msg/Float32"
STATUS_NO_FIX, STATUS_GBAS_FIX = -1, 2
MAX_RTK_ERROR_M = 0.15
"""Largest standard deviation of an RTK fixed solution. Drivers report STATUS_GBAS_FIX for float solutions too."""
DATUM_FRAME_IDS = {"ellipsoid": "gps", "geoid": "gps_geoid", "": "gps_unknown_datum"}
"""The frame IDs with which a packed bag states the datum of each fix, which NavSatFix has no field for."""


def is_target_fix(fix: Any) -> bool:
    """Return whether a NavSatFix is one of this node's own fusion/targets messages."""
    return bool(fix.header.frame_id.startswith("target_"))


def parse_fix(fix: Any, _: GroundSettings, datum: str = "ellipsoid", quantity: Quantity = Quantity.FIX) -> Reading:
    """Convert a NavSatFix whose altitude is above `datum`. Status -2, the default from Jazzy on, is accepted."""
    if is_target_fix(fix):
        raise InvalidMessageError("it is a target's position from fusion/targets, not the aircraft's")
    if fix.status.status == STATUS_NO_FIX:
        raise InvalidMessageError("the receiver has no fix (status -1)")
    variance = max(fix.position_covariance[0], fix.position_covariance[4]) if fix.position_covariance_type else 0
    error_m = math.sqrt(variance) if variance > 0 else 0
    is_rtk = fix.status.status == STATUS_GBAS_FIX and 0 < error_m <= MAX_RTK_ERROR_M
    row = build_fix_row(fix.latitude, fix.longitude, error_m, fix.altitude, datum, is_rtk)
    return Reading(get_stamp_ns(fix), {quantity: row})


def parse_pose(message: Any, _: GroundSettings, attitude: Quantity = Quantity.BODY_ATTITUDE) -> Reading:
    """Convert a PoseStamped in an east-north-up frame. A position of exactly zero counts as unset."""
    position, orientation = message.pose.position, message.pose.orientation
    rows: dict[Quantity, Any] = {
        attitude: convert_quaternion(orientation.x, orientation.y, orientation.z, orientation.w).ravel()
    }
    if any(position_m := (position.x, position.y, position.z)):
        rows[Quantity.LOCAL_POSITION] = position_m
    return Reading(get_stamp_ns(message), rows)


def parse_gimbal_angles(message: Any, _: GroundSettings) -> Reading:
    """Convert a Vector3Stamped of roll, downward pitch and counter-clockwise yaw from east, in radians."""
    roll_deg, pitch_down_deg, enu_yaw_deg = map(math.degrees, (message.vector.x, message.vector.y, message.vector.z))
    rotation = compute_optical_axes(90 - enu_yaw_deg, -pitch_down_deg, roll_deg) @ LINK_FROM_OPTICAL.T
    return Reading(get_stamp_ns(message), {Quantity.GIMBAL_ATTITUDE: [*rotation.ravel(), 0]})


def create_float_input(name_pattern: str, quantity: Quantity) -> NavigationInput:
    """Declare a Float64 or Float32 topic, which has no stamp."""
    return NavigationInput(name_pattern, FLOAT_TYPES, lambda message, _: Reading(0, {quantity: [message.data]}))


def create_fix_input(name_pattern: str, datum: str, quantity: Quantity = Quantity.FIX) -> NavigationInput:
    return NavigationInput(name_pattern, (FIX_TYPE,), partial(parse_fix, datum=datum, quantity=quantity))


def _parse_own_fix(fix: Any, settings: GroundSettings) -> Reading:
    """Convert `gps/fix`, whose altitude is above the ellipsoid unless it comes from a packed bag.

    Older packed bags give the fix its image's frame ID, and do not state the datum.
    """
    frame_id = fix.header.frame_id
    default_datum = "" if not frame_id or "optical" in frame_id else "ellipsoid"
    return parse_fix(fix, settings, next((d for d, name in DATUM_FRAME_IDS.items() if name == frame_id), default_datum))


def _parse_camera_pose(message: Any, settings: GroundSettings) -> Reading:
    if hasattr(message, "vector"):
        return parse_gimbal_angles(message, settings)
    if message.header.frame_id.lstrip("/") != settings.world_frame:
        raise InvalidMessageError(
            f"its frame_id is not ground.world_frame ({settings.world_frame}). "
            "For ArduPilot's pose/filtered, set autopilot.name to ardupilot instead of remapping it"
        )
    return parse_pose(message, settings, Quantity.CAMERA_ATTITUDE)


def _parse_range(message: Any, _: GroundSettings) -> Reading:
    if not message.min_range < message.range < message.max_range:
        raise InvalidMessageError("range is not between min_range and max_range")
    return Reading(get_stamp_ns(message), {Quantity.RANGE: [message.range]})


STANDARD = Autopilot(
    "standard",
    ".*",
    {
        FIX_TOPIC: NavigationInput(FIX_TOPIC, (FIX_TYPE,), _parse_own_fix),
        POSE_TOPIC: NavigationInput(POSE_TOPIC, (POSE_TYPE, ANGLES_TYPE), _parse_camera_pose),
        HEIGHT_TOPIC: create_float_input(HEIGHT_TOPIC, Quantity.HEIGHT),
        ALTITUDE_TOPIC: create_float_input(ALTITUDE_TOPIC, Quantity.ALTITUDE),
        HOME_ALTITUDE_TOPIC: create_float_input(HOME_ALTITUDE_TOPIC, Quantity.HOME_ALTITUDE),
        RANGE_TOPIC: NavigationInput(RANGE_TOPIC, ("sensor_msgs/msg/Range",), _parse_range),
    },
)
