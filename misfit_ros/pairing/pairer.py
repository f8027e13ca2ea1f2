"""Pairing of visible and thermal frames, shared by the node and recordings.

All decisions use the times that the caller passes in. The pairer never reads a clock.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import islice
from typing import Any

from misfit_ros.frames import SECOND_NS, Camera, Frame, Pair
from misfit_ros.pairing.clock_offset import ClockOffsetEstimator
from misfit_ros.pairing.frame_buffer import FrameBuffer, TimedFrame
from misfit_ros.settings.groups import SyncSettings

STARTUP_TIMEOUT_NS = 1_250_000_000
"""Minimum timeout before a camera counts as lost while its frame rate is still unknown."""
MAX_SIMULTANEOUS_SKEW_NS = 1_000_000
"""Skew up to which two frames are paired without waiting for a nearer frame."""
MAX_EARLY_DETECTION_COUNT = 24
"""Maximum number of thermal frames emitted for detection ahead of a late visible camera.

The preprocessor caches only a limited number of thermal frames for reuse in their later pairs.
"""
MIN_CLOCK_STEP_NS = SECOND_NS // 10
"""Offset change or output time decrease above which `Pair.restart` is set."""


class DropReason(str, Enum):
    """Reason why a frame is in no output image."""

    SURPLUS = "surplus"
    """The faster camera had another frame nearer in time. This is normal."""
    NO_PARTNER = "no_partner"
    OUT_OF_ORDER = "out_of_order"
    QUEUE_FULL = "queue_full"


class Pairer:
    """Matches visible and thermal frames by time, and emits single-camera pairs while a camera is lost.

    For each camera, `received_counts` always equals `used_counts` plus `dropped_counts` plus `count_waiting_frames`. A
    frame counts as used only if its pair has an output image.

    With `every_thermal`, a thermal frame that is dropped, or waits longer than `sync.lost_after_s`, is also emitted in
    a detection-only pair, whose `has_output_image` is false.
    """

    def __init__(self, settings: SyncSettings, *, every_thermal: bool = False) -> None:
        self.settings, self._every_thermal = settings, every_thermal
        self.received_counts: Counter[Camera] = Counter()
        self.used_counts: Counter[Camera] = Counter()
        self.dropped_counts: dict[Camera, Counter[DropReason]] = {camera: Counter() for camera in Camera}
        self._offset_estimator = ClockOffsetEstimator(settings)
        self._frames_after_jump: list[Frame] = []
        self._last_stamp_ns: int | None = None
        self._has_emitted = False
        self._reset_buffers()

    def add(self, frame: Frame) -> list[Pair]:
        """Add the next frame in arrival order, and return the pairs that are now complete."""
        self.received_counts[frame.camera] += 1
        return [*self._enqueue_frame(frame), *self.poll(frame.arrival_ns)]

    def poll(self, now_ns: int) -> list[Pair]:
        """Return the pairs whose timeout has expired at `now_ns`, which is on the clock of `Frame.arrival_ns`."""
        if self._frames_after_jump:
            first_frame = self._frames_after_jump[0]
            if now_ns - first_frame.arrival_ns > self._get_partner_timeout_ns(first_frame.camera):
                return list(self._restart_after_jump())
        return list(self._emit_ready_pairs(now_ns))

    def flush(self) -> list[Pair]:
        """Pair or drop all buffered frames at the end of the input, and return the resulting pairs."""
        pairs: list[Pair] = []
        while self._frames_after_jump:
            pairs += self._restart_after_jump()
        return [*pairs, *self._drain_buffers()]

    @property
    def offset_ns(self) -> int:
        """The offset that is subtracted from thermal stamps to convert them to the visible camera's clock."""
        return self._offset_estimator.offset_ns

    @property
    def warnings(self) -> dict[str, str]:
        """The current clock problems with their remedies, keyed by problem type."""
        return dict(self._offset_estimator.warnings)

    def count_waiting_frames(self, camera: Camera) -> int:
        """Count the buffered frames of `camera` that have been neither used nor dropped."""
        queued_count = sum(not timed_frame.used for timed_frame in self._buffers[camera].queue)
        return queued_count + sum(frame.camera is camera for frame in self._frames_after_jump)

    def get_rate_hz(self, camera: Camera) -> float:
        """Return the camera's median frame rate according to its stamps, or 0 while it is unknown."""
        period_ns = self._buffers[camera].period_ns
        return SECOND_NS / period_ns if period_ns else 0.0

    def is_camera_lost(self, camera: Camera) -> bool:
        """Return whether `camera` has timed out while the other camera continued to deliver frames."""
        period_ns = self._buffers[camera].period_ns
        timeout_ns = max(self.settings.lost_after_s * SECOND_NS, 2.5 * period_ns if period_ns else STARTUP_TIMEOUT_NS)
        return self._buffers[camera.other].partner_silence_ns > timeout_ns

    def _get_partner_timeout_ns(self, camera: Camera) -> float:
        """Return how long after a frame of `camera` arrives its partner is overdue, allowing for latency."""
        return self.settings.lost_after_s * SECOND_NS + self._offset_estimator.get_extra_latency_ns(camera.other)

    def _is_partner_in_transit(self, frame: Frame, now_ns: int | None) -> bool:
        """Return whether the other camera has a higher latency, and its partner for `frame` is not yet overdue."""
        if now_ns is None or not self._offset_estimator.get_extra_latency_ns(frame.camera.other):
            return False
        return now_ns - frame.arrival_ns <= self._get_partner_timeout_ns(frame.camera)

    def _reset_buffers(self, has_one_clock_stepped: bool = False) -> None:
        self._buffers = {camera: FrameBuffer(self.settings.clock == "arrival") for camera in Camera}
        self._offset_estimator.reset_estimate(has_one_clock_stepped)
        self._restart_pending = self._has_emitted

    def _enqueue_frame(self, frame: Frame) -> Iterator[Pair]:
        """Buffer a frame, update the clock offset, and yield any pairs caused by a drop or a time jump.

        After one camera's time jumps back, its frames are held until the other camera's time jumps too, because that
        camera's last frames from before the jump may still be in transit.
        """
        camera = frame.camera
        buffer, other_buffer = self._buffers[camera], self._buffers[camera.other]
        jumped_camera = self._frames_after_jump[0].camera if self._frames_after_jump else None
        if jumped_camera is camera or buffer.is_backward_jump(frame):
            self._frames_after_jump.append(frame)
            is_other_absent = other_buffer.newest is None or self.is_camera_lost(camera.other)
            if (
                jumped_camera is camera.other
                or is_other_absent
                or len(self._frames_after_jump) >= self.settings.queue_size
            ):
                yield from self._restart_after_jump()
        elif timed_frame := buffer.enqueue_frame(
            frame, other_buffer.newest.frame.arrival_ns if other_buffer.newest else 0
        ):
            other_buffer.partner_silence_ns, previous_offset_ns = 0, self.offset_ns
            self._offset_estimator.update_offset(
                timed_frame, [source_camera for source_camera in Camera if self._buffers[source_camera].unstamped]
            )
            self._restart_pending |= self._has_emitted and abs(self.offset_ns - previous_offset_ns) > MIN_CLOCK_STEP_NS
            if len(buffer.queue) > self.settings.queue_size:
                yield from self._drop_overflow_frame(camera, frame.arrival_ns)
        else:
            self.dropped_counts[camera][DropReason.OUT_OF_ORDER] += 1
            yield from self._emit_for_detection(TimedFrame(frame, frame.stamp_ns))

    def _restart_after_jump(self) -> Iterator[Pair]:
        """Drain the frames from before a time jump, reset all timing state, and process the frames held since."""
        yield from self._drain_buffers()
        frames, self._frames_after_jump = self._frames_after_jump, []
        self._reset_buffers(has_one_clock_stepped=len({frame.camera for frame in frames}) == 1)
        for frame in frames:
            yield from self._enqueue_frame(frame)
            yield from self._emit_ready_pairs(frame.arrival_ns)

    def _drain_buffers(self) -> Iterator[Pair]:
        """Yield every pair that the buffered frames can form, and drop the remaining frames."""
        yield from self._emit_ready_pairs(None)
        for camera, buffer in self._buffers.items():
            while buffer.queue:
                yield from self._drop_oldest_frame(camera)

    def _emit_ready_pairs(self, now_ns: int | None) -> Iterator[Pair]:
        """Yield matched pairs, then single-camera pairs if a camera is lost, then overdue detection-only pairs.

        `now_ns` is None at the end of the input, which expires all waits.
        """
        yield from self._match_latest(now_ns) if self.settings.policy == "latest" else self._match_nearest(now_ns)
        for camera, buffer in self._buffers.items():
            other_never_started = now_ns is None and self._buffers[camera.other].newest is None
            while buffer.queue and (other_never_started or self.is_camera_lost(camera.other)):
                # A lost camera's frames may still be buffered or in transit if the cameras' latencies differ.
                if self._buffers[camera.other].queue or self._is_partner_in_transit(buffer.queue[0].frame, now_ns):
                    break
                timed_frame = buffer.queue.popleft()
                if not timed_frame.used:
                    yield self._create_pair(timed_frame)
        if now_ns is None:
            return
        for index, timed_frame in enumerate(self._buffers[Camera.THERMAL].queue):
            if index >= MAX_EARLY_DETECTION_COUNT and self._is_partner_in_transit(timed_frame.frame, now_ns):
                break
            if now_ns - timed_frame.frame.arrival_ns > self.settings.lost_after_s * SECOND_NS:
                yield from self._emit_for_detection(timed_frame)

    def _match_nearest(self, now_ns: int | None) -> Iterator[Pair]:
        """Yield pairs under the `nearest` policy, which uses each frame at most once.

        The oldest frame is paired with the other camera's oldest frame, unless its own successor is nearer to that
        frame. Every frame of the slower camera is therefore paired, without determining which camera is slower.
        """
        while all(buffer.queue for buffer in self._buffers.values()):
            earlier_buffer, later_buffer = sorted(
                self._buffers.values(), key=lambda buffer: self._get_corrected_time_ns(buffer.queue[0])
            )
            earlier, later = earlier_buffer.queue[0], later_buffer.queue[0]
            skew_ns = self._get_corrected_time_ns(later) - self._get_corrected_time_ns(earlier)
            # At equal rates, jitter around a tie would alternate the match and drop a frame each time.
            hysteresis_ns = (
                0.1 * earlier_buffer.period_ns
                if abs(earlier_buffer.period_ns - later_buffer.period_ns) < 0.1 * earlier_buffer.period_ns
                else 0
            )
            if len(earlier_buffer.queue) > 1:
                is_nearest = skew_ns <= (earlier_buffer.queue[1].time_ns - earlier.time_ns) / 2 + hysteresis_ns
            else:
                is_nearest = True
                no_wait_skew_ns = max(
                    earlier_buffer.period_ns / 2 + hysteresis_ns if hysteresis_ns else 0.4 * earlier_buffer.period_ns,
                    MAX_SIMULTANEOUS_SKEW_NS,
                )
                deadline_ns = (
                    max(earlier.frame.arrival_ns, later.frame.arrival_ns) + self.settings.max_wait_s * SECOND_NS
                )
                if skew_ns > no_wait_skew_ns and now_ns is not None and now_ns < deadline_ns:
                    return
            min_period_ns = min(earlier_buffer.period_ns, later_buffer.period_ns or earlier_buffer.period_ns)
            if is_nearest and skew_ns <= max(self.settings.max_skew_s * SECOND_NS, 0.6 * min_period_ns):
                yield self._create_pair(earlier_buffer.queue.popleft(), later_buffer.queue.popleft())
            else:
                yield from self._drop_oldest_frame(earlier.frame.camera)

    def _match_latest(self, now_ns: int | None) -> Iterator[Pair]:
        """Yield pairs under the `latest` policy: each visible frame with the nearest thermal frame received so far.

        A visible frame waits only if every thermal frame is more than `sync.max_reuse_s` older.
        """
        visible_queue, thermal_queue = (buffer.queue for buffer in self._buffers.values())
        max_reuse_ns = self.settings.max_reuse_s * SECOND_NS
        while visible_queue:
            visible = visible_queue[0]
            while thermal_queue and self._get_corrected_time_ns(thermal_queue[0]) < visible.time_ns - max_reuse_ns:
                yield from self._drop_oldest_frame(Camera.THERMAL)
            skews_ns = [abs(self._get_corrected_time_ns(thermal) - visible.time_ns) for thermal in thermal_queue]
            if skews_ns and min(skews_ns) <= max_reuse_ns:
                for _ in range(skews_ns.index(min(skews_ns))):
                    yield from self._drop_oldest_frame(Camera.THERMAL)
                yield self._create_pair(visible_queue.popleft(), thermal_queue[0])
            elif not thermal_queue and self._is_partner_in_transit(visible.frame, now_ns):
                return
            elif thermal_queue or now_ns is None or now_ns - visible.frame.arrival_ns > STARTUP_TIMEOUT_NS:
                yield self._create_pair(visible_queue.popleft())
            else:
                return

    def _get_corrected_time_ns(self, timed_frame: TimedFrame) -> int:
        """Return the frame's time on the visible camera's clock."""
        return timed_frame.time_ns - (self.offset_ns if timed_frame.frame.camera is Camera.THERMAL else 0)

    def _create_pair(self, *members: TimedFrame) -> Pair:
        """Create a pair with an output image from one or two frames, and count them as used.

        Output stamps increase strictly, except at a pair that has `restart` set.
        """
        frames = {timed_frame.frame.camera: timed_frame.frame for timed_frame in members}
        times_ns = {timed_frame.frame.camera: self._get_corrected_time_ns(timed_frame) for timed_frame in members}
        for timed_frame in members:
            self.used_counts[timed_frame.frame.camera] += not timed_frame.used
            timed_frame.used = True
        stamp_ns = times_ns[Camera.VISIBLE if Camera.VISIBLE in frames else Camera.THERMAL]
        skew_ns = times_ns.get(Camera.THERMAL, stamp_ns) - stamp_ns
        restart, self._restart_pending = self._restart_pending, False
        if self._last_stamp_ns is not None and not restart:
            restart = stamp_ns < self._last_stamp_ns - MIN_CLOCK_STEP_NS
            stamp_ns = stamp_ns if restart else max(stamp_ns, self._last_stamp_ns + 1)
        self._last_stamp_ns = stamp_ns
        visible, thermal = frames.get(Camera.VISIBLE), frames.get(Camera.THERMAL)
        return Pair(visible, thermal, stamp_ns, skew_ns, restart, **self._mark_emitted(members))

    def _emit_for_detection(self, timed_frame: TimedFrame) -> Iterator[Pair]:
        """Yield a detection-only pair if `every_thermal` is set and this thermal frame has not been emitted yet."""
        if self._every_thermal and timed_frame.frame.camera is Camera.THERMAL and not timed_frame.emitted:
            restart, self._restart_pending = self._restart_pending, False
            self._last_stamp_ns = None if restart else self._last_stamp_ns
            yield Pair(
                None,
                timed_frame.frame,
                self._get_corrected_time_ns(timed_frame),
                is_time_jump=restart,
                has_output_image=False,
                **self._mark_emitted([timed_frame]),
            )

    def _mark_emitted(self, members: Sequence[TimedFrame]) -> dict[str, Any]:
        """Mark `members` as emitted, and return the `is_thermal_repeat` and `motion_samples` fields of their pair."""
        is_repeat = any(timed_frame.emitted for timed_frame in members)
        for timed_frame in members:
            timed_frame.emitted = self._has_emitted = True
        times_ns = {timed_frame.frame.camera: timed_frame.time_ns for timed_frame in members}
        return {"is_thermal_repeat": is_repeat, "motion_samples": self._offset_estimator.request_motion(times_ns)}

    def _drop_overflow_frame(self, camera: Camera, now_ns: int) -> Iterator[Pair]:
        """Remove one frame from the camera's full queue, and yield any detection-only pairs that are due.

        If the oldest frame's partner is still in transit, the queue is decimated instead of shortened. Otherwise a
        latency longer than the queue would prevent all pairing.
        """
        buffer = self._buffers[camera]
        index = buffer.find_most_redundant_index() if self._is_partner_in_transit(buffer.queue[0].frame, now_ns) else 0
        for timed_frame in islice(buffer.queue, index + 1):  # detection must see thermal frames in time order
            yield from self._emit_for_detection(timed_frame)
        if not buffer.queue[index].used:
            self.dropped_counts[camera][DropReason.QUEUE_FULL] += 1
        del buffer.queue[index]

    def _drop_oldest_frame(self, camera: Camera) -> Iterator[Pair]:
        """Remove the camera's oldest buffered frame, and yield its detection-only pair if one is due.

        An unused frame is counted as SURPLUS for the faster camera, and as NO_PARTNER otherwise.
        """
        buffer, other_buffer = self._buffers[camera], self._buffers[camera.other]
        timed_frame = buffer.queue.popleft()
        yield from self._emit_for_detection(timed_frame)
        if not timed_frame.used:
            is_faster_camera = other_buffer.newest and (
                not other_buffer.period_ns or buffer.period_ns < 0.98 * other_buffer.period_ns
            )
            self.dropped_counts[camera][DropReason.SURPLUS if is_faster_camera else DropReason.NO_PARTNER] += 1
