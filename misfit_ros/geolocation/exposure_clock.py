"""Estimation of a pair's time of exposure on the navigation clock, when a camera's clock may disagree with it."""

from misfit_ros.frames import SECOND_NS, Pair
from misfit_ros.geolocation.time_series import ExposureTime, TimeSeries

MIN_LATENCY_S, MAX_LATENCY_S = -0.5, 2.0
"""The range of image latency, relative to that of the fixes, in which an image's stamp is used."""
TYPICAL_LATENCY_S = 0.3
"""The latency up to which a stamp needs no further evidence."""
MAX_POSSIBLE_LATENCY_S = 5.0
ARRIVAL_TIME_ERROR_S = 0.15
"""Standard deviation of a time of exposure that is taken from the arrival time."""
COVERAGE_FACTOR = 2.0
"""The number of standard deviations within which a rejected but possible time of exposure must lie."""
CORRECTION_TIMEOUT_NS = 10 * SECOND_NS


class ExposureClock:
    """Chooses between the visible camera's clock, the thermal camera's clock and the arrival time.

    The pairer measures the offset between the cameras, but not which one is wrong. Arrival times decide that: an image
    arrives shortly after the fix for the same instant. A clock that runs behind cannot be told from latency, so the
    error covers both explanations, unless `clock_setting` (`sync.clock`) is `stamps`.
    """

    def __init__(self, clock_setting: str) -> None:
        self._clock_setting = clock_setting
        self._correction: tuple[int, int, float] | None = None
        """From the last pair of both cameras: its arrival time, exposure stamp minus pair stamp, and error."""

    def estimate_exposure(self, pair: Pair, fixes: TimeSeries) -> ExposureTime:
        """Return the time that corresponds to `pair.stamp_ns`. `fixes` must not be empty."""
        stamps_ns = [pair.visible.stamp_ns if pair.visible else pair.stamp_ns]
        arrivals_ns = [pair.visible.arrival_ns - pair.visible.queued_ns] if pair.visible else []
        if pair.thermal:
            stamps_ns.append(pair.thermal.stamp_ns - pair.skew_ns)
            arrivals_ns.append(pair.thermal.arrival_ns - pair.thermal.queued_ns - pair.skew_ns)
        arrival_ns = min(arrivals_ns)
        arrival_stamp_ns = fixes.convert_to_stamp(arrival_ns)
        stamp_ns, error_s = self._select_stamp(stamps_ns, arrival_stamp_ns)
        if pair.visible and pair.thermal:
            self._correction = arrival_ns, stamp_ns - pair.stamp_ns, error_s
        elif pair.restart:
            self._correction = None
        elif self._correction and abs(arrival_ns - self._correction[0]) < CORRECTION_TIMEOUT_NS:
            # A single frame has less evidence than a recent pair, as its camera may be the one that arrives late.
            corrected_ns = pair.stamp_ns + self._correction[1]
            latency_s = (arrival_stamp_ns - corrected_ns) / SECOND_NS
            if MIN_LATENCY_S < latency_s < MAX_POSSIBLE_LATENCY_S and self._correction[2] < error_s:
                stamp_ns, error_s = corrected_ns, self._correction[2]
        return ExposureTime(stamp_ns, arrival_ns + stamp_ns - arrival_stamp_ns, error_s)

    def _select_stamp(self, stamps_ns: list[int], arrival_stamp_ns: int) -> tuple[int, float]:
        """Return the most plausible of `stamps_ns`, or else `arrival_stamp_ns`, with its error in seconds."""
        if self._clock_setting == "arrival":
            return arrival_stamp_ns, ARRIVAL_TIME_ERROR_S
        latencies_s = {stamp_ns: (arrival_stamp_ns - stamp_ns) / SECOND_NS for stamp_ns in stamps_ns}
        possible_ns = [stamp for stamp, delay in latencies_s.items() if MIN_LATENCY_S < delay < MAX_POSSIBLE_LATENCY_S]
        if self._clock_setting == "stamps" and possible_ns:
            return possible_ns[0], 0.0
        if plausible_ns := [stamp_ns for stamp_ns in possible_ns if latencies_s[stamp_ns] < MAX_LATENCY_S]:
            stamp_ns = min(
                plausible_ns, key=lambda each: max(-latencies_s[each], latencies_s[each] - TYPICAL_LATENCY_S, 0)
            )
            latency_s = latencies_s[stamp_ns]
            error_s = max(min(latency_s - TYPICAL_LATENCY_S, latency_s / COVERAGE_FACTOR), 0)
        else:
            stamp_ns, error_s = arrival_stamp_ns, ARRIVAL_TIME_ERROR_S
        spread_s = max((abs(other_ns - stamp_ns) / SECOND_NS for other_ns in possible_ns), default=0)
        return stamp_ns, max(error_s, spread_s / COVERAGE_FACTOR)
