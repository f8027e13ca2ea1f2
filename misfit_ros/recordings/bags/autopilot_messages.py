"""Deserialisation of navigation messages whose types rosbags lacks, or has in another version."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from misfit_ros.errors import RecordingError
from misfit_ros.recordings.bags.messages import BagMessage, BagTopic, load_typestore

MAX_DEFINITION_LENGTH = 50_000
_PX4_POSITION = (
    "uint64 timestamp; uint64 timestamp_sample; float64 lat; float64 lon; float32 alt; float32 alt_ellipsoid"
)
_PX4_HOME = "uint64 timestamp; float64 lat; float64 lon; float32 alt"
_PX4_GIMBAL = (
    "uint64 timestamp; uint8[2] target; uint16 device_flags; float32[4] q; float32[3] rates; uint32 failure_flags"
)
MESSAGE_LAYOUTS = {
    "px4_msgs/msg/VehicleGlobalPosition": (
        f"{_PX4_POSITION}; bool lat_lon_valid; bool alt_valid; uint8[14] resets; float32 eph; uint8[10] unused",
        f"{_PX4_POSITION}; uint8[8] resets; float32 eph; uint8[10] unused",
    ),
    "px4_msgs/msg/VehicleAttitude": ("uint64 timestamp; uint64 timestamp_sample; float32[4] q; uint8[17] unused",),
    "px4_msgs/msg/VehicleOdometry": (
        "uint64 timestamp; uint64 timestamp_sample; uint8 pose_frame; float32[3] position; uint8[82] unused",
    ),
    "px4_msgs/msg/HomePosition": (
        f"{_PX4_HOME}; float32[6] pose; bool valid_alt; bool[3] valid; bool manual_home; uint32 update_count",
        f"{_PX4_HOME}; float32[6] pose; bool valid_alt; bool[2] valid; bool manual_home; uint32 update_count",
        f"{_PX4_HOME}; float32[4] pose; bool valid_alt; bool[2] valid; bool manual_home; uint32 update_count",
        f"{_PX4_HOME}; float32[4] pose; bool valid_alt; bool[2] valid; bool manual_home",
    ),
    "px4_msgs/msg/GimbalDeviceAttitudeStatus": (f"{_PX4_GIMBAL}; uint8[10] unused", f"{_PX4_GIMBAL}; uint8 unused"),
    "px4_msgs/msg/SensorGps": tuple(
        f"uint8[{offset}] position; uint8 fix_type; uint8[{size - offset - 1}] unused"
        for offset, size in ((64, 176), (64, 163), (64, 159), (44, 141))
    ),
    "mavros_msgs/msg/GimbalDeviceAttitudeStatus": (
        "std_msgs/Header header; uint8[2] target; uint16 flags; geometry_msgs/Quaternion q; float32[3] rates; "
        "uint32 failure_flags",
    ),
    "mavros_msgs/msg/GPSRAW": (
        "std_msgs/Header header; uint8 fix_type; int32[3] position; uint8[9] quality; int32[7] unused",
    ),
}
"""The CDR layouts of the fields in use, newest first, for bags without definitions, such as Humble's sqlite3 bags.

They cover PX4 1.14 to 1.18. The layouts of one type differ in size, so a payload fits only one of them.
"""


class NavigationDeserializer:
    """Deserialises each topic with the first definition that fits: the standard one, the bag's own, or a layout."""

    def __init__(self) -> None:
        self._stores: dict[BagTopic, Typestore] = {}

    def deserialize(self, message: BagMessage) -> Any:
        """Return an object with the message's fields, or raise RecordingError if no definition fits."""
        topic = message.topic
        for store in self._list_stores(topic):
            with suppress(RecordingError):
                ros_message = message.deserialize(store)
                self._stores[topic] = store
                return ros_message
        raise RecordingError(f"it is damaged, or is an unknown version of {topic.type}")

    def _list_stores(self, topic: BagTopic) -> Iterator[Typestore]:
        if topic in self._stores:
            yield self._stores[topic]
        if topic.type in load_typestore(topic.serialization).types:
            yield load_typestore(topic.serialization)
        definitions = [(topic.definition, Stores.EMPTY)] if 0 < len(topic.definition) < MAX_DEFINITION_LENGTH else []
        if topic.serialization == "cdr":
            layouts = MESSAGE_LAYOUTS.get(topic.type, ())
            definitions += [(layout.replace("; ", "\n"), Stores.ROS2_HUMBLE) for layout in layouts]
        yield from filter(None, (_create_store(topic.type, *definition) for definition in definitions))


@lru_cache(maxsize=64)
def _create_store(message_type: str, definition: str, base: Stores) -> Typestore | None:
    """Return the `base` type store with a .msg `definition` registered, or None if that cannot be parsed."""
    with suppress(Exception):  # rosbags raises many exception types on a corrupt definition
        store = get_typestore(base)
        store.register(get_types_from_msg(definition, message_type))
        return store
    return None
