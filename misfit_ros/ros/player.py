"""A bag player for systems where `ros2 bag play` is not installed."""

import logging
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node
from rosgraph_msgs.msg import Clock

from misfit_ros.errors import RecordingError
from misfit_ros.imaging.video_packets import CAMERA_MESSAGE_TYPES
from misfit_ros.recordings.bags.messages import BagTopic
from misfit_ros.recordings.bags.reader import BagReader
from misfit_ros.ros.messages import build_time_message
from misfit_ros.ros.playback_clock import PlaybackClock

log = logging.getLogger(__name__)
QUEUE_DEPTH = 30
DISCOVERY_DELAY_S = 1.0
LOOP_PAUSE_S = 0.05


class BagPlayer:
    """Publishes every topic of a bag whose message type is installed, reliably and under its recorded name.

    If the bag has camera topics, its recorded fusion/ topics are skipped, so that they do not mix with a running node's
    outputs. With `publish_clock`, the recorded times are published on /clock.
    """

    def __init__(self, bag: BagReader, publish_clock: bool = False) -> None:
        self.node = Node("misfit_player", start_parameter_services=False)
        self._bag = bag
        self._clock_publisher = self.node.create_publisher(Clock, "/clock", QUEUE_DEPTH) if publish_clock else None
        self._publishers: dict[BagTopic, Any] = {}
        has_camera_topics = any(
            topic.type in CAMERA_MESSAGE_TYPES and "/fusion/" not in topic.name for topic in bag.message_counts
        )
        for topic, count in bag.message_counts.items():
            if (
                count
                and not (publish_clock and topic.name == "/clock")
                and not (has_camera_topics and "/fusion/" in topic.name)
            ):
                self._create_publisher(topic)
        self.message_count = sum(bag.message_counts[topic] for topic in self._publishers)
        if not self.message_count:
            raise RecordingError(f"{bag.path} contains no message of an installed type that can be published")

    def wait_for_subscribers(self, require_image_subscribers: bool = False) -> None:
        """Wait for DDS discovery, because a subscriber misses messages published before it is discovered.

        With `require_image_subscribers`, first block until every image topic has a subscriber.
        """
        image_publishers = [
            publisher for topic, publisher in self._publishers.items() if topic.type in CAMERA_MESSAGE_TYPES
        ]
        while require_image_subscribers and not all(
            publisher.get_subscription_count() for publisher in image_publishers
        ):
            time.sleep(0.1)
        time.sleep(DISCOVERY_DELAY_S)

    def play_messages(self, speed: float = 1.0) -> Iterator[None]:
        """Publish the bag once at `speed` times the recorded rate, yielding after each message."""
        clock = PlaybackClock(speed)
        for message in self._bag.read_messages({topic.name for topic in self._publishers}):
            if message.topic not in self._publishers:
                continue
            data = message.cdr_data
            clock.sleep_until(message.arrival_ns)
            if self._clock_publisher:
                self._clock_publisher.publish(Clock(clock=build_time_message(message.arrival_ns)))
            self._publishers[message.topic].publish(data)
            yield
        time.sleep(LOOP_PAUSE_S)

    def close(self) -> None:
        for publisher in self._publishers.values():
            publisher.wait_for_all_acked(Duration(seconds=1))
        self.node.destroy_node()

    def _create_publisher(self, topic: BagTopic) -> None:
        module_name, _, class_name = topic.type.replace("/", ".").rpartition(".")
        try:
            if module_name.count(".") != 1 or not module_name.endswith(".msg"):
                raise ImportError("not a message type")
            message_type = getattr(import_module(module_name), class_name)
            self._publishers[topic] = self.node.create_publisher(message_type, topic.name, QUEUE_DEPTH)
        except Exception as error:  # rclpy's exceptions for invalid names and types have no common base class
            log.warning("skipping topic %s of type %s: %s", topic.name, topic.type, error)
