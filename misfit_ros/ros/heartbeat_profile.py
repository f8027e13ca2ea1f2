"""Insertion of a writer heartbeat period into a Fast DDS XML profile.

A reader acknowledges messages, and requests lost ones, only in response to a heartbeat. With the default period of 3 s,
one lost packet delays every later alert by that long. ROS has no QoS setting for the period, and Fast DDS 2 and 3
reject each other's name for it, so the shipped profiles cannot contain it.
"""

from typing import Any
from xml.dom import minidom

HEARTBEAT_PERIOD_NS = 100_000_000
_PERIOD_TAGS = ("heartbeatPeriod", "heartbeat_period")  # Fast DDS 2, and 3
_EMPTY_PROFILE = b'<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles"/>'


def add_heartbeat_period(profile: bytes | None, *, is_version_3: bool) -> bytes:
    """Return a shipped `profile`, or an empty one, with HEARTBEAT_PERIOD_NS in its default writer."""
    document = minidom.parseString(profile or _EMPTY_PROFILE)

    def append_element(parent: Any, tag: str) -> Any:
        return parent.appendChild(document.createElement(tag))

    profiles = document.getElementsByTagName("profiles")[0]
    writer = next(iter(profiles.getElementsByTagName("data_writer")), None)
    if writer is None:
        writer = append_element(profiles, "data_writer")
        writer.setAttribute("profile_name", "misfit_ros_heartbeat")
        writer.setAttribute("is_default_profile", "true")
    period = append_element(append_element(writer, "times"), _PERIOD_TAGS[is_version_3])
    for tag, value in (("sec", 0), ("nanosec", HEARTBEAT_PERIOD_NS)):
        append_element(period, tag).appendChild(document.createTextNode(str(value)))
    return document.toxml("utf-8")
