"""One camera's image subscription, which adapts to its publishers' message type and reliability."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription, SubscriptionEventCallbacks
from sensor_msgs.msg import Image

from misfit_ros.frames import Camera, Frame
from misfit_ros.imaging.video_packets import TopicDecoder, get_stamp_and_frame_id, get_video_format
from misfit_ros.ros.messages import IMAGE_TOPICS, IMAGE_TYPES

log = logging.getLogger(__name__)
QUEUE_DEPTHS = {Camera.VISIBLE: 30, Camera.THERMAL: 100}
"""DDS history depths. At 30 Hz they buffer one second of visible images and about three of thermal images."""
TRANSPORT_SUFFIXES = ("compressed", "ffmpeg", "foxglove")
"""image_transport subtopics to try, in order, when the base topic has no publisher."""
BAG_PLAYER_NODE_NAMES = ("rosbag2_player", "misfit_player")
HAS_MESSAGE_INFO = hasattr(Subscription, "CallbackType")
"""Whether rclpy passes sequence numbers and receive times to callbacks. On Humble it does not."""


class CameraSubscriber:
    """Subscribes to one camera, passes each received `Frame` to `on_frame` and keeps reception statistics."""

    def __init__(self, node: Node, camera: Camera, on_frame: Callable[[Frame], None]) -> None:
        self.camera = camera
        self.topic: str = node.resolve_topic_name(IMAGE_TOPICS[camera])
        self.publisher_infos: list[Any] = []
        self.is_from_bag = False
        """Whether the topic's most recent publisher was a bag player."""
        self.received_count = 0
        self.transport_loss_count = 0
        """The number of messages missing from the publisher's sequence numbers."""
        self.last_arrival_ns = time.monotonic_ns()
        self.image_format = ""
        self.stamp_age_s = 0.0
        self.is_reliable = True
        self._node, self._on_frame = node, on_frame
        self._decoder = TopicDecoder(camera, self.topic)
        self._subscription: Any = None
        self._subscription_key: tuple[str, type, bool] | None = None
        self._last_sequence_number: int | None = None

    def update_subscription(self, qos: str) -> None:
        """Recreate the subscription if the required topic, message type or reliability has changed.

        `qos` is reliable, best_effort or auto. Auto selects reliable if every publisher is reliable.
        """
        topic = IMAGE_TOPICS[self.camera]
        publishers = self._node.get_publishers_info_by_topic(topic)
        for suffix in () if publishers else TRANSPORT_SUFFIXES:
            if transport_publishers := self._node.get_publishers_info_by_topic(f"{self.topic}/{suffix}"):
                topic, publishers = f"{self.topic}/{suffix}", transport_publishers
                break
        self.publisher_infos = publishers
        self.is_from_bag = (
            any(publisher.node_name in BAG_PLAYER_NODE_NAMES for publisher in publishers)
            if publishers
            else self.is_from_bag
        )
        image_publishers = [publisher for publisher in publishers if publisher.topic_type in IMAGE_TYPES]
        if self._subscription and not image_publishers:
            return
        message_type = IMAGE_TYPES[image_publishers[0].topic_type] if image_publishers else Image
        # Best effort is compatible with every publisher, but loses large images even on localhost.
        all_reliable = all(
            publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE for publisher in image_publishers
        )
        self.is_reliable = all_reliable if qos == "auto" else qos == "reliable"
        if self._subscription_key != (topic, message_type, self.is_reliable):
            self._create_subscription(topic, message_type)

    def close(self) -> None:
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._subscription = self._last_sequence_number = None

    def _create_subscription(self, topic: str, message_type: type) -> None:
        self.close()
        self._subscription_key = topic, message_type, self.is_reliable
        reliability = ReliabilityPolicy.RELIABLE if self.is_reliable else ReliabilityPolicy.BEST_EFFORT
        self._subscription = self._node.create_subscription(
            message_type,
            topic,
            self._on_message_with_info if HAS_MESSAGE_INFO else self._on_message,
            QoSProfile(depth=QUEUE_DEPTHS[self.camera], reliability=reliability),
            # The default callback warns of incompatible QoS, which update_subscription corrects.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )
        resolved_topic, reliability_name = self._subscription.topic_name, reliability.name.lower()
        log.info("%s camera: %s, %s, %s", self.camera.value, resolved_topic, message_type.__name__, reliability_name)

    def _on_message_with_info(self, message: Any, info: dict[str, Any]) -> None:
        sequence_number = info.get("publication_sequence_number") if len(self.publisher_infos) == 1 else None
        if sequence_number and self._last_sequence_number:
            self.transport_loss_count += max(sequence_number - self._last_sequence_number - 1, 0)
        self._last_sequence_number = sequence_number
        received_ns = info.get("received_timestamp")  # 0 if the middleware does not report it
        self._on_message(message, max(time.time_ns() - received_ns, 0) if received_ns else 0)

    def _on_message(self, message: Any, queued_ns: int = 0) -> None:
        self.last_arrival_ns = time.monotonic_ns()
        self.stamp_age_s = (self._node.get_clock().now().nanoseconds - get_stamp_and_frame_id(message)[0]) / 1e9
        is_raw = isinstance(message, Image)
        self.image_format = (
            f"{message.width}x{message.height} {message.encoding}"
            if is_raw
            else get_video_format(message) or message.format
        )
        for frame in self._decoder.decode_message(message, self.last_arrival_ns):
            self.received_count += 1
            self._on_frame(replace(frame, queued_ns=queued_ns))
