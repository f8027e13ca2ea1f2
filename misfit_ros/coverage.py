"""Search coverage: which frames of each camera were searched, and the reason for each that was not."""

import copy
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from statistics import median_low
from typing import Any

from misfit_ros.frames import SECOND_NS, Camera

MIN_OUTAGE_NS = SECOND_NS // 2
"""The shortest interval without a camera's frames that is recorded as a gap."""
MAX_INTERVALS = 1000
"""The limit on time intervals stored for each reason. Beyond it the last interval is extended, which bounds memory."""
RECENT_SKIP_NS = 5 * SECOND_NS


class SkipReason(str, Enum):
    """The reason why a frame was not searched. The values appear in searched.json, with the name of the camera."""

    UNREADABLE = "the thermal image could not be read"
    BLANK = "the thermal image was blank"
    OVERLOAD = "the computer could not keep up"
    TRANSPORT = "the thermal image was lost on its way to the node"
    NOT_REQUESTED = "no output asked for hot spots"
    ERROR = "this package failed; its log has the details"


NO_FRAMES_REASON = "the thermal camera sent nothing"
NO_VISIBLE_FRAMES_REASON = "no visible image reached the search"
FROZEN_REASON = "the thermal camera seemed frozen, so its frames may have shown old ground"


@dataclass
class CoverageGap:
    """The frames, files and time intervals that were not searched for one reason; an entry of searched.json."""

    reason: str
    count: int = 0
    """Number of frames; 0 if the number is unknown, as during a camera outage."""
    files: list[str] = field(default_factory=list)
    times: list[tuple[float, float]] = field(default_factory=list)
    """Start and end of each interval, in seconds since the first frame."""
    camera: Camera = Camera.THERMAL
    """The camera whose list holds the gap. A file of unknown camera is listed under thermal, with a `count` of 0."""


@dataclass(frozen=True)
class CoverageSnapshot:
    """Frame counts of the search coverage at one moment. They count thermal frames unless their name says otherwise."""

    thermal_frames: int = 0
    searched: int = 0
    skipped_count: int = 0
    """Frames that were not searched, excluding those for which the caller disabled the search."""
    recent_miss: SkipReason | None = None
    """Reason of the latest skipped frame, if that was within RECENT_SKIP_NS."""
    visible_frames: int = 0
    visible_searched: int = 0


@dataclass
class _CameraRecord:
    """The searched frames, gaps and frame timing of one camera."""

    outage_reason: str
    searched_count: int = 0
    gaps: dict[str, CoverageGap] = field(default_factory=dict)
    last_frame_ns: int | None = None
    """The time from which an outage counts; None while no frame is expected."""
    frame_intervals_ns: deque[int] = field(default_factory=lambda: deque(maxlen=9))
    is_missing: bool = False
    """Whether a pair without this camera's frame has been processed since its last frame."""
    previous_reason: str = ""

    @property
    def frame_count(self) -> int:
        return self.searched_count + sum(gap.count for gap in self.gaps.values())

    def list_gaps(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in vars(gap).items() if key != "camera"} for gap in self.gaps.values()]


class SearchCoverage:
    """Thread-safe accounting of each camera's frames, which count either as searched or in exactly one gap."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thermal, self._visible = _CameraRecord(NO_FRAMES_REASON), _CameraRecord(NO_VISIBLE_FRAMES_REASON)
        self._records = {Camera.THERMAL: self._thermal, Camera.VISIBLE: self._visible}
        self._origin_ns: int | None = None
        self._now_ns = 0
        self._latest_skip: tuple[SkipReason, int] | None = None

    def restart(self, stamp_ns: int) -> None:
        """Continue at `stamp_ns` after a time jump. Recorded times keep increasing even if the stamps went back."""
        with self._lock:
            if self._origin_ns is not None:
                for record in self._records.values():
                    self._record_outage(record, self._now_ns)
                    record.last_frame_ns = None
                    record.frame_intervals_ns.clear()
                self._origin_ns += min(stamp_ns - self._now_ns, 0)
                self._now_ns = stamp_ns

    def record_missing_thermal(self, stamp_ns: int, *, is_expected: bool = True) -> None:
        """Record a pair without a thermal frame.

        If the frame `is_expected`, this becomes a gap unless thermal frames of that time arrive later.
        """
        with self._lock:
            if not is_expected:
                self._record_outage(self._thermal, self._now_ns)
                self._thermal.last_frame_ns = None
            elif self._thermal.last_frame_ns is None:
                self._thermal.last_frame_ns = stamp_ns
            self._advance_time(stamp_ns)
            self._thermal.is_missing = is_expected

    def record_frame(
        self,
        stamp_ns: int,
        skip_reason: SkipReason | None = None,
        *,
        file: str = "",
        frozen: bool = False,
        camera: Camera = Camera.THERMAL,
    ) -> None:
        """Count one frame of `camera`, as searched if `skip_reason` is None. A `frozen` frame also opens a gap."""
        with self._lock:
            record = self._records[camera]
            self._advance_time(stamp_ns)
            if record.last_frame_ns is None:
                record.last_frame_ns = stamp_ns
            elif stamp_ns > record.last_frame_ns:
                self._record_outage(record, stamp_ns)
                record.frame_intervals_ns.append(stamp_ns - record.last_frame_ns)
                record.last_frame_ns = stamp_ns
            record.searched_count += skip_reason is None
            reason = FROZEN_REASON if frozen else skip_reason.value if skip_reason else ""
            if reason := reason.replace(Camera.THERMAL.value, camera.value):
                self._extend_gap(record, reason, int(skip_reason is not None), stamp_ns, stamp_ns, file)
            if camera is Camera.THERMAL and skip_reason and skip_reason is not SkipReason.NOT_REQUESTED:
                self._latest_skip = skip_reason, self._now_ns
            record.previous_reason = reason

    def record_dropped_frames(self, skip_reason: SkipReason, count: int) -> None:
        """Count `count` thermal frames that never reach the pipeline, at the time of the latest recorded frame."""
        with self._lock:
            self._extend_gap(self._thermal, skip_reason.value, count, self._now_ns, self._now_ns)
            self._latest_skip = skip_reason, self._now_ns

    def add_gaps(self, gaps: Iterable[CoverageGap]) -> None:
        """Add gaps that a recording reports itself, such as a truncated bag's end. Those of one reason are merged."""
        with self._lock:
            for gap in gaps:
                merged = self._records[gap.camera].gaps.setdefault(gap.reason, CoverageGap(gap.reason))
                merged.count += gap.count
                merged.files += gap.files
                merged.times += gap.times

    def get_skip_count(self, skip_reason: SkipReason) -> int:
        """Return the number of thermal frames that were not searched for `skip_reason`."""
        with self._lock:
            return self._thermal.gaps.get(skip_reason.value, CoverageGap("")).count

    def get_snapshot(self) -> CoverageSnapshot:
        with self._lock:
            skip_reason, skip_ns = self._latest_skip or (None, 0)
            frame_count, searched_count = self._thermal.frame_count, self._thermal.searched_count
            return CoverageSnapshot(
                frame_count,
                searched_count,
                frame_count - searched_count - self.get_skip_count(SkipReason.NOT_REQUESTED),
                skip_reason if self._now_ns - skip_ns <= RECENT_SKIP_NS else None,
                self._visible.frame_count,
                self._visible.searched_count,
            )

    def build_report(self) -> dict[str, Any]:
        """Return what `finish` would return now, and change nothing."""
        with self._lock:
            snapshot = copy.deepcopy(self, {id(self._lock): threading.RLock()})
        return snapshot.finish()

    def finish(self) -> dict[str, Any]:
        """Close any outage at the end of the stream, and return the content of searched.json."""
        with self._lock:
            for record in self._records.values():
                self._record_outage(record, self._now_ns)
            return {
                "thermal_frames": self._thermal.frame_count,
                "searched": self._thermal.searched_count,
                "not_searched": self._thermal.list_gaps(),
                "visible_frames": self._visible.frame_count,
                "visible_searched": self._visible.searched_count,
                "visible_not_searched": self._visible.list_gaps(),
            }

    def _advance_time(self, stamp_ns: int) -> None:
        if self._origin_ns is None:
            self._origin_ns = self._now_ns = stamp_ns
        self._now_ns = max(self._now_ns, stamp_ns)

    def _record_outage(self, record: _CameraRecord, end_ns: int) -> None:
        """Record a gap from the camera's last frame to `end_ns`, if that exceeds four median frame intervals."""
        if record.last_frame_ns is not None:
            outage_ns, intervals_ns = end_ns - record.last_frame_ns, record.frame_intervals_ns
            is_abnormal = outage_ns > 4 * median_low(intervals_ns) if intervals_ns else record.is_missing
            if is_abnormal and outage_ns > MIN_OUTAGE_NS:
                record.previous_reason = ""
                self._extend_gap(record, record.outage_reason, 0, record.last_frame_ns, end_ns)
        record.is_missing = False

    def _extend_gap(
        self, record: _CameraRecord, reason: str, count: int, start_ns: int, end_ns: int, file: str = ""
    ) -> None:
        """Add `count` frames to the gap of `reason`, listed under `file` if given and otherwise by time interval."""
        gap = record.gaps.setdefault(reason, CoverageGap(reason))
        gap.count += count
        if file:
            gap.files.append(file)
            return
        start_s, end_s = (round(max(ns - (self._origin_ns or 0), 0) / SECOND_NS, 3) for ns in (start_ns, end_ns))
        is_adjacent = gap.times and (reason == record.previous_reason or start_s - gap.times[-1][1] < 1)
        if (is_adjacent and reason != record.outage_reason) or len(gap.times) >= MAX_INTERVALS:
            gap.times[-1] = gap.times[-1][0], max(end_s, gap.times[-1][1])
        else:
            gap.times.append((start_s, end_s))


def describe_gap(gap: dict[str, Any], max_items: int = 8) -> str:
    """Format a `not_searched` entry of searched.json as one sentence that lists up to `max_items` files or times."""
    times = (f"{start:.1f} s" if end - start < 0.05 else f"{start:.1f} to {end:.1f} s" for start, end in gap["times"])
    items = [*gap["files"], *times]
    remainder = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    count = f"{gap['count']} frame{'s' * (gap['count'] != 1)}: " if gap["count"] else ""
    return count + gap["reason"] + (f" ({', '.join(items[:max_items])}{remainder})" if items else "")
