"""A time series of one topic's values, with interpolation and its error at an image's time of exposure."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from misfit_ros.frames import SECOND_NS, Array

MIN_SAMPLE_INTERVAL_NS = 15_000_000
"""A sample that follows the previous one by less than this is redundant, and is not stored."""
SAME_CLOCK_TOLERANCE_NS = 2 * SECOND_NS
"""Largest disagreement between stamps and arrival times at which a camera and a topic are assumed to share a clock."""
MAX_INTERPOLATION_GAP_NS = 3 * SECOND_NS // 2
"""Longest interval between two samples across which values are interpolated."""
RATE_BASELINE_NS = SECOND_NS // 2
"""Minimum interval over which the rate of change before a held sample is measured, so that noise does not dominate."""


class ExposureTime(NamedTuple):
    """The time at which an image was exposed, on both clocks by which a series can be indexed."""

    stamp_ns: int
    """The time on the clock of the position fixes' stamps."""
    arrival_ns: int
    """The time at which a position fix for that instant would arrive."""
    error_s: float = 0.0
    """Standard deviation of both."""


class Dynamics(NamedTuple):
    """How a quantity typically changes, in its own unit (metres or degrees) and seconds."""

    max_age_s: float
    """Longest time for which the nearest sample stands in if interpolation is impossible."""
    rate: float
    acceleration: float
    moves_abruptly: bool = False
    """Whether all of a change may happen at any instant between two samples, as when a gimbal slews."""


class Interval(NamedTuple):
    """Two samples of a series, and an instant's position relative to them."""

    start: Array
    end: Array
    duration_s: float
    fraction: float
    """The weight of `end` in the value at the instant, from 0 to 1."""
    age_s: float
    """The time from the instant to the nearest sample, or 0 if it lies between the two and can be interpolated."""

    def interpolate(self) -> Array:
        return self.start + (self.end - self.start) * self.fraction

    def estimate_error(self, change: float, dynamics: Dynamics, time_error_s: float) -> float:
        """Return the standard deviation that age, interpolation and timing add, for a `change` from start to end."""
        rate = abs(change) / self.duration_s if self.duration_s else dynamics.rate
        weight = self.fraction * (1 - self.fraction)
        # An abrupt movement adds to the current one, whereas an aircraft's speed changes slowly.
        drift_rate = rate + dynamics.rate if dynamics.moves_abruptly and self.duration_s else max(rate, dynamics.rate)
        return math.hypot(
            drift_rate * self.age_s,
            dynamics.acceleration / 2 * weight * self.duration_s**2,
            dynamics.moves_abruptly * change * math.sqrt(weight) * min(self.duration_s, 1),
            rate * time_error_s,
        )


class TimeSeries:
    """Fixed-length vectors with stamps, kept for at least `retention_ns`, or indefinitely if that is None.

    Samples are ordered by arrival time, so their stamps may jump or use a different clock from the cameras.
    """

    def __init__(self, retention_ns: int | None) -> None:
        self._retention_ns = retention_ns
        self._arrivals_ns, self._stamps_ns, self._values = array("q"), array("q"), array("d")
        self._is_stamped = False

    def __len__(self) -> int:
        return len(self._stamps_ns)

    def add_sample(self, stamp_ns: int, arrival_ns: int, values: Sequence[float] | Array) -> None:
        """Append the finite `values`, unless they are redundant. If `stamp_ns` is 0, `arrival_ns` replaces it."""
        self._is_stamped, stamp_ns = stamp_ns != 0, stamp_ns or arrival_ns
        if self._stamps_ns and 0 <= stamp_ns - self._stamps_ns[-1] < MIN_SAMPLE_INTERVAL_NS:
            return
        self._arrivals_ns.append(max(arrival_ns, *self._arrivals_ns[-1:], 0))
        self._stamps_ns.append(stamp_ns)
        self._values.extend(values)
        if self._retention_ns and arrival_ns - self._arrivals_ns[0] > 2 * self._retention_ns:
            expired_count = bisect_left(self._arrivals_ns, arrival_ns - self._retention_ns)
            del (
                self._arrivals_ns[:expired_count],
                self._stamps_ns[:expired_count],
                self._values[: expired_count * len(values)],
            )

    def convert_to_stamp(self, arrival_ns: int) -> int:
        """Return the stamp that a sample arriving at `arrival_ns` would have. The series must not be empty."""
        index = self._find_nearest_arrival(arrival_ns)
        return arrival_ns - self._arrivals_ns[index] + self._stamps_ns[index]

    def find_latest(self, exposure: ExposureTime, max_age_s: float = math.inf) -> Array | None:
        """Return the last sample before `exposure`, or else the first; None if it is more than `max_age_s` away."""
        if not self._stamps_ns:
            return None
        index = max(bisect_right(self._arrivals_ns, exposure.arrival_ns) - 1, 0)
        is_recent = abs(exposure.arrival_ns - self._arrivals_ns[index]) <= max_age_s * SECOND_NS
        return self._get_row(index) if is_recent else None

    def find_interval(self, exposure: ExposureTime, max_age_s: float) -> Interval | None:
        """Return the samples around `exposure`, or else an interval that ends at the nearest sample.

        Returns None if that sample is more than `max_age_s` away. The exposure's stamp is used if it is on this topic's
        clock, and its arrival time otherwise.
        """
        stamps_ns, last_index = self._stamps_ns, len(self._stamps_ns) - 1
        if last_index < 0:
            return None
        index = self._find_nearest_arrival(exposure.arrival_ns)
        time_ns = exposure.arrival_ns - self._arrivals_ns[index] + stamps_ns[index]
        if self._is_stamped and abs(exposure.stamp_ns - time_ns) < SAME_CLOCK_TOLERANCE_NS:
            time_ns = exposure.stamp_ns
        while index and time_ns < stamps_ns[index] > stamps_ns[index - 1]:
            index -= 1
        while index < last_index and stamps_ns[index] < stamps_ns[index + 1] <= time_ns:
            index += 1
        next_index = min(index + 1, last_index)
        before_ns, after_ns = stamps_ns[index], stamps_ns[next_index]
        if before_ns <= time_ns < after_ns <= before_ns + MAX_INTERPOLATION_GAP_NS:
            return self._create_interval(index, next_index, (time_ns - before_ns) / (after_ns - before_ns), 0)
        age_ns, index = min((abs(time_ns - before_ns), index), (abs(after_ns - time_ns), next_index))
        if age_ns > max_age_s * SECOND_NS:
            return None
        start_index = index
        while (
            start_index
            and stamps_ns[start_index - 1] < stamps_ns[start_index]
            and stamps_ns[index] - stamps_ns[start_index] < RATE_BASELINE_NS
        ):
            start_index -= 1
        return self._create_interval(start_index, index, 1, age_ns / SECOND_NS)

    def _create_interval(self, start_index: int, end_index: int, fraction: float, age_s: float) -> Interval:
        duration_s = (self._stamps_ns[end_index] - self._stamps_ns[start_index]) / SECOND_NS
        return Interval(self._get_row(start_index), self._get_row(end_index), duration_s, fraction, age_s)

    def _find_nearest_arrival(self, arrival_ns: int) -> int:
        index = min(bisect_left(self._arrivals_ns, arrival_ns), len(self._arrivals_ns) - 1)
        if index and arrival_ns - self._arrivals_ns[index - 1] < self._arrivals_ns[index] - arrival_ns:
            index -= 1
        return index

    def _get_row(self, index: int) -> Array:
        width = len(self._values) // len(self._stamps_ns)
        return np.array(self._values[index * width : (index + 1) * width])
