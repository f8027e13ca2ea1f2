"""Congestion control for the topics that cross a radio link, based on the acknowledgements of reliable DDS.

Subscribers need no cooperation. The slowest reliable subscriber of a topic sets that topic's rate.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from rclpy.duration import Duration
from rclpy.publisher import Publisher

log = logging.getLogger(__name__)
MIN_WINDOW_BYTES, INITIAL_WINDOW_BYTES = 4_000, 16_000
TARGET_QUEUEING_DELAY_S, MAX_QUEUEING_DELAY_S = 0.15, 0.3
"""Delays beyond the round-trip time: an acknowledgement is prompt within the first, and late after the second."""
MAX_ROUND_TRIP_S = 0.3
"""The limit on the round-trip estimate, which on a very slow link includes the transmission time."""
ACK_TIMEOUT_RATIO, MAX_ACK_TIMEOUT_S = 1.4, 2.0
"""The timeout is the late threshold times this ratio, and grows by the ratio with each consecutive timeout."""
WINDOW_DECREASE, WINDOW_INCREASE, SLOW_START_INCREASE = 0.7, 1.05, 1.25
"""An overshoot is costly, because DDS resends a lost datagram once for each heartbeat that was queued behind it."""
DELAYED_WINDOW_DECREASE = 0.9
"""Applies to an acknowledgement that is neither prompt nor late, which usually follows one retransmission."""
SLOW_START_MAX_DELAY_S = 0.15
"""Slow start needs every recent message to be acknowledged at its first heartbeat, which rules out packet loss."""
CONGESTION_HOLD_S = 15.0
"""How long a channel counts as congested after a late acknowledgement, and how long slow start stays off."""
BUSY_POLL_PERIOD_S, IDLE_POLL_PERIOD_S = 0.02, 0.2


class Channel:
    """A reliable publisher with a congestion window: the number of bytes that its subscribers acknowledge in time.

    The window grows with each prompt acknowledgement and shrinks with each late one. It therefore also shrinks under
    packet loss, which destroys a long datagram more often than a short one. The caller must hold `Link.lock`.
    """

    def __init__(self, publisher: Publisher, window_bytes: int) -> None:
        self.publisher, self.window_bytes = publisher, window_bytes
        self.in_flight_bytes = 0
        """The bytes that are neither acknowledged nor timed out."""
        self.is_acknowledged = True
        """Whether every subscriber has acknowledged every message."""
        self.published_s = self.acknowledged_s = self._late_s = self._slow_start_s = -math.inf
        self._round_trip_s = MAX_ROUND_TRIP_S
        self._unacknowledged_s = 0.0
        """A lower bound on the last message's acknowledgement delay, which a stall of this process cannot raise."""
        self._timeout_count = 0

    @property
    def is_congested(self) -> bool:
        return time.monotonic() - self._late_s < CONGESTION_HOLD_S

    def publish(self, message: Any, size_bytes: int) -> None:
        self.publisher.publish(message)
        self.in_flight_bytes += size_bytes
        self.is_acknowledged, self.published_s, self._unacknowledged_s = False, time.monotonic(), 0.0

    def poll_acknowledgements(self) -> None:
        """Update the window and the bytes in flight, without blocking."""
        if self.is_acknowledged:
            return
        delay_s, late_threshold_s = time.monotonic() - self.published_s, self._round_trip_s + MAX_QUEUEING_DELAY_S
        if self.publisher.wait_for_all_acked(Duration()):  # it holds the GIL, so the timeout must be zero
            if self._unacknowledged_s <= self._round_trip_s + TARGET_QUEUEING_DELAY_S:
                self._round_trip_s = min(self._round_trip_s, self._unacknowledged_s)
                self._increase_window()
            elif self._unacknowledged_s <= late_threshold_s:
                self.window_bytes = max(round(DELAYED_WINDOW_DECREASE * self.window_bytes), MIN_WINDOW_BYTES)
            self.is_acknowledged, self.in_flight_bytes, self._timeout_count = True, 0, 0
            self.acknowledged_s = time.monotonic()
            return
        if self._unacknowledged_s <= late_threshold_s < delay_s:
            self._decrease_window()
        self._unacknowledged_s = delay_s
        if delay_s > SLOW_START_MAX_DELAY_S:
            self._slow_start_s = time.monotonic() + CONGESTION_HOLD_S
        timeout_s = min(late_threshold_s * ACK_TIMEOUT_RATIO ** min(self._timeout_count + 1, 10), MAX_ACK_TIMEOUT_S)
        if self.in_flight_bytes and delay_s > timeout_s:
            self._decrease_window()
            self.in_flight_bytes, self._timeout_count = 0, self._timeout_count + 1

    def _increase_window(self) -> None:
        """Grow the window, but not beyond twice the acknowledged bytes, which are all that was measured."""
        is_slow_start = time.monotonic() >= self._slow_start_s
        increased_bytes = self.window_bytes * (SLOW_START_INCREASE if is_slow_start else WINDOW_INCREASE)
        limit_bytes = max(2 * self.in_flight_bytes, INITIAL_WINDOW_BYTES, self.window_bytes)
        self.window_bytes = round(min(increased_bytes, limit_bytes))

    def _decrease_window(self) -> None:
        used_bytes = min(self.window_bytes, max(self.in_flight_bytes, INITIAL_WINDOW_BYTES))
        self.window_bytes = max(round(WINDOW_DECREASE * used_bytes), MIN_WINDOW_BYTES)
        self._late_s = time.monotonic()


class Link:
    """The channels that share one radio link, and the thread that polls their acknowledgements."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        """Guards the channels."""
        self._channels: list[Channel] = []
        self._is_closed = self._is_busy = False
        self._thread: threading.Thread | None = None

    def create_channel(self, publisher: Publisher, window_bytes: int = INITIAL_WINDOW_BYTES) -> Channel:
        self._channels.append(Channel(publisher, window_bytes))
        return self._channels[-1]

    @property
    def congested_window_bytes(self) -> float:
        """The smallest window of any congested channel, or infinity if there is none."""
        return min((channel.window_bytes for channel in self._channels if channel.is_congested), default=math.inf)

    def start(self, publish_queued: Callable[[], bool]) -> None:
        """Start the thread. It calls `publish_queued` under the lock, which returns whether messages are waiting."""
        self._thread = threading.Thread(target=self._run_loop, args=[publish_queued], name="link", daemon=True)
        self._thread.start()

    def wake_thread(self) -> None:
        """Make the thread poll at the faster rate. Call this under the lock, after publishing or queueing."""
        if not self._is_busy:
            self.lock.notify()

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.lock.notify()
        if self._thread:
            self._thread.join()

    def _run_loop(self, publish_queued: Callable[[], bool]) -> None:
        with self.lock:
            while not self._is_closed:
                try:
                    for channel in self._channels:
                        channel.poll_acknowledgements()
                    self._is_busy = publish_queued() or any(channel.in_flight_bytes for channel in self._channels)
                except Exception:  # an exception must not stop the thread and lose all later alerts
                    log.exception("unexpected error in the link thread; please report it")
                    self._is_busy = False
                self.lock.wait(BUSY_POLL_PERIOD_S if self._is_busy else IDLE_POLL_PERIOD_S)
