"""Clock offset estimation by cross-correlating the two cameras' image velocities.

This measures offsets that neither stamps nor arrival times reveal.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from misfit_ros.frames import SECOND_NS, Array, Camera, MotionFuture, Size

MAX_LAG_NS = 1_100_000_000
"""Half-width of the range of offsets that is tested around the initial estimate."""
LAG_STEP_NS = 10_000_000
ALTERNATIVE_PENALTY_NS = 100_000_000
"""Bias that favours the initial estimate over the alternative when periodic motion fits both."""
SAMPLE_PERIOD_NS = 95_000_000
MAX_SAMPLE_COUNT = 90
MIN_SAMPLE_COUNT = 16
RECHECK_INTERVAL_NS = 30 * SECOND_NS
"""Time for which motion sampling is suspended after it has confirmed the current offset."""
REFERENCE_SIZE_PX = 80
"""Length of the longer image side to which velocities are normalised."""
MIN_VELOCITY_VARIATION_PX_S = 1.0
MIN_CORRELATION = 0.9
OFFSET_TOLERANCE_NS = 40_000_000
MIN_CORRELATION_MARGIN = 0.003
"""Smallest difference between two correlation scores that is treated as significant."""
MAX_ROLL_RAD = np.radians(10)
ROTATED_MOUNT_PENALTY = 0.04
"""Correlation penalty for a match that requires one camera to be mirrored or rotated by a multiple of 90°."""


class VelocityHistory:
    """Recent (x, y) velocities of one camera's image centre, sampled at about 10 Hz.

    Velocities are in pixels per second at REFERENCE_SIZE_PX. Each time is the midpoint of its sample interval.
    """

    def __init__(self, max_sample_count: int | None = MAX_SAMPLE_COUNT) -> None:
        self.times_ns: deque[int] = deque(maxlen=max_sample_count)
        self.velocities: deque[Array] = deque(maxlen=max_sample_count)
        self.resume_time_ns: int | None = None
        self._last_time_ns: int | None = None
        self._sample_start_ns: int | None = None
        self._displacement_px = np.zeros(2)

    def add_motion(self, time_ns: int, motion: Array | None, image_size: Size) -> None:
        """Accumulate one frame's motion, and append a velocity sample once SAMPLE_PERIOD_NS has elapsed.

        `motion` is the 3 x 3 transform from the previous frame, as `MotionEstimator` returns it. None or a gap in time
        restarts the sample.
        """
        previous_time_ns, self._last_time_ns = self._last_time_ns, time_ns
        if (
            motion is None
            or previous_time_ns is None
            or self._sample_start_ns is None
            or not 0 < time_ns - previous_time_ns < 4 * SAMPLE_PERIOD_NS
        ):
            self._sample_start_ns, self._displacement_px = time_ns, np.zeros(2)
            return
        centre = np.array(image_size) / 2
        self._displacement_px += (
            (motion[:2, :2] @ centre + motion[:2, 2] - centre) * REFERENCE_SIZE_PX / max(image_size)
        )
        if (sample_duration_ns := time_ns - self._sample_start_ns) >= SAMPLE_PERIOD_NS:
            self.times_ns.append(self._sample_start_ns + sample_duration_ns // 2)
            self.velocities.append(self._displacement_px * (SECOND_NS / sample_duration_ns))
            self._sample_start_ns, self._displacement_px = time_ns, np.zeros(2)

    def suspend_sampling(self) -> None:
        """Discard the samples, and set `resume_time_ns` to RECHECK_INTERVAL_NS after the last one."""
        self.resume_time_ns = self.times_ns[-1] + RECHECK_INTERVAL_NS
        self.times_ns.clear()
        self.velocities.clear()


class MotionOffsetEstimator:
    """Estimates thermal time minus visible time as the lag of peak correlation between image velocities."""

    def __init__(self) -> None:
        self.has_confirmed_offset = False
        """Whether motion has confirmed or corrected the offset at least once."""
        self._histories = {camera: VelocityHistory() for camera in Camera}
        self._accepted_offset_ns: int | None = None
        self._candidate_offset_ns: int | None = None
        self._last_attempt_ns: int | None = None
        self._requests: deque[tuple[Mapping[Camera, int], MotionFuture]] = deque(maxlen=256)

    def is_sampling(self, camera: Camera, time_ns: int) -> bool:
        """Return whether motion is needed for a frame of `camera` at `time_ns` on that camera's clock."""
        resume_time_ns = self._histories[camera].resume_time_ns
        return resume_time_ns is None or time_ns >= resume_time_ns

    def request_motion(self, times_ns: Mapping[Camera, int]) -> MotionFuture:
        """Return a future through which the pipeline returns the motion of the pair whose frames have `times_ns`."""
        self._requests.append((times_ns, future := MotionFuture()))
        return future

    def _collect_motion(self) -> None:
        """Add the results of completed requests to the histories, and discard older requests whose pair was dropped."""
        completed_count = max(
            (index for index, (_, future) in enumerate(self._requests, 1) if future.done()), default=0
        )
        for _ in range(completed_count):
            times_ns, future = self._requests.popleft()
            for sample in future.result() if future.done() else ():
                if self.is_sampling(sample.camera, time_ns := times_ns[sample.camera]):
                    self._histories[sample.camera].add_motion(time_ns, sample.motion, sample.image_size)

    def estimate_offset(self, centre_ns: int, alternative_ns: int, current_offset_ns: int) -> int | None:
        """Return the last offset accepted from motion, or None if motion has never contradicted the offset in use.

        `centre_ns` is the initial estimate, and `alternative_ns` is a competing one or the same value. At most once per
        second, the offsets between them and up to MAX_LAG_NS beyond are tested. One is accepted if two consecutive
        estimates agree and it correlates significantly better than `current_offset_ns`.
        """
        self._collect_motion()
        visible, thermal = self._histories.values()
        if min(len(visible.times_ns), len(thermal.times_ns)) < MIN_SAMPLE_COUNT:
            return self._accepted_offset_ns
        if self._last_attempt_ns is not None and visible.times_ns[-1] < self._last_attempt_ns + SECOND_NS:
            return self._accepted_offset_ns
        self._last_attempt_ns = visible.times_ns[-1]
        alternative_lag_ns = alternative_ns - centre_ns
        lags_ns = _build_lag_grid(alternative_lag_ns)
        scores = correlate_velocities(visible, thermal, centre_ns, lags_ns / SECOND_NS)
        previous_candidate_ns, self._candidate_offset_ns = self._candidate_offset_ns, None
        if scores is None or scores.max() < MIN_CORRELATION:
            return self._accepted_offset_ns
        peak_indices = 1 + np.flatnonzero((scores[1:-1] >= scores[:-2]) & (scores[1:-1] > scores[2:]))
        peak_indices = peak_indices[scores[peak_indices] > scores.max() - MIN_CORRELATION_MARGIN]
        if not peak_indices.size:
            return self._accepted_offset_ns
        # Periodic motion has several peaks, so select the one nearest to either estimate.
        peak_lags_ns = lags_ns[peak_indices]
        distances_ns = np.minimum(
            np.abs(peak_lags_ns), np.abs(peak_lags_ns - alternative_lag_ns) + ALTERNATIVE_PENALTY_NS
        )
        best_index = peak_indices[np.argmin(distances_ns)]
        # Smooth motion has a broad peak, so use the alternative if it is near the peak and correlates as well.
        alternative_index = np.argmin(np.abs(lags_ns - alternative_lag_ns))
        is_nearer_alternative = abs(lags_ns[best_index] - alternative_lag_ns) < abs(lags_ns[best_index]) / 2
        if is_nearer_alternative and scores[alternative_index] > scores[best_index] - MIN_CORRELATION_MARGIN:
            best_index = alternative_index
        self._candidate_offset_ns = best_offset_ns = centre_ns + int(lags_ns[best_index])
        change_ns = abs(best_offset_ns - current_offset_ns)
        if previous_candidate_ns is not None and abs(best_offset_ns - previous_candidate_ns) <= max(
            OFFSET_TOLERANCE_NS, change_ns / 4
        ):
            current_score = np.interp(current_offset_ns - centre_ns, lags_ns, scores)
            if change_ns <= OFFSET_TOLERANCE_NS:
                self.has_confirmed_offset = True
                visible.suspend_sampling()
                thermal.suspend_sampling()
            elif 1 - scores[best_index] < 0.6 * (1 - current_score) and (
                self._accepted_offset_ns or scores[best_index] - current_score > MIN_CORRELATION_MARGIN
            ):
                self._accepted_offset_ns, self.has_confirmed_offset = best_offset_ns, True
        return self._accepted_offset_ns


def _build_lag_grid(alternative_lag_ns: int) -> Array:
    """Return the multiples of LAG_STEP_NS that span 0 and `alternative_lag_ns` with a margin of MAX_LAG_NS.

    The margin shrinks for a distant alternative, because every lag must overlap within MAX_SAMPLE_COUNT samples.
    """
    margin_ns = MAX_LAG_NS if abs(alternative_lag_ns) <= 2 * MAX_LAG_NS else MAX_LAG_NS // 4
    min_lag_ns = min(-MAX_LAG_NS, alternative_lag_ns - margin_ns)
    max_lag_ns = max(MAX_LAG_NS, alternative_lag_ns + margin_ns)
    return np.arange(min_lag_ns // LAG_STEP_NS, max_lag_ns // LAG_STEP_NS + 1) * LAG_STEP_NS


def correlate_velocities(
    visible: VelocityHistory,
    thermal: VelocityHistory,
    centre_ns: int,
    lags_s: Array,
    allow_partial_overlap: bool = False,
) -> Array | None:
    """Compute the normalised cross-correlation of two velocity histories at each offset `centre_ns` + `lags_s`.

    Returns one score of at most 1 per lag, or None if there are too few samples or the velocity is nearly constant.
    Scores tolerate a roll of up to MAX_ROLL_RAD between the cameras, and mirrored or rotated mounts at a penalty.

    By default all lags use the same samples. With `allow_partial_overlap`, each lag uses all samples that overlap, and
    scores 0 if there are too few.
    """
    if min(len(visible.times_ns), len(thermal.times_ns)) < MIN_SAMPLE_COUNT:
        return None
    start_ns = visible.times_ns[0]
    visible_times_s = np.array([time_ns - start_ns for time_ns in visible.times_ns]) / SECOND_NS
    thermal_times_s = np.array([time_ns - centre_ns - start_ns for time_ns in thermal.times_ns]) / SECOND_NS
    query_times_s = thermal_times_s - lags_s[:, None]
    overlap_mask = (query_times_s >= 0) & (query_times_s <= visible_times_s[-1])
    if allow_partial_overlap:
        overlap_mask &= overlap_mask.sum(axis=1, keepdims=True) >= max(
            2 * MIN_SAMPLE_COUNT, 0.4 * overlap_mask.sum(axis=1).max()
        )
    else:
        overlap_mask &= overlap_mask.all(axis=0)
    if (sample_counts := overlap_mask.sum(axis=1, keepdims=True)).max() < MIN_SAMPLE_COUNT:
        return None
    interpolated_velocities = np.stack(
        [np.interp(query_times_s, visible_times_s, component) for component in np.array(visible.velocities).T]
    )
    visible_deviations, thermal_deviations = (
        overlap_mask
        * (velocities - (overlap_mask * velocities).sum(axis=2, keepdims=True) / np.maximum(sample_counts, 1))
        for velocities in (interpolated_velocities, np.array(thermal.velocities).T[:, None])
    )
    norms = np.linalg.norm([visible_deviations, thermal_deviations], axis=(1, 3))
    has_variation = norms.min(axis=0) > MIN_VELOCITY_VARIATION_PX_S / 2 * np.sqrt(2 * sample_counts[:, 0])
    if not has_variation.any():
        return None
    (xx, xy), (yx, yy) = (
        np.einsum("iln,jln->ijl", visible_deviations, thermal_deviations) * has_variation / (norms.prod(axis=0) + 1e-9)
    )
    rotated_mount_scores = np.maximum(np.abs(xx) + np.abs(yy), np.abs(xy) + np.abs(yx))
    roll = np.arctan2(xy - yx, xx + yy).clip(-MAX_ROLL_RAD, MAX_ROLL_RAD)
    return np.maximum((xx + yy) * np.cos(roll) + (xy - yx) * np.sin(roll), rotated_mount_scores - ROTATED_MOUNT_PENALTY)
