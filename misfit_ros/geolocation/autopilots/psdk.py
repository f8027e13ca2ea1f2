"""DJI aircraft through psdk_ros2."""

from typing import Any

from misfit_ros.geolocation.autopilots.inputs import Autopilot, NavigationInput, Quantity, Reading
from misfit_ros.geolocation.autopilots.standard import (
    ALTITUDE_TOPIC,
    ANGLES_TYPE,
    FIX_TOPIC,
    HOME_ALTITUDE_TOPIC,
    create_fix_input,
    create_float_input,
    parse_gimbal_angles,
)
from misfit_ros.settings.groups import GroundSettings

_FIXED_SOLUTION_STATES = 48, 49, 50
"""The values of RTKSolutionState whose integer ambiguities are resolved."""


def _parse_solution_state(message: Any, _: GroundSettings) -> Reading:
    return Reading(0, {Quantity.SEPARATE_RTK_STATUS: [message.data in _FIXED_SOLUTION_STATES]})


PSDK = Autopilot(
    "psdk",
    ".*",
    {
        # The datum is left unstated, because a DJI altitude may be barometric.
        FIX_TOPIC: create_fix_input("gps_position_fused", ""),
        ALTITUDE_TOPIC: create_float_input("altitude_sea_level", Quantity.ALTITUDE),
        HOME_ALTITUDE_TOPIC: create_float_input("home_point_altitude", Quantity.HOME_ALTITUDE),
        "gimbal": NavigationInput("gimbal_angles", (ANGLES_TYPE,), parse_gimbal_angles),
        "rtk_fix": create_fix_input("rtk_position", "", Quantity.SEPARATE_RTK_FIX),
        "rtk_status": NavigationInput("rtk_position_info", ("std_msgs/msg/UInt8",), _parse_solution_state),
    },
)
