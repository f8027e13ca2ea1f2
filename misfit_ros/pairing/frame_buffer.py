"""Per-camera queue of frames that wait for pairing, with stamp validation and frame rate estimation."""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

from misfit_ros.frames import SECOND_NS, Frame

MAX_REORDER_NS = SECOND_NS // 4
"""Largest stamp decrease that is treated as an out-of-order frame rather than a backward time jump."""
MIN_FORWARD_JUMP_NS = SECOND_NS // 4
"""Smallest unexplained stamp increase that is treated as a possible step of the camera's clock."""
MAX_CONSECUTIVE_REJECTIONS = 2
"""Number of consecutive non-increasing stamps to reject before assuming a time jump or constant stamps."""


@dataclass(eq=False)
class TimedFrame:
    """A queued frame with the time used to pair it and its output state."""

    frame: Frame
    time_ns: int
    """The frame's time on its own camera's clock, before offset correction."""
    used: bool = False
    """Whether the frame has been in a pair that produces an output image."""
    emitted: bool = False
    """Whether the frame has been in any pair, including a detection-only pair."""
    is_forward_jump: bool = False
    """Whether the stamp skipped ahead, and implies a lower latency than any earlier frame of this camera had."""


class FrameBuffer:
    """One camera's queue of unpaired frames, in increasing time order.

    With `use_arrival_time`, frame times come from arrival times instead of stamps.
    """

    def __init__(self, use_arrival_time: bool) -> None:
        self.queue: deque[TimedFrame] = deque()
        self.newest: TimedFrame | None = None
        self.period_ns = 0
        """Median of the recent frame intervals; 0 until two frames have arrived."""
        self.unstamped = False
        """Whether the stamps are zero or constant, so that arrival times replace them."""
        self.partner_silence_ns = 0
        """Time for which this camera has delivered frames since the other camera's last frame."""
        self._use_arrival_time = use_arrival_time
        self._intervals_ns: deque[int] = deque(maxlen=15)
        self._rejection_count = 0
        self._min_transit_ns: int | None = None
        """Minimum of arrival time minus frame time: the lowest latency, plus the constant between the two clocks."""

    def is_backward_jump(self, frame: Frame) -> bool:
        """Return whether `frame` starts a new time base, as when a bag loops or constant stamps begin to change."""
        if self.newest is None or self._use_arrival_time:
            return False
        stamp_decrease_ns = self.newest.frame.stamp_ns - frame.stamp_ns
        if self.unstamped:
            return stamp_decrease_ns != 0
        return stamp_decrease_ns > MAX_REORDER_NS or (
            stamp_decrease_ns > 0 and self._rejection_count >= MAX_CONSECUTIVE_REJECTIONS
        )

    def enqueue_frame(self, frame: Frame, other_arrival_ns: int) -> TimedFrame | None:
        """Append `frame` to the queue and return its entry, or return None if it is a duplicate or out of order.

        `other_arrival_ns` is the arrival time of the other camera's newest frame.
        """
        timed_frame = TimedFrame(frame, frame.arrival_ns if self._use_arrival_time else frame.stamp_ns)
        if previous := self.newest:
            has_constant_stamp = frame.stamp_ns == previous.frame.stamp_ns and (
                frame.stamp_ns == 0 or self._rejection_count >= MAX_CONSECUTIVE_REJECTIONS
            )
            if self._use_arrival_time or self.unstamped or has_constant_stamp:
                self.unstamped = not self._use_arrival_time
                timed_frame.time_ns = previous.time_ns + max(frame.arrival_ns - previous.frame.arrival_ns, 1)
            elif timed_frame.time_ns <= previous.time_ns:
                self._rejection_count += 1
                return None
            self._intervals_ns.append(timed_frame.time_ns - previous.time_ns)
            self.period_ns = median_low(self._intervals_ns)
            # Neither a pause of both cameras nor a burst of queued frames counts towards the other camera's timeout.
            self.partner_silence_ns += min(
                frame.arrival_ns - max(previous.frame.arrival_ns, other_arrival_ns), 2 * self.period_ns
            )
        self._rejection_count = 0
        timed_frame.is_forward_jump = self._detect_forward_jump(timed_frame)
        self.newest = timed_frame
        self.queue.append(timed_frame)
        return timed_frame

    def find_most_redundant_index(self) -> int:
        """Return the index of the interior queue entry whose removal leaves the shortest gap in time."""
        times_ns = [timed_frame.time_ns for timed_frame in self.queue]
        return min(range(1, len(times_ns) - 1), key=lambda index: times_ns[index + 1] - times_ns[index - 1])

    def _detect_forward_jump(self, timed_frame: TimedFrame) -> bool:
        """Update the minimum transit time with the next frame, and return that frame's `is_forward_jump`.

        Latency changes arrival times but not stamp intervals. A camera that discards a backlog does skip stamps, but
        only returns to its earlier latency.
        """
        transit_ns = timed_frame.frame.arrival_ns - timed_frame.frame.queued_ns - timed_frame.time_ns
        if self.newest is None or self._min_transit_ns is None:
            self._min_transit_ns = transit_ns
            return False
        skipped_ns = timed_frame.time_ns - self.newest.time_ns - self.period_ns
        transit_decrease_ns = self._min_transit_ns - transit_ns
        self._min_transit_ns = min(self._min_transit_ns, transit_ns)
        return min(skipped_ns, transit_decrease_ns) > MIN_FORWARD_JUMP_NS
