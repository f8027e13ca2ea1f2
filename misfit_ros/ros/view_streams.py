"""The operator's view as JPEG and H.264 streams, at the size and rate that the link carries after the alerts."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import ReliabilityPolicy
from std_msgs.msg import Header

from misfit_ros import views
from misfit_ros.imaging.link_codecs import H264Encoder, VideoPacket
from misfit_ros.pipeline import Result
from misfit_ros.ros.alert_queue import AlertQueue
from misfit_ros.ros.link import INITIAL_WINDOW_BYTES, Link
from misfit_ros.ros.messages import build_jpeg_message

MAX_ALERT_PRECEDENCE_S = 0.35
"""On a congested link, alerts hold back the next image until this long after the previous one."""
INITIAL_IMAGE_BYTES = 6_000
"""The first images are small, because they share a link of unknown capacity with the first alerts."""
KEY_FRAME_PERIOD_S = 3.0
"""For viewers that join behind a bridge or open a recording, which the publisher cannot detect."""


class ViewStream(ABC):
    """Publishes the view when the previous image is acknowledged or timed out, so that no image is ever queued."""

    initial_window_bytes = INITIAL_IMAGE_BYTES

    def __init__(self, node: Node, link: Link, publisher: Publisher, alert_queue: AlertQueue | None) -> None:
        self._node, self._link, self._alert_queue = node, link, alert_queue
        self._channel = link.create_channel(publisher, self.initial_window_bytes)
        self._next_image_s = 0.0

    def publish_view(self, result: Result, header: Header) -> None:
        """Encode and publish the view of `result`, if the topic has a subscriber and an image is due."""
        view, now_s = result.settings.view, time.monotonic()
        if not self._channel.publisher.get_subscription_count() or now_s < self._next_image_s:
            return
        with self._link.lock:
            self._channel.poll_acknowledgements()
            window_bytes = self._get_window_bytes(now_s)
        if not window_bytes:
            return
        # Advancing the deadline by a fixed period keeps the mean rate at jpeg_max_hz for any camera rate.
        self._next_image_s = max(self._next_image_s, now_s - 0.5 / view.jpeg_max_hz) + 1 / view.jpeg_max_hz
        message = self._encode_message(result, header, min(window_bytes, 1000 * view.jpeg_max_kb))
        with self._link.lock:
            self._channel.publish(message, len(message.data))
            self._link.wake_thread()

    def _get_window_bytes(self, now_s: float) -> int:
        """Return the size limit of an image that is published at `now_s`, or 0 if the link has no room for one."""
        channel, congested_window_bytes = self._channel, self._link.congested_window_bytes
        if channel.in_flight_bytes:
            return 0
        if math.isinf(congested_window_bytes):
            return channel.window_bytes
        # A best-effort subscriber acknowledges nothing, so only the other topics measure its link.
        is_unmeasured = any(
            subscription.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
            for subscription in self._node.get_subscriptions_info_by_topic(channel.publisher.topic_name)
        )
        has_alerts = self._alert_queue is not None and self._alert_queue.is_busy
        if (is_unmeasured or has_alerts) and now_s - channel.published_s < MAX_ALERT_PRECEDENCE_S:
            return 0
        return int(min(channel.window_bytes, congested_window_bytes)) if is_unmeasured else channel.window_bytes

    @abstractmethod
    def _encode_message(self, result: Result, header: Header, max_bytes: int) -> Any:
        """Return the view of `result` as a message whose `data` has about `max_bytes` at most."""


class JpegStream(ViewStream):
    """Publishes the view as JPEG."""

    def _encode_message(self, result: Result, header: Header, max_bytes: int) -> Any:
        view = replace(result.settings.view, jpeg_max_kb=max_bytes // 1000)
        return build_jpeg_message(views.radio_jpeg(result, view), header)


class H264Stream(ViewStream):
    """Publishes the view as H.264, in the messages that `build_message` makes."""

    initial_window_bytes = INITIAL_WINDOW_BYTES
    """A smaller window would grow at once, and each growth of the encoder's budget costs a key frame."""

    def __init__(
        self,
        node: Node,
        link: Link,
        publisher: Publisher,
        alert_queue: AlertQueue | None,
        build_message: Callable[[VideoPacket, Header], Any],
    ) -> None:
        super().__init__(node, link, publisher, alert_queue)
        self._build_message = build_message
        self._encoder = H264Encoder()
        self._subscriber_count = 0
        self._next_key_frame_s = 0.0

    def publish_view(self, result: Result, header: Header) -> None:
        subscriber_count = self._channel.publisher.get_subscription_count()
        if subscriber_count > self._subscriber_count:
            self._next_key_frame_s = 0.0
        elif self._subscriber_count and not subscriber_count:
            self._encoder = H264Encoder()  # frees the codec, and lets the next stream have another size
        self._subscriber_count = subscriber_count
        super().publish_view(result, header)

    def _encode_message(self, result: Result, header: Header, max_bytes: int) -> Any:
        view, now_s = result.settings.view, time.monotonic()
        # The history holds one packet, so a subscriber may never get an unacknowledged one that this frame replaces.
        force_key_frame = now_s >= self._next_key_frame_s or not self._channel.is_acknowledged
        image = views.render(result, view, view.jpeg_max_side_px)
        packet = self._encoder.encode_image(image, max_bytes, force_key_frame=force_key_frame)
        if packet.is_key_frame:
            self._next_key_frame_s = now_s + KEY_FRAME_PERIOD_S
        return self._build_message(packet, header)
