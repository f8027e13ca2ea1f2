"""PX4 1.14 and later over uXRCE-DDS, which publishes only px4_msgs, in north-east-down with stamps in microseconds."""

import math
from collections.abc import Callable
from typing import Any

from misfit_ros.geolocation.autopilots.inputs import (
    Autopilot,
    InvalidMessageError,
    NavigationInput,
    Quantity,
    Reading,
    build_fix_row,
)
from misfit_ros.geolocation.autopilots.mavlink import convert_gimbal_status, convert_ned_quaternion, parse_fix_type
from misfit_ros.geolocation.autopilots.standard import FIX_TOPIC, HOME_ALTITUDE_TOPIC
from misfit_ros.settings.groups import GroundSettings

_POSE_FRAME_NED = 1


def _parse_global_position(message: Any, _: GroundSettings) -> Reading:
    """Convert a VehicleGlobalPosition, whose `alt` is above mean sea level. Its validity flags date from PX4 1.16."""
    if not getattr(message, "lat_lon_valid", True):
        raise InvalidMessageError("lat_lon_valid is false")
    altitude_m = message.alt if getattr(message, "alt_valid", True) else math.nan
    rows = {Quantity.FIX: build_fix_row(message.lat, message.lon, message.eph, altitude_m, "geoid")}
    if math.isfinite(altitude_m):
        rows[Quantity.ALTITUDE] = [altitude_m]
    return Reading(message.timestamp * 1000, rows)


def _parse_attitude(message: Any, _: GroundSettings) -> Reading:
    return Reading(message.timestamp * 1000, {Quantity.BODY_ATTITUDE: convert_ned_quaternion(message.q).ravel()})


def _parse_odometry(message: Any, _: GroundSettings) -> Reading:
    if message.pose_frame != _POSE_FRAME_NED:
        raise InvalidMessageError("pose_frame is not north-east-down")
    north_m, east_m, down_m = map(float, message.position)
    return Reading(message.timestamp * 1000, {Quantity.LOCAL_POSITION: [east_m, north_m, -down_m]})


def _parse_home(message: Any, _: GroundSettings) -> Reading:
    if not message.valid_alt:
        raise InvalidMessageError("valid_alt is false")
    if message.manual_home:
        raise InvalidMessageError("home was set manually, so it is not the take-off point")
    return Reading(0, {Quantity.HOME_ALTITUDE: [message.alt]})


def _parse_gimbal(message: Any, _: GroundSettings) -> Reading:
    return convert_gimbal_status(message.timestamp * 1000, message.q, message.device_flags, message.failure_flags)


def _create_input(name: str, class_name: str, parse: Callable[[Any, GroundSettings], Reading]) -> NavigationInput:
    """Declare a topic. From PX4 1.16 on, a message version above 0 is appended to its name, as in `_v1`."""
    return NavigationInput(rf"fmu/out/{name}(_v\d+)?", (f"px4_msgs/msg/{class_name}",), parse)


PX4 = Autopilot(
    "px4",
    ".*",
    {
        FIX_TOPIC: _create_input("vehicle_global_position", "VehicleGlobalPosition", _parse_global_position),
        HOME_ALTITUDE_TOPIC: _create_input("home_position", "HomePosition", _parse_home),
        "body": _create_input("vehicle_attitude", "VehicleAttitude", _parse_attitude),
        "odometry": _create_input("vehicle_odometry", "VehicleOdometry", _parse_odometry),
        "gimbal": _create_input("gimbal_device_attitude_status", "GimbalDeviceAttitudeStatus", _parse_gimbal),
        "rtk_status": _create_input("vehicle_gps_position", "SensorGps", parse_fix_type),
    },
)
