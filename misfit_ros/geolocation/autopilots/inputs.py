"""The types through which each autopilot module declares its topics and converts their messages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from misfit_ros.frames import Array, stamp_to_ns
from misfit_ros.geolocation.attitude import convert_quaternion_to_matrix
from misfit_ros.geolocation.coordinates import is_valid_position
from misfit_ros.settings.groups import GroundSettings

ALTITUDE_DATUMS = "", "ellipsoid", "geoid"
"""The values of `Capture.altitude_datum`. A fix stores an index into this tuple."""


class InvalidMessageError(ValueError):
    """A navigation message is unusable. The text is the reason, and has no values that vary between messages."""


class Quantity(Enum):
    """A time series that messages add to. Rotations map forward-left-up axes to east-north-up, in row-major order."""

    FIX = auto()
    """The row from `build_fix_row`."""
    RTK_STATUS = auto()
    """1 while FIX follows a receiver with an RTK fixed solution, and otherwise 0."""
    SEPARATE_RTK_FIX = auto()
    """The position of an RTK receiver that FIX does not follow."""
    SEPARATE_RTK_STATUS = auto()
    """1 while SEPARATE_RTK_FIX is an RTK fixed solution, and otherwise 0."""
    HEIGHT = auto()
    """Metres above the take-off point."""
    ALTITUDE = auto()
    HOME_ALTITUDE = auto()
    """The altitude of the take-off point, in the datum of ALTITUDE."""
    LOCAL_POSITION = auto()
    """Metres east, north and up from an origin that need not be the take-off point."""
    CAMERA_ATTITUDE = auto()
    """The rotation of `camera/pose`, before `ground.camera_tilt_deg` is applied."""
    BODY_ATTITUDE = auto()
    GIMBAL_ATTITUDE = auto()
    """A rotation, then 1 if it must still be turned from north to the airframe's heading, and otherwise 0."""
    RANGE = auto()


class Reading(NamedTuple):
    """The values in one message. A `stamp_ns` of 0 means that only the arrival time is known."""

    stamp_ns: int
    rows: Mapping[Quantity, Sequence[float] | Array]


@dataclass(frozen=True)
class NavigationInput:
    """One topic of an autopilot."""

    name_pattern: str
    """Regular expression for the topic's name below the autopilot's namespace."""
    message_types: tuple[str, ...]
    parse: Callable[[Any, GroundSettings], Reading]
    """Converts an rclpy or rosbags message, or raises InvalidMessageError."""


@dataclass(frozen=True)
class Autopilot:
    """The topics of one kind of autopilot, keyed by role. A role with the name of a node's own topic replaces it."""

    name: str
    namespace_pattern: str
    """Regular expression for the namespace that one aircraft's topics share, without a trailing slash."""
    inputs: Mapping[str, NavigationInput]


def get_stamp_ns(message: Any) -> int:
    return stamp_to_ns(message.header.stamp)


def build_fix_row(
    latitude_deg: float, longitude_deg: float, error_m: float, altitude_m: float, datum: str, is_rtk: bool = False
) -> list[float]:
    """Return [latitude, longitude, error_m, altitude, has_altitude, datum index, is_rtk]. `altitude_m` may be NaN."""
    if not is_valid_position(latitude_deg, longitude_deg):
        raise InvalidMessageError("latitude and longitude are zero, NaN or out of range")
    altitude = (altitude_m, 1) if math.isfinite(altitude_m) else (0, 0)
    error_m = error_m if 0 < error_m < math.inf else 0
    return [latitude_deg, longitude_deg, error_m, *altitude, ALTITUDE_DATUMS.index(datum), is_rtk]


def convert_quaternion(x: float, y: float, z: float, w: float) -> Array:
    """Return the 3 x 3 rotation of a quaternion, or raise InvalidMessageError if its norm is not close to 1."""
    if not abs(math.hypot(x, y, z, w) - 1) < 0.1:
        raise InvalidMessageError("the quaternion is unset or not normalised")
    return convert_quaternion_to_matrix(x, y, z, w)
