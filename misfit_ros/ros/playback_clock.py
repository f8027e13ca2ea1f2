"""Real-time pacing for the playback of recorded messages."""

import time

MAX_LAG_S = 0.1


class PlaybackClock:
    """Paces playback at `speed` times the recorded rate.

    After a stall it catches up by at most MAX_LAG_S, so that subscribers do not receive a burst.
    """

    def __init__(self, speed: float = 1.0) -> None:
        self._speed = speed
        self._deadline_s = 0.0
        self._last_recorded_ns: int | None = None

    def sleep_until(self, recorded_ns: int) -> None:
        """Sleep until the message recorded at `recorded_ns` is due. A backward time step adds no delay."""
        now_s = time.monotonic()
        if self._last_recorded_ns is None:
            self._deadline_s = now_s
        else:
            step_s = max(recorded_ns - self._last_recorded_ns, 0) / 1e9 / self._speed
            self._deadline_s = max(self._deadline_s + step_s, now_s - MAX_LAG_S)
        self._last_recorded_ns = recorded_ns
        time.sleep(max(self._deadline_s - now_s, 0))
