"""The priority queue in front of fusion/alerts: positions before crops, and strong alerts before weak ones."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from rclpy.duration import Duration
from rclpy.publisher import Publisher
from std_msgs.msg import Header

from misfit_ros.hot_spots import HotSpot
from misfit_ros.imaging.link_codecs import recompress_jpeg
from misfit_ros.ros.detection_messages import build_alert_message
from misfit_ros.ros.link import INITIAL_WINDOW_BYTES, MIN_WINDOW_BYTES, Link

log = logging.getLogger(__name__)
MAX_QUEUED_ALERTS = 2_000
"""At 12 kB each, they take at most 24 MB."""
STORED_ALERT_PERIOD_S = 0.05
"""Alerts that were stored for lack of a subscriber are paced, so that they do not overflow its queue."""
MAX_POSITION_WAIT_S = 0.25
"""An alert that has waited this long for room for its crop is published without the crop."""
POSITION_BYTES = 450
"""The size on the network of an alert without a crop."""
MAX_WINDOW_BYTES = 64_000
"""Limits a burst of alerts on a link that has become slow since the last one."""
RETRY_PERIOD_S = 1.0
HISTORY_TIMEOUT_S = 1.5
"""The time in which a new subscriber must acknowledge the transient-local history."""


@dataclass(eq=False)
class _QueuedAlert:
    hot_spot: HotSpot
    crop_jpeg: bytes
    header: Header
    is_retraction: bool
    is_stored: bool = False
    """Whether it has been queued while there was no subscriber."""
    is_position_published: bool = False
    queued_s: float = field(default_factory=time.monotonic)
    retry_s: float = -math.inf

    def __post_init__(self) -> None:
        self.sort_key = self.hot_spot.sort_key


_get_priority = attrgetter("is_position_published", "sort_key", "is_stored")
"""The key that sorts the most important alert first."""


class AlertQueue:
    """Holds alerts until there is a subscriber and the link has room, because DDS itself delivers only in order.

    On a fast link each alert is one message. On a slow one it is published without its crop, and again with the crop
    when no position is waiting. Transient-local durability cannot replace the queue: its history is short, and a
    volatile subscriber does not get it.
    """

    def __init__(self, link: Link, publisher: Publisher) -> None:
        self._link, self._channel = link, link.create_channel(publisher)
        self._alerts: dict[int, _QueuedAlert] = {}
        """The queued alert of each track, oldest first. A retraction or a new alert replaces the one before."""
        self._best_in_flight_key: tuple[float, float] = (math.inf, 0)
        self._next_stored_s = -math.inf
        self._history: deque[tuple[_QueuedAlert, int]] = deque(maxlen=publisher.qos_profile.depth)
        """The alert and the size in bytes of each message in the publisher's history."""
        self._subscriber_count = 0
        self._joined_s = math.inf
        """When a subscriber joined that has not yet acknowledged a long history."""

    @property
    def is_busy(self) -> bool:
        """Whether alerts are in flight, or waiting for the link. The caller must hold `Link.lock`."""
        return bool(self._channel.in_flight_bytes or (self._alerts and self._has_subscribers()))

    def put(self, hot_spot: HotSpot, crop_jpeg: bytes, header: Header, *, is_retraction: bool = False) -> None:
        """Queue an alert, and publish at once whatever the link has room for."""
        with self._link.lock:
            alert = _QueuedAlert(hot_spot, crop_jpeg, header, is_retraction, is_stored=not self._has_subscribers())
            self._alerts[hot_spot.track_id] = alert
            if len(self._alerts) > MAX_QUEUED_ALERTS:
                del self._alerts[max(self._alerts.values(), key=_get_priority).hot_spot.track_id]
                log.warning("discarding the weakest of %d alerts that no subscriber has received", MAX_QUEUED_ALERTS)
            self.publish_queued(with_crop_updates=False)  # they would cost the caller's thread a recompression
            self._link.wake_thread()

    def publish_queued(self, *, with_crop_updates: bool = True) -> bool:
        """Publish alerts while the link has room, and return whether any wait for it. Hold `Link.lock`."""
        if not (self._alerts and self._has_subscribers()):
            return False
        while (alert := self._select_alert()) and (with_crop_updates or not alert.is_position_published):
            try:
                if not self._try_publish(alert):
                    break
            except Exception:
                alert.retry_s = time.monotonic() + RETRY_PERIOD_S
                log.exception("could not publish an alert; it is stored for a retry")
        return bool(self._alerts)

    def detect_stalled_history(self) -> bool:
        """Return whether a new subscriber is too slow for the history. Call this several times a second.

        DDS sends the whole history at once, in datagrams of 64 kB that a lossy link rarely delivers, and every new
        alert waits behind it. The remedy is `replace_publisher`.
        """
        with self._link.lock:
            publisher, now_s = self._channel.publisher, time.monotonic()
            subscriber_count = publisher.get_subscription_count()
            if (
                subscriber_count > self._subscriber_count
                and sum(size for _, size in self._history) > INITIAL_WINDOW_BYTES
            ):
                self._joined_s = min(self._joined_s, now_s)
            self._subscriber_count = subscriber_count
            if self._joined_s < math.inf and (
                self._channel.acknowledged_s > self._joined_s or publisher.wait_for_all_acked(Duration())
            ):
                self._joined_s = math.inf
            return now_s - self._joined_s > HISTORY_TIMEOUT_S

    def replace_publisher(self, publisher: Publisher) -> None:
        """Switch to a new `publisher`, and queue the last alert of each track in the old one's history again."""
        with self._link.lock:
            published_alerts = {alert.hot_spot.track_id: alert for alert, _ in self._history}
            self._alerts = published_alerts | self._alerts
            for alert in self._alerts.values():
                if alert.is_position_published:
                    alert.is_position_published, alert.is_stored = False, True
            self._history.clear()
            self._channel.publisher, self._joined_s = publisher, math.inf
            self._link.wake_thread()

    def _has_subscribers(self) -> bool:
        return bool(self._channel.publisher.get_subscription_count())

    def _select_alert(self) -> _QueuedAlert | None:
        """Return the most important alert that is due, but no crop while a stored position waits for its turn."""
        now_s = time.monotonic()
        alerts = [alert for alert in self._alerts.values() if alert.retry_s <= now_s]
        if now_s < self._next_stored_s:
            alerts = [alert for alert in alerts if not (alert.is_stored or alert.is_position_published)]
        return min(alerts, key=_get_priority, default=None)

    def _try_publish(self, alert: _QueuedAlert) -> bool:
        """Publish `alert` whole, or its position or its crop, and return False if the link has no room for that."""
        channel, now_s = self._channel, time.monotonic()
        window_bytes = min(channel.window_bytes, self._link.congested_window_bytes, MAX_WINDOW_BYTES)
        is_slow, crop_jpeg = window_bytes < INITIAL_WINDOW_BYTES, alert.crop_jpeg
        if not channel.in_flight_bytes:
            self._best_in_flight_key = (math.inf, 0)
        has_room = channel.in_flight_bytes + POSITION_BYTES + len(crop_jpeg) <= window_bytes
        if alert.is_position_published:
            # A lost crop blocks the positions behind it, so a slow link carries one short crop at a time.
            if not (channel.is_acknowledged if is_slow else has_room):
                return False
            if is_slow:
                crop_jpeg = recompress_jpeg(crop_jpeg, max(round(window_bytes / 2), MIN_WINDOW_BYTES))
        else:
            if is_slow or (not alert.is_stored and now_s - alert.queued_s > MAX_POSITION_WAIT_S):
                crop_jpeg, has_room = b"", channel.in_flight_bytes + POSITION_BYTES <= window_bytes
            if not (has_room or alert.sort_key < self._best_in_flight_key):
                return False

        message = build_alert_message(alert.hot_spot, crop_jpeg, alert.header, is_retraction=alert.is_retraction)
        message.crop_update = alert.is_position_published
        channel.publish(message, POSITION_BYTES + len(crop_jpeg))
        self._history.append((alert, POSITION_BYTES + len(crop_jpeg)))
        if not alert.is_position_published:
            self._best_in_flight_key = min(self._best_in_flight_key, alert.sort_key)
            if alert.is_stored:
                self._next_stored_s = now_s + STORED_ALERT_PERIOD_S
        alert.is_position_published = True
        if crop_jpeg or not alert.crop_jpeg:
            del self._alerts[alert.hot_spot.track_id]
        return True
