"""ArduPilot's AP_DDS topics, under /ap, or /ap/v<system ID> if DDS_USE_NS is set."""

from typing import Any

from misfit_ros.geolocation.autopilots.inputs import Autopilot, NavigationInput, Quantity, Reading
from misfit_ros.geolocation.autopilots.standard import FIX_TOPIC, POSE_TYPE, create_fix_input, parse_pose
from misfit_ros.settings.groups import GroundSettings


def _parse_filtered_pose(message: Any, settings: GroundSettings) -> Reading:
    """Convert pose/filtered, which is east-north-up from home although its frame ID is base_link."""
    stamp_ns, rows = parse_pose(message, settings)
    if Quantity.LOCAL_POSITION in rows:
        rows = {**rows, Quantity.HEIGHT: [message.pose.position.z]}
    return Reading(stamp_ns, rows)


ARDUPILOT = Autopilot(
    "ardupilot",
    r".*/ap(/v\d+)?",
    {
        # AP_DDS copies the receiver's altitude above mean sea level, contrary to NavSatFix's definition.
        FIX_TOPIC: create_fix_input("navsat(/navsat0)?", "geoid"),
        "body": NavigationInput("pose/filtered", (POSE_TYPE,), _parse_filtered_pose),
    },
)
