"""The scheduler that divides the worker thread's time between output images and person detection."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import median_low

from misfit_ros.coverage import SearchCoverage, SkipReason
from misfit_ros.frames import Pair

IMAGE_PERIOD_S = 0.18
"""The deadline period of output images. It gives 5 images a second, with a margin for jitter."""
OVERLOAD_DELAY_S = 0.5
"""The queueing delay that starts an overload if the sustained thermal rate also exceeds the detection capacity."""
DETECTION_TIMEOUT_S = 1.5
"""The queueing delay that starts an overload at any thermal rate. A burst that waits less is searched in full."""
OVERLOAD_HOLD_S = 2.0
"""An overload ends after this long without a skipped thermal frame."""
MAX_QUEUED_PAIRS = 100
RATE_WINDOW_S, RATE_WINDOW_COUNT = 0.5, 3
"""The thermal rate is measured over this many consecutive windows."""
GAP_MARGIN = 1.5
"""The ratio of the largest allowed gap between searched frames to the mean gap. The excess drains a backlog."""
MAX_FUSION_DURATION_S, MIN_SEARCHED_FRACTION = 0.2, 0.2
"""Images are published unsearched only if fusion alone is this fast, and at least this fraction is still searched."""
STARTUP_DURATION_S, STARTUP_MAX_LATENCY_S = 2.0, 0.25
"""During startup the alignment search shares the CPU, so no image is dropped that would meet this latency."""


class JobType(Enum):
    DETECTION = auto()
    FUSION = auto()
    DETECTION_AND_FUSION = auto()


@dataclass(frozen=True)
class Job:
    """One call of the pipeline."""

    pair: Pair
    search: bool = True

    @property
    def type(self) -> JobType:
        if not self.pair.has_output_image:
            return JobType.DETECTION
        return JobType.DETECTION_AND_FUSION if self.search else JobType.FUSION


@dataclass(eq=False)
class _QueueEntry:
    pair: Pair
    enqueued_s: float
    frame_index: int
    """The number of distinct thermal frames up to and including this pair."""
    epoch: int
    """The number of time jumps up to and including this pair."""


class PairScheduler:
    """A queue of pairs that sheds load according to the measured job durations. It is not thread-safe.

    It has three levels:

    1. While no pair has waited for `max_backlog_s`, every pair is searched and fused in FIFO order.
    2. With a backlog, only the newest pair keeps its output image. It overtakes the queued detections when its
       deadline expires, which is every IMAGE_PERIOD_S. Every thermal frame is still searched.
    3. In an overload, which is a backlog that does not drain, evenly spaced thermal frames are searched in the time
       between the images. The others are recorded in `coverage` as skipped.
    """

    def __init__(
        self, max_backlog_s: float, coverage: SearchCoverage, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.dropped_image_count = 0
        self._max_backlog_s, self._coverage, self._clock = max_backlog_s, coverage, clock
        self._queue: list[_QueueEntry] = []
        # The initial zeros keep a slow first job, which initialises libraries, from deciding the median.
        self._durations_s = {job_type: deque([0.0, 0.0], maxlen=9) for job_type in JobType}
        self._fusion_time_ratios = deque([0.0, 0.0], maxlen=9)
        """Each recent FUSION job's duration divided by the preceding DETECTION_AND_FUSION job's.

        Unlike a duration, the ratio stays valid when the CPU load changes while no FUSION job runs.
        """
        self._search_credit = 0.0
        self._arrival_times_s: deque[float] = deque()
        self._frame_count = self._epoch = 0
        self._dispatched_epoch: int | None = None
        self._last_index = 0
        """The `frame_index` up to which every thermal frame has been dispatched or skipped."""
        self._overtaking_indices: deque[int] = deque()
        """The `frame_index` of each pair that was dispatched ahead of older queued pairs."""
        self._start_s = math.inf
        self._image_deadline_s = self._overload_end_s = -math.inf

    def __len__(self) -> int:
        return len(self._queue)

    def append(self, pair: Pair) -> None:
        """Enqueue `pair`, and shed enough load to bound the queue's memory even while no job completes."""
        now_s = self._clock()
        self._start_s = min(self._start_s, now_s)
        self._epoch += pair.is_time_jump
        if _has_new_thermal_frame(pair):
            self._frame_count += 1
            self._arrival_times_s.append(now_s)
            while self._arrival_times_s[0] <= now_s - RATE_WINDOW_COUNT * RATE_WINDOW_S:
                self._arrival_times_s.popleft()
        self._queue.append(_QueueEntry(pair, now_s, self._frame_count, self._epoch))
        if self._has_backlog(now_s):
            self._drop_older_images()
            self._limit_queue_length(now_s)

    def popleft(self) -> Job:
        """Remove and return the next job. The queue must not be empty.

        The first job is marked as a time jump, because the pipeline may hold state from an earlier stream.
        """
        now_s = self._clock()
        if not self._has_backlog(now_s):
            return self._dispatch_entry(self._queue[0], now_s)
        image_entry = self._drop_older_images()
        # Pairs from before a time jump cannot follow one from after it, so an image overtakes only within its epoch.
        if image_entry and image_entry.epoch != self._queue[0].epoch:
            image_entry = None
        is_image_due = now_s >= self._image_deadline_s - self._get_duration_s(JobType.DETECTION) / 2
        if not self._update_overload_state(now_s):
            return self._dispatch_entry(image_entry if image_entry and is_image_due else self._queue[0], now_s)
        if image_entry and self._get_duration_s(JobType.DETECTION_AND_FUSION) >= IMAGE_PERIOD_S:
            return self._dispatch_slow_image(image_entry, now_s)
        max_gap = self._compute_max_gap(now_s)
        if image_entry and is_image_due:
            job = self._dispatch_entry(image_entry, now_s)
        else:
            self._skip_frames_before(min(self._select_next_index(max_gap, now_s), self._queue[-1].frame_index), now_s)
            job = self._dispatch_entry(self._queue[0], now_s)
        self._skip_overtaken_frames(max_gap, now_s)
        return job

    def record_duration(self, job: Job, duration_s: float) -> None:
        """Add the time that `job` took, including publishing, to the estimate. Call this on the thread of `popleft`."""
        self._durations_s[job.type].append(duration_s)
        if job.type is JobType.FUSION and (total_s := self._durations_s[JobType.DETECTION_AND_FUSION][-1]):
            self._fusion_time_ratios.append(duration_s / total_s)

    def _get_duration_s(self, job_type: JobType) -> float:
        """Return the median duration of recent jobs, so that a single stall does not lower the capacity."""
        return median_low(self._durations_s[job_type])

    def _has_backlog(self, now_s: float) -> bool:
        max_delay_s = self._max_backlog_s
        if now_s - self._start_s < STARTUP_DURATION_S:
            last_duration_s = self._durations_s[JobType.DETECTION_AND_FUSION][-1]
            max_delay_s = max(max_delay_s, STARTUP_MAX_LATENCY_S - last_duration_s)
        return now_s < self._overload_end_s or now_s - self._queue[0].enqueued_s >= max_delay_s

    def _update_overload_state(self, now_s: float) -> bool:
        """Start an overload if the backlog cannot drain in time, and return whether there is one."""
        delay_s = now_s - self._queue[0].enqueued_s
        # A burst fills one or two windows, so the minimum is the sustained rate.
        exceeds_capacity = min(self._measure_rates_hz(now_s)) > self._estimate_capacity_hz()
        if delay_s > (OVERLOAD_DELAY_S if exceeds_capacity else DETECTION_TIMEOUT_S):
            self._overload_end_s = now_s + OVERLOAD_HOLD_S
        return now_s < self._overload_end_s

    def _measure_rates_hz(self, now_s: float) -> list[float]:
        """Return the arrival rate of thermal frames in each of the last RATE_WINDOW_COUNT windows."""
        windows = [int((now_s - arrival_s) / RATE_WINDOW_S) for arrival_s in self._arrival_times_s]
        return [windows.count(window) / RATE_WINDOW_S for window in range(RATE_WINDOW_COUNT)]

    def _measure_mean_rate_hz(self, now_s: float) -> float:
        return sum(self._measure_rates_hz(now_s)) / RATE_WINDOW_COUNT

    def _estimate_capacity_hz(self) -> float:
        """Return the number of thermal frames a second that can be searched with an image every IMAGE_PERIOD_S."""
        image_s = self._get_duration_s(JobType.DETECTION_AND_FUSION)
        detection_s = self._get_duration_s(JobType.DETECTION) or image_s
        if image_s >= IMAGE_PERIOD_S:
            return 1 / image_s
        return (1 + (IMAGE_PERIOD_S - image_s) / detection_s) / IMAGE_PERIOD_S if detection_s else math.inf

    def _compute_max_gap(self, now_s: float) -> int:
        """Return the largest allowed `frame_index` difference between consecutive searched frames in an overload."""
        drain_rate_hz = (self._frame_count - self._last_index) / DETECTION_TIMEOUT_S
        rate_hz = max(self._measure_mean_rate_hz(now_s), drain_rate_hz)
        return max(math.ceil(GAP_MARGIN * rate_hz / self._estimate_capacity_hz()), 2)

    def _select_next_index(self, max_gap: int, now_s: float) -> int:
        """Return the `frame_index` to search next.

        The steps are equal and end at the next frame that is searched with an image: one that has already overtaken the
        queue, or else the one expected to be the newest at the image deadline.
        """
        if self._overtaking_indices:
            distance = self._overtaking_indices[0] - self._last_index
            return self._last_index + distance // max(math.ceil(distance / max_gap), 1)
        remaining_s, detection_s = max(self._image_deadline_s - now_s, 0), self._get_duration_s(JobType.DETECTION)
        detection_count = round(remaining_s / detection_s) if detection_s else 1
        image_index = self._frame_count + self._measure_mean_rate_hz(now_s) * detection_count * detection_s
        return self._last_index + min(round((image_index - self._last_index) / (detection_count + 1)), max_gap)

    def _dispatch_entry(self, entry: _QueueEntry, now_s: float) -> Job:
        """Remove `entry` from the queue and return its job."""
        pair = replace(entry.pair, is_time_jump=entry.epoch != self._dispatched_epoch)
        self._dispatched_epoch = entry.epoch
        position = self._queue.index(entry)
        del self._queue[position]
        if pair.has_output_image:
            # A late image brings the next deadline forward, which keeps the mean rate. An early one earns no delay.
            self._image_deadline_s = min(max(self._image_deadline_s, now_s - IMAGE_PERIOD_S), now_s) + IMAGE_PERIOD_S
        # A pair that overtakes the first pair with the same thermal frame replaces it, to avoid a second detection.
        for older in self._queue[:position]:
            if older.pair.thermal is pair.thermal:
                self._queue.remove(older)
                pair = replace(pair, is_thermal_repeat=False)
        if position:
            self._overtaking_indices.append(entry.frame_index)
        else:
            self._last_index = entry.frame_index
            while self._overtaking_indices and self._overtaking_indices[0] <= self._last_index:
                self._overtaking_indices.popleft()
        return Job(pair)

    def _dispatch_slow_image(self, entry: _QueueEntry, now_s: float) -> Job:
        """Dispatch `entry` when searching and fusing one pair takes longer than IMAGE_PERIOD_S.

        All older frames are skipped. If fusion alone is fast enough, error diffusion selects the images that are
        searched, so that the mean job duration fits the period.
        """
        self._skip_frames_before(entry.frame_index, now_s)
        job = self._dispatch_entry(entry, now_s)
        total_s = self._get_duration_s(JobType.DETECTION_AND_FUSION)
        fusion_s = median_low(self._fusion_time_ratios) * total_s
        budget_s = max(IMAGE_PERIOD_S, 1 / (self._measure_mean_rate_hz(now_s) or math.inf))
        if fusion_s > MAX_FUSION_DURATION_S or max(fusion_s, budget_s) >= total_s:
            return job
        self._search_credit += max((budget_s - fusion_s) / (total_s - fusion_s), MIN_SEARCHED_FRACTION)
        if self._search_credit >= 1:
            self._search_credit -= 1
            return job
        if _has_new_thermal_frame(job.pair):
            self._record_skipped_frame(now_s)
        # The pipeline does not count a repeated thermal frame, so the frame is counted only as skipped by overload.
        return Job(replace(job.pair, is_thermal_repeat=True), search=False)

    def _drop_older_images(self) -> _QueueEntry | None:
        """Drop every queued output image except the newest, and return the newest one's entry."""
        image_entries = [entry for entry in self._queue if entry.pair.has_output_image]
        for entry in image_entries[:-1]:
            self.dropped_image_count += 1
            entry.pair = to_detection_only_pair(entry.pair)
            if not _has_new_thermal_frame(entry.pair):
                self._queue.remove(entry)
        return image_entries[-1] if image_entries else None

    def _limit_queue_length(self, now_s: float) -> None:
        """Reduce the queue to MAX_QUEUED_PAIRS, each time skipping the frame that leaves the smallest gap."""
        while len(self._queue) > MAX_QUEUED_PAIRS:
            gaps = {
                entry: following.frame_index - previous.frame_index
                for previous, entry, following in zip(self._queue, self._queue[1:], self._queue[2:], strict=False)
                if not entry.pair.has_output_image
            }
            self._skip_entry(min(gaps, key=gaps.__getitem__), now_s)

    def _skip_overtaken_frames(self, max_gap: int, now_s: float) -> None:
        """Skip the queued frames before each overtaking pair that is within `max_gap` of the last searched frame."""
        while self._overtaking_indices and self._overtaking_indices[0] - self._last_index <= max_gap:
            self._last_index = self._overtaking_indices.popleft()
            self._skip_frames_before(self._last_index, now_s)

    def _skip_frames_before(self, frame_index: int, now_s: float) -> None:
        """Skip entries from the head of the queue up to `frame_index` or the first output image, both exclusive."""
        while self._queue and self._queue[0].frame_index < frame_index and not self._queue[0].pair.has_output_image:
            self._skip_entry(self._queue[0], now_s)

    def _skip_entry(self, entry: _QueueEntry, now_s: float) -> None:
        self._queue.remove(entry)
        self._record_skipped_frame(now_s)

    def _record_skipped_frame(self, now_s: float) -> None:
        self._coverage.record_dropped_frames(SkipReason.OVERLOAD, 1)
        self._overload_end_s = now_s + OVERLOAD_HOLD_S


def to_detection_only_pair(pair: Pair) -> Pair:
    """Return a copy of `pair` that holds only the thermal frame and requests no output image."""
    return replace(pair, visible=None, stamp_ns=pair.stamp_ns + pair.skew_ns, skew_ns=0, has_output_image=False)


def _has_new_thermal_frame(pair: Pair) -> bool:
    return pair.thermal is not None and not pair.is_thermal_repeat
