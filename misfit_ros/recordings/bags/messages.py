"""Bag topic and message types, and ROS message serialisation through rosbags."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from misfit_ros.errors import RecordingError
from misfit_ros.imaging.video_packets import VIDEO_MESSAGE_DEFINITIONS

CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"


@dataclass(frozen=True)
class BagTopic:
    """The name, message type and serialisation format of a recorded topic."""

    name: str
    type: str
    """The message type in ROS 2 notation (`package/msg/Name`), also for ROS 1 bags."""
    serialization: str = "cdr"
    """The serialisation format: `cdr` or `ros1`."""
    definition: str = field(default="", compare=False, repr=False)
    """The type's definition with those of its dependencies, if the bag stores it."""


@dataclass(frozen=True, eq=False)
class BagMessage:
    """One serialised message read from a bag."""

    topic: BagTopic
    arrival_ns: int
    """The time at which the recorder received the message."""
    data: bytes = field(repr=False)
    """The payload, serialised in the format `topic.serialization`."""

    def deserialize(self, store: Typestore | None = None) -> Any:
        """Deserialise `data` into an object with the same fields as the rclpy message.

        `store` defaults to the standard types. Array fields are views of `data`. Raises RecordingError if the payload
        is corrupt.
        """
        store = store or load_typestore(self.topic.serialization)
        return self._convert_data(
            store.deserialize_ros1 if self.topic.serialization == "ros1" else store.deserialize_cdr
        )

    @property
    def cdr_data(self) -> bytes:
        """The payload in CDR, the ROS 2 wire format, converted from ROS 1 serialisation if necessary."""
        return (
            bytes(self._convert_data(load_typestore().ros1_to_cdr)) if self.topic.serialization == "ros1" else self.data
        )

    def _convert_data(self, converter: Callable[[bytes, str], Any]) -> Any:
        try:
            return converter(self.data, self.topic.type)
        except Exception as error:  # the generated deserialisers raise many exception types
            raise RecordingError(f"a {self.topic.type} on {self.topic.name} is damaged: {error}") from error


@cache
def load_typestore(serialization: str = "cdr") -> Typestore:
    """Return the cached rosbags type store for `cdr` or `ros1`, with the video packet types registered."""
    store = get_typestore(Stores.ROS1_NOETIC if serialization == "ros1" else Stores.ROS2_HUMBLE)
    for message_type, definition in VIDEO_MESSAGE_DEFINITIONS.items():
        store.register(get_types_from_msg(definition, message_type))
    return store


def create_stamped_message(message_type: str, stamp_ns: int, frame_id: str, *fields: Any) -> Any:
    """Create a message from a header's stamp and frame ID and the remaining `fields` in definition order."""
    types = load_typestore().types
    stamp = types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
    return types[message_type](types["std_msgs/msg/Header"](stamp, frame_id), *fields)


def serialize_message(message: Any) -> bytes:
    """Serialise a rosbags message to CDR."""
    data: bytes = load_typestore().serialize_cdr(message, message.__msgtype__)  # type: ignore[assignment]
    return data
