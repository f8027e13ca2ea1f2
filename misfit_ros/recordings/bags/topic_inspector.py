"""Format, timing and problem statistics for one image topic, accumulated per message in bounded memory."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, Frame
from misfit_ros.imaging.encodings import extract_pixels
from misfit_ros.imaging.thermal import crop_telemetry_rows, warn_on_settings_mismatch
from misfit_ros.imaging.video_packets import TopicDecoder, get_video_format
from misfit_ros.settings.thermal import ThermalSettings

_DECODE_INTERVAL_FRAMES = 100
"""Interval between decoding checks. Decoding is slow, so other frames are checked only if their format is new."""
_GAP_THRESHOLD_PERIODS = 2.5
"""Multiple of the median frame interval above which an interval counts as a gap."""
_MAX_DISTINCT_ENTRIES = 20
"""Maximum number of distinct layouts, sizes or problems stored per topic."""


class ImageTopicInspector:
    """Collects the encodings, sizes, timing and problems of one image topic.

    `camera` is None for a topic that is not selected as either camera.
    """

    def __init__(self, topic_name: str, camera: Camera | None, settings: ThermalSettings) -> None:
        self.topic_name, self.camera, self._settings = topic_name, camera, settings
        self.frame_count = 0
        self.decoder = TopicDecoder(camera or Camera.VISIBLE, report=self.record_problem)
        self._layouts: set[object] = set()
        self._encodings: dict[str, None] = {}
        self._sizes: dict[tuple[int, int], None] = {}
        self._problems: dict[str, None] = {}
        self._event_counts: Counter[str] = Counter()
        self._previous_time_ns: int | None = None
        self._recent_periods_ns: deque[int] = deque(maxlen=15)
        self._longest_gap_ns = self._total_regular_period_ns = self._total_stamp_age_ns = 0

    def add_message(self, message: Any, arrival_ns: int) -> list[Frame]:
        """Update the statistics with a deserialised image or video message, and return the frames it completes."""
        frames = self.decoder.decode_message(message, arrival_ns)
        if video_format := get_video_format(message):
            self._encodings[video_format] = None
            for frame in frames if not self._sizes or self.frame_count % _DECODE_INTERVAL_FRAMES == 0 else ():
                self._check_decoding(frame.load)
        else:
            self._check_pixels(message, frames[0])
        for frame in frames:
            self._check_timing(frame.stamp_ns, arrival_ns)
            self.frame_count += 1
        return frames

    def record_problem(self, problem: str) -> None:
        if len(self._problems) < _MAX_DISTINCT_ENTRIES:
            self._problems[problem] = None

    def get_metrics(self) -> dict[str, Any]:
        """Return this topic's format and timing fields for the inspection report."""
        stamped_count = self.frame_count - self._event_counts["unstamped"]
        return {
            "camera": self.camera and self.camera.value,
            "encodings": list(self._encodings),
            "sizes": [list(size) for size in self._sizes],
            "rate_hz": round(1e9 * self._event_counts["regular"] / self._total_regular_period_ns, 2)
            if self._total_regular_period_ns
            else None,
            "gaps": self._event_counts["gaps"],
            "longest_gap_s": round(self._longest_gap_ns / 1e9, 3),
            "stamp_age_s": round(self._total_stamp_age_ns / stamped_count / 1e9, 4) if stamped_count else None,
            "zero_stamps": self._event_counts["unstamped"],
            "backward_stamps": self._event_counts["backward"],
        }

    def list_problems(self) -> list[str]:
        """Return the decoding and timing problems, each prefixed with the topic name."""
        problems = list(self._problems)
        if count := self._event_counts["gaps"]:
            problems.append(
                f"{count} gap{'s' * (count > 1)}, the longest {self._longest_gap_ns / 1e9:.2f} s. A thermal shutter "
                "causes a few; otherwise record with reliable QoS, to a faster disk or at a smaller size"
            )
        if count := self._event_counts["unstamped"]:
            problems.append(
                f"{count} messages have a zero stamp, so arrival times are used. "
                "Configure the driver to set header.stamp"
            )
        if count := self._event_counts["backward"]:
            problems.append(f"stamps decrease {count} times. Set the system clock before the drivers start")
        if len(self._sizes) > 1:
            problems.append(
                "the image size changes. If several lenses share this topic, use only one: "
                "each change requires a new alignment"
            )
        return [f"{self.topic_name}: {problem}" for problem in problems]

    def _check_pixels(self, message: Any, frame: Frame) -> None:
        """Record an image message's encoding, and decode it if its layout is new or a periodic check is due."""
        is_compressed = hasattr(message, "format")
        layout = (
            message.format
            if is_compressed
            else (message.encoding, message.width, message.height, message.step, message.data.size)
        )
        is_new = layout not in self._layouts and len(self._layouts) < _MAX_DISTINCT_ENTRIES
        if is_new:
            self._layouts.add(layout)
            self._encodings[(message.format if is_compressed else message.encoding).strip()] = None
        if is_new or self.frame_count % _DECODE_INTERVAL_FRAMES == 0:
            self._check_decoding(frame.load if self.camera else partial(extract_pixels, message))

    def _check_decoding(self, load: Callable[[], Array]) -> None:
        """Call `load`, and record the image size and any decoding error or mismatch with the thermal settings."""
        try:
            pixels = load()
            if self.camera is Camera.THERMAL:
                warn_on_settings_mismatch(
                    crop_telemetry_rows(pixels, self._settings), self._settings, self.record_problem
                )
        except ImageError as error:
            self.record_problem(str(error))
            return
        if len(self._sizes) < _MAX_DISTINCT_ENTRIES:
            self._sizes[pixels.shape[1], pixels.shape[0]] = None

    def _check_timing(self, stamp_ns: int, arrival_ns: int) -> None:
        """Update the stamp age, and classify the interval since the previous frame as backward, a gap or regular."""
        self._event_counts["unstamped"] += not stamp_ns
        self._total_stamp_age_ns += arrival_ns - stamp_ns if stamp_ns else 0
        time_ns = stamp_ns or arrival_ns
        previous_ns, self._previous_time_ns = self._previous_time_ns, time_ns
        if previous_ns is None or time_ns == previous_ns:
            return
        period_ns = time_ns - previous_ns
        if period_ns < 0:
            self._event_counts["backward"] += 1
            return
        self._recent_periods_ns.append(period_ns)
        if period_ns > _GAP_THRESHOLD_PERIODS * median(self._recent_periods_ns):
            self._event_counts["gaps"] += 1
            self._longest_gap_ns = max(self._longest_gap_ns, period_ns)
        else:
            self._event_counts["regular"] += 1
            self._total_regular_period_ns += period_ns
