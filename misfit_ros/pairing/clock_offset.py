"""Estimation of the clock offset between the cameras, defined as thermal time minus visible time."""

import logging
from collections import deque
from dataclasses import dataclass
from statistics import median_low

from misfit_ros.frames import SECOND_NS, Camera, MotionFuture
from misfit_ros.pairing.frame_buffer import TimedFrame
from misfit_ros.pairing.motion_offset import OFFSET_TOLERANCE_NS, MotionOffsetEstimator
from misfit_ros.settings.groups import SyncSettings

log = logging.getLogger(__package__)

MAX_INITIAL_LATENCY_NS = 2 * SECOND_NS
"""Largest apparent offset that is attributed to latency without other evidence. A larger one is a clock offset."""
MAX_LATENCY_NS = 5 * SECOND_NS
"""Largest apparent offset that is attributed to latency once the stamps have been plausible or motion confirms them."""
MIN_SIGNIFICANT_OFFSET_NS = SECOND_NS // 4
"""Apparent offset up to which the cameras count as having the same clock and latency."""
MIN_PERSISTENT_SAMPLES = 8
MEDIAN_WINDOW_SAMPLES = 31


@dataclass(frozen=True)
class _PendingClockStep:
    """The estimates from before a stamp discontinuity, kept until there are enough samples to measure its size."""

    median_offset_ns: int
    offset_ns: int
    stamp_offset_ns: int
    forward_camera: Camera | None
    """The camera whose stamps skipped ahead, or None if stamps went back."""


class ClockOffsetEstimator:
    """Estimates `offset_ns`, the thermal clock minus the visible clock, and maintains `warnings` about it.

    The apparent offset is the stamp difference between the cameras minus their arrival time difference. It is the sum
    of the clock offset and the latency difference, and timing alone cannot separate the two. The stamps are therefore
    trusted, with `sync.offset_s`, unless there is evidence against them: image motion, a step in one camera's stamps,
    constant stamps, or an apparent offset that is too large to be latency.
    """

    def __init__(self, settings: SyncSettings) -> None:
        self.warnings: dict[str, str] = {}
        self._settings = settings
        self._configured_offset_ns = round(settings.offset_s * SECOND_NS)
        self._logged_warning_keys: set[str] = set()
        self.reset_estimate()

    def reset_estimate(self, has_one_clock_stepped: bool = False) -> None:
        """Discard all measurements and warnings, and return to the configured `sync.offset_s`.

        If `has_one_clock_stepped`, only one camera's stamps went back, and the next samples measure by how much.
        """
        self._pending_step: _PendingClockStep | None = (
            self._create_pending_step(None) if has_one_clock_stepped else None
        )
        self._stamp_offset_ns = self.offset_ns = self._configured_offset_ns
        """The offset that applies while the stamps are trusted: `sync.offset_s` plus any measured clock steps."""
        self._apparent_offsets_ns: deque[int] = deque(maxlen=MEDIAN_WINDOW_SAMPLES)
        self._previous_frame: TimedFrame | None = None
        self._are_stamps_plausible = False
        self._thermal_latency_ns = 0
        """Median thermal latency minus visible latency, given `offset_ns`."""
        self._motion_estimator = MotionOffsetEstimator()
        self.warnings.clear()

    def get_extra_latency_ns(self, camera: Camera) -> int:
        """Return how much later `camera` delivers its frames than the other, or 0 if insignificant or implausible."""
        latency_ns = self._thermal_latency_ns if camera is Camera.THERMAL else -self._thermal_latency_ns
        return latency_ns if MIN_SIGNIFICANT_OFFSET_NS < latency_ns <= MAX_LATENCY_NS else 0

    def request_motion(self, times_ns: dict[Camera, int]) -> MotionFuture | None:
        """Create the `Pair.motion_samples` future for a pair, or return None if no motion samples are needed.

        `times_ns` holds each frame's time on its own camera's clock.
        """
        enabled = self._settings.clock == "auto" and self._settings.offset_from_motion
        needs_samples = enabled and any(
            self._motion_estimator.is_sampling(*camera_time) for camera_time in times_ns.items()
        )
        return self._motion_estimator.request_motion(times_ns) if needs_samples else None

    def update_offset(self, timed_frame: TimedFrame, unstamped_cameras: list[Camera]) -> None:
        """Update `offset_ns` and `warnings` with the next frame in arrival order.

        `unstamped_cameras` lists the cameras whose stamps are replaced by arrival times.
        """
        if self._settings.clock == "arrival":
            return
        if timed_frame.is_forward_jump and (step := self._create_pending_step(timed_frame.frame.camera)):
            self._pending_step = step
            self._apparent_offsets_ns.clear()
        if (apparent_offset_ns := self._measure_apparent_offset(timed_frame)) is None:
            return
        median_offset_ns = self._update_median(apparent_offset_ns)
        self._update_stamp_offset(median_offset_ns)
        clocks_differ = self._detect_clock_mismatch(median_offset_ns)
        if unstamped_cameras:
            base_offset_ns = alternative_offset_ns = median_offset_ns
        elif clocks_differ and self._settings.clock == "auto":
            base_offset_ns, alternative_offset_ns = median_offset_ns, self._stamp_offset_ns
        else:
            base_offset_ns, alternative_offset_ns = self._stamp_offset_ns, median_offset_ns
        motion_offset_ns = self._estimate_motion_offset(base_offset_ns, alternative_offset_ns)
        if motion_offset_ns is not None and abs(motion_offset_ns - self._stamp_offset_ns) <= OFFSET_TOLERANCE_NS:
            # Motion agrees with the stamps, which are more precise.
            base_offset_ns, motion_offset_ns = self._stamp_offset_ns, None
            self._are_stamps_plausible, clocks_differ = True, False
        self.offset_ns = base_offset_ns if motion_offset_ns is None else motion_offset_ns
        self._thermal_latency_ns = self.offset_ns - median_offset_ns
        self._update_warnings(unstamped_cameras, clocks_differ, median_offset_ns, motion_offset_ns)

    def _measure_apparent_offset(self, timed_frame: TimedFrame) -> int | None:
        """Return the apparent offset between this frame and the previous one, or None unless their cameras differ."""
        previous, self._previous_frame = self._previous_frame, timed_frame
        if previous is None or previous.frame.camera is timed_frame.frame.camera:
            return None
        arrival_interval_ns = timed_frame.frame.arrival_ns - previous.frame.arrival_ns
        if arrival_interval_ns > MAX_INITIAL_LATENCY_NS:  # possibly paused playback, during which stamps do not advance
            return None
        queueing_difference_ns = timed_frame.frame.queued_ns - previous.frame.queued_ns
        offset_ns = timed_frame.time_ns - previous.time_ns - arrival_interval_ns + queueing_difference_ns
        return offset_ns if timed_frame.frame.camera is Camera.THERMAL else -offset_ns

    def _update_median(self, apparent_offset_ns: int) -> int:
        """Add an apparent offset to the sliding window and return the window's median.

        Three consecutive outliers beyond MAX_INITIAL_LATENCY_NS reset the window and the motion estimate.
        """
        offsets_ns = self._apparent_offsets_ns
        offsets_ns.append(apparent_offset_ns)
        median_ns, recent_offsets_ns = median_low(offsets_ns), list(offsets_ns)[-3:]
        if all(abs(offset_ns - median_ns) > MAX_INITIAL_LATENCY_NS for offset_ns in recent_offsets_ns):
            self._apparent_offsets_ns = deque(recent_offsets_ns, MEDIAN_WINDOW_SAMPLES)
            self._motion_estimator = MotionOffsetEstimator()
            return median_low(recent_offsets_ns)
        return median_ns

    def _create_pending_step(self, forward_camera: Camera | None) -> _PendingClockStep | None:
        """Record the estimates at a stamp discontinuity, or return None if there is no trusted offset to adjust."""
        if self._pending_step or self._settings.clock != "auto" or not self._are_stamps_plausible:
            return self._pending_step
        median_offset_ns = self.offset_ns - self._thermal_latency_ns
        return _PendingClockStep(median_offset_ns, self.offset_ns, self._stamp_offset_ns, forward_camera)

    def _update_stamp_offset(self, median_offset_ns: int) -> None:
        """Apply a pending clock step once it is measured, and discard earlier steps if the clocks agree again."""
        if len(self._apparent_offsets_ns) < MIN_PERSISTENT_SAMPLES:
            return
        step, self._pending_step = self._pending_step, None
        if step:
            change_ns = median_offset_ns - step.median_offset_ns
            stepped_offset_ns = step.offset_ns + change_ns
            # A camera that skips ahead but still arrives no earlier than the other has only reduced its latency.
            lead_ns = (median_offset_ns - step.offset_ns) * (1 if step.forward_camera is Camera.THERMAL else -1)
            is_latency_change = step.forward_camera is not None and lead_ns <= MIN_SIGNIFICANT_OFFSET_NS
            if abs(stepped_offset_ns - self._configured_offset_ns) <= MIN_SIGNIFICANT_OFFSET_NS:
                self._stamp_offset_ns = self._configured_offset_ns
            elif abs(change_ns) <= MIN_SIGNIFICANT_OFFSET_NS or is_latency_change:
                self._stamp_offset_ns = step.stamp_offset_ns
            else:
                self._stamp_offset_ns = stepped_offset_ns
            if self._stamp_offset_ns != step.stamp_offset_ns:
                self._motion_estimator = MotionOffsetEstimator()
        if abs(median_offset_ns - self._configured_offset_ns) <= MIN_SIGNIFICANT_OFFSET_NS // 2:
            self._stamp_offset_ns = self._configured_offset_ns

    def _detect_clock_mismatch(self, median_offset_ns: int) -> bool:
        """Return whether the median apparent offset is too large to be latency, and update the stamps' plausibility."""
        is_trusted = self._are_stamps_plausible or self._settings.clock == "stamps"
        max_latency_ns = MAX_LATENCY_NS if is_trusted else MAX_INITIAL_LATENCY_NS
        clocks_differ = abs(median_offset_ns - self._stamp_offset_ns) > max_latency_ns
        if clocks_differ or len(self._apparent_offsets_ns) >= MIN_PERSISTENT_SAMPLES:
            self._are_stamps_plausible = not clocks_differ
        return clocks_differ

    def _estimate_motion_offset(self, base_offset_ns: int, alternative_offset_ns: int) -> int | None:
        """Return the offset accepted from image motion, if any, discarding one that is far from both arguments."""
        if abs(alternative_offset_ns - base_offset_ns) > MAX_LATENCY_NS:
            alternative_offset_ns = base_offset_ns
        offset_ns = self._motion_estimator.estimate_offset(base_offset_ns, alternative_offset_ns, self.offset_ns)
        if offset_ns is None:
            return None
        if min(abs(offset_ns - base_offset_ns), abs(offset_ns - alternative_offset_ns)) > MAX_LATENCY_NS / 2:
            self._motion_estimator = MotionOffsetEstimator()
            return None
        return offset_ns

    def _update_warnings(
        self, unstamped_cameras: list[Camera], clocks_differ: bool, median_offset_ns: int, motion_offset_ns: int | None
    ) -> None:
        """Rebuild `warnings` from the current estimates, and log each warning key the first time it appears."""
        self.warnings.clear()
        is_auto = self._settings.clock == "auto"
        if unstamped_cameras:
            camera_names = " and ".join(camera.value for camera in unstamped_cameras)
            self.warnings["stamps"] = (
                f"{camera_names} stamps are zero or constant, so arrival times are used. "
                "Configure the driver to set header.stamp, or set sync.clock to arrival"
            )
        elif clocks_differ or self._stamp_offset_ns != self._configured_offset_ns:
            offset_ns = median_offset_ns if clocks_differ else self._stamp_offset_ns
            action = "the offset is estimated from arrival times" if is_auto else "frames may not pair"
            self.warnings["clocks"] = (
                f"thermal stamps run {_format_offset(offset_ns)} visible stamps, so {action}. "
                f"Use one clock for both drivers, or set sync.offset_s to {offset_ns / SECOND_NS:.3f}"
            )
        elif is_auto and motion_offset_ns is None and self._has_unconfirmed_latency():
            late_camera = Camera.THERMAL if self._thermal_latency_ns > 0 else Camera.VISIBLE
            self.warnings["latency"] = (
                f"{late_camera.value} frames arrive {abs(self._thermal_latency_ns) / SECOND_NS:.3f} s after "
                f"{late_camera.other.value} frames with the same stamp, and are paired by their stamps. "
                "If this is latency, set sync.clock to stamps. If the clocks differ, pan the cameras for 10 s or "
                f"set sync.offset_s to {median_offset_ns / SECOND_NS:.3f}"
            )
        if motion_offset_ns is not None:
            self.warnings["motion"] = (
                f"image motion shows that thermal stamps run {_format_offset(motion_offset_ns)} visible stamps, "
                "which is now corrected. "
                f"If the offset is the same at every start, set sync.offset_s to {motion_offset_ns / SECOND_NS:.3f}"
            )
        for key in self.warnings.keys() - self._logged_warning_keys:
            self._logged_warning_keys.add(key)
            log.warning(self.warnings[key])

    def _has_unconfirmed_latency(self) -> bool:
        """Return whether one camera is persistently late, and image motion has not yet ruled out a clock offset."""
        if self._motion_estimator.has_confirmed_offset or len(self._apparent_offsets_ns) < MIN_PERSISTENT_SAMPLES:
            return False
        recent_offsets_ns = list(self._apparent_offsets_ns)[-2 * MIN_PERSISTENT_SAMPLES :]
        min_latency_ns = max(min(recent_offsets_ns) - self.offset_ns, self.offset_ns - max(recent_offsets_ns))
        return min(min_latency_ns, abs(self._thermal_latency_ns)) > MIN_SIGNIFICANT_OFFSET_NS


def _format_offset(offset_ns: int) -> str:
    """Format a signed offset for a warning, such as `0.600 s ahead of` or `0.600 s behind`."""
    return f"{abs(offset_ns) / SECOND_NS:.3f} s {'ahead of' if offset_ns > 0 else 'behind'}"
