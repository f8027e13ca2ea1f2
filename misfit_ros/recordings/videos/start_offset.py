"""Estimation of the start offset between a visible and a thermal video, from their logs' clocks and their motion."""

import logging
from collections.abc import Iterator
from contextlib import suppress

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import SECOND_NS, Array, get_image_size
from misfit_ros.imaging.motion import MotionEstimator
from misfit_ros.pairing.motion_offset import (
    MIN_CORRELATION,
    OFFSET_TOLERANCE_NS,
    SAMPLE_PERIOD_NS,
    VelocityHistory,
    correlate_velocities,
)
from misfit_ros.recordings.videos.flight_log import FlightLog
from misfit_ros.recordings.videos.reader import VideoReader

log = logging.getLogger(__name__)
MAX_OFFSET_S = 10
"""Half-width of the range of delays that is tested around each candidate."""
LAGS_S = np.arange(-100 * MAX_OFFSET_S - 20, 100 * MAX_OFFSET_S + 21) / 100
WINDOW_S = 60
CHECK_TIMES_S = (8, 25, *range(WINDOW_S, 301, 40))
"""Durations of overlap after which the last WINDOW_S are correlated. Most video pairs need only the first."""
MIN_ZERO_LAG_CORRELATION = 0.97
MIN_PEAK_SEPARATION_S = 0.5


class _MotionTrack:
    """The image velocities of one video at about 10 Hz, which is decoded only as far as requested."""

    def __init__(self, video: VideoReader) -> None:
        self._history = VelocityHistory(None)
        self._times_s, self._time_s = _accumulate_motion(video, self._history), 0.0

    def read_window(self, end_s: float) -> VelocityHistory:
        """Return the samples of the WINDOW_S that end at `end_s` in the video."""
        while self._time_s < end_s:
            self._time_s = next(self._times_s, float("inf"))
        window = VelocityHistory(None)
        for time_ns, velocity in zip(self._history.times_ns, self._history.velocities, strict=True):
            if 0 <= end_s - time_ns / SECOND_NS <= WINDOW_S:
                window.times_ns.append(time_ns)
                window.velocities.append(velocity)
        return window


def estimate_thermal_delay_ns(
    visible: VideoReader, thermal: VideoReader, visible_log: FlightLog, thermal_log: FlightLog
) -> int | None:
    """Estimate the start time of `thermal` minus that of `visible`; return None if nothing determines it.

    The clocks in the flight logs give the delay, unless the videos' motion correlates significantly better at another.
    """
    logged_delay_s = _compute_logged_delay_s(visible_log, thermal_log)
    if logged_delay_s is not None and -thermal.duration_s < logged_delay_s < visible.duration_s:
        delay_s, evidence = _correlate_motion(visible, thermal, [logged_delay_s], WINDOW_S), "motion shows"
        if delay_s in (None, logged_delay_s):
            delay_s, evidence = logged_delay_s, "the flight logs show"
    else:
        candidates_s = _list_candidate_delays_s(visible, thermal)
        delay_s, evidence = _correlate_motion(visible, thermal, candidates_s, CHECK_TIMES_S[-1]), "motion shows"
    names = thermal.path.name, visible.path.name
    if delay_s is None:
        if abs(visible.duration_s - thermal.duration_s) > 1:
            log.warning(
                "%s and %s differ in duration, and neither flight logs nor motion show their offset, so 0 is used. "
                "If it is known, set sync.offset_s to how much earlier the thermal video starts", *names
            )  # fmt: skip
        return None
    if abs(delay_s) > MIN_PEAK_SEPARATION_S:
        direction = "after" if delay_s > 0 else "before"
        log.warning(
            "%s that %s starts %.2f s %s %s, which is corrected", evidence, names[0], abs(delay_s), direction, names[1]
        )
    return round(delay_s * SECOND_NS)


def _compute_logged_delay_s(visible_log: FlightLog, thermal_log: FlightLog) -> float | None:
    """Return the difference of the logs' start times, which is 0 within their resolution; None if either has none."""
    if not (visible_start := visible_log.compute_start_time()) or not (
        thermal_start := thermal_log.compute_start_time()
    ):
        return None
    delay_s = (thermal_start[0] - visible_start[0]).total_seconds()
    return delay_s if abs(delay_s) > max(visible_start[1], thermal_start[1]) else 0.0


def _list_candidate_delays_s(visible: VideoReader, thermal: VideoReader) -> list[float]:
    """Return the distinct delays for a common start, a common end, and the creation times that the files state."""
    delays_s, candidates_s = [visible.duration_s - thermal.duration_s], [0.0]
    if visible.creation_time and thermal.creation_time:
        delays_s.append((thermal.creation_time - visible.creation_time).total_seconds())
    for delay_s in delays_s:
        is_distinct = all(abs(delay_s - candidate_s) > MAX_OFFSET_S / 2 for candidate_s in candidates_s)
        if is_distinct and -thermal.duration_s < delay_s < visible.duration_s:
            candidates_s.append(delay_s)
    return candidates_s


def _correlate_motion(
    visible: VideoReader, thermal: VideoReader, candidates_s: list[float], max_overlap_s: float
) -> float | None:
    """Return the delay, within MAX_OFFSET_S of one of `candidates_s`, at which the videos' motion correlates best.

    Returns the first candidate if no delay is significantly better, and None if the first `max_overlap_s` give no
    unique peak.
    """
    tracks, delay_s = (_MotionTrack(visible), _MotionTrack(thermal)), None
    delays_s = np.concatenate([candidate_s - LAGS_S for candidate_s in candidates_s])
    for overlap_s in CHECK_TIMES_S:
        is_last_check = overlap_s >= min(max_overlap_s, max(visible.duration_s, thermal.duration_s))
        is_quick_check = overlap_s < MAX_OFFSET_S and not is_last_check
        scores = np.zeros((len(candidates_s), len(LAGS_S)))
        for index, candidate_s in enumerate(candidates_s[:1] if is_quick_check else candidates_s):
            visible_window = tracks[0].read_window(overlap_s + max(candidate_s, 0))
            thermal_window = tracks[1].read_window(overlap_s + max(-candidate_s, 0))
            row = correlate_velocities(visible_window, thermal_window, round(-candidate_s * SECOND_NS), LAGS_S, True)
            scores[index] = 0 if row is None else row
        first_score = scores[0, np.abs(LAGS_S) <= OFFSET_TOLERANCE_NS / SECOND_NS].max()
        if scores.max() >= MIN_CORRELATION and not _is_significantly_higher(scores.max(), first_score):
            delay_s = candidates_s[0]
            if first_score >= MIN_ZERO_LAG_CORRELATION or overlap_s >= WINDOW_S:
                break
        elif not is_quick_check and _has_unique_peak(scores.ravel(), delays_s):
            return float(delays_s[scores.argmax()])
        elif scores.max() >= MIN_CORRELATION:
            delay_s = None
        if is_last_check:
            break
    return delay_s


def _has_unique_peak(scores: Array, delays_s: Array) -> bool:
    """Return whether `scores` have one interior peak that is significantly above all others.

    `scores` are the correlations at `delays_s`, which has len(LAGS_S) values for each candidate. Periodic camera motion
    produces several similar peaks, and is rejected.
    """
    best_index = int(scores.argmax())
    peak_mask = np.r_[True, (scores[1:-1] >= scores[:-2]) & (scores[1:-1] >= scores[2:]), True]
    distant_mask = np.abs(delays_s - delays_s[best_index]) > MIN_PEAK_SEPARATION_S
    is_interior_peak = (
        0 < best_index % len(LAGS_S) < len(LAGS_S) - 1 and scores[best_index - 1 : best_index + 2].min() > 0
    )
    return bool(
        is_interior_peak
        and scores[best_index] >= MIN_CORRELATION
        and _is_significantly_higher(scores[best_index], scores[peak_mask & distant_mask].max(initial=0))
    )


def _is_significantly_higher(score: float, other_score: float) -> bool:
    """Return whether the residual 1 - `score` is under half that of `other_score`, by more than a noise margin."""
    return 1 - score < 0.5 * (1 - other_score) and score - other_score > 0.004


def _accumulate_motion(video: VideoReader, motion_history: VelocityHistory) -> Iterator[float]:
    """Add the image motion of `video` to `motion_history` at about 10 Hz, yielding each sample's time in seconds."""
    estimator, next_sample_ns = MotionEstimator(), 0
    for frame in video.read_frames(0):
        if frame.stamp_ns >= next_sample_ns:
            with suppress(ImageError):
                image = frame.load()
                if image.itemsize > 1:
                    image = cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
                motion_history.add_motion(frame.stamp_ns, estimator.estimate_motion(image), get_image_size(image))
            next_sample_ns = frame.stamp_ns + SAMPLE_PERIOD_NS
            yield frame.stamp_ns / SECOND_NS
