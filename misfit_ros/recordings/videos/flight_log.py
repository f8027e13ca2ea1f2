"""A video's capture metadata over time, from a sidecar file, a subtitle track or a KLV stream."""

import json
import logging
import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from pathlib import Path

from misfit_ros.frames import Capture, Size
from misfit_ros.recordings.capture_fields import ATTITUDE_FIELDS, CaptureFields, wrap_degrees
from misfit_ros.recordings.positions import compute_distance_m
from misfit_ros.recordings.vendors import dji_log, misb
from misfit_ros.recordings.videos.reader import VideoReader, read_subtitles

log = logging.getLogger(__name__)
SIDECAR_SUFFIXES = (".srt", ".ass")
MAX_LOG_BYTES, MAX_ENTRY_COUNT = 200_000_000, 1_000_000
MAX_ENTRY_AGE_S, MAX_RANGE_AGE_S = 2.0, 0.5
MAX_INTERPOLATION_INTERVAL_S = 3.0
SPEED_M_PER_S, ACCELERATION_M_PER_S2, CLIMB_RATE_M_PER_S, TURN_RATE_DEG_PER_S = 8.0, 1.5, 1.5, 8.0
"""Standard deviations of the motion that a log does not record, between its entries or beyond them."""


class FlightLog:
    """Capture metadata indexed by time in a video. It is false if it has no entries."""

    def __init__(self, entries: Iterable[tuple[float, Capture]] = ()) -> None:
        """Store the first MAX_ENTRY_COUNT of `entries`, each (video time in seconds, Capture), in any order."""
        sorted_entries = sorted(islice(entries, MAX_ENTRY_COUNT), key=lambda entry: entry[0])
        if len(sorted_entries) == MAX_ENTRY_COUNT:
            log.warning("a flight log exceeds %d entries; later frames have no position", MAX_ENTRY_COUNT)
        self._times_s = [time_s for time_s, _ in sorted_entries]
        self._captures = [capture for _, capture in sorted_entries]

    def __len__(self) -> int:
        return len(self._captures)

    @cached_property
    def has_positions(self) -> bool:
        return any(capture.latitude_deg is not None for capture in self._captures)

    def compute_start_time(self) -> tuple[datetime, float] | None:
        """Return (clock time at the start of the video, its resolution in seconds), or None if no entry has a time."""
        entries = ((time_s, capture.time) for time_s, capture in zip(self._times_s, self._captures, strict=True))
        timed_entries = list(islice(((time_s, time) for time_s, time in entries if time), 100))
        start_times = sorted(time.replace(tzinfo=None) - timedelta(seconds=time_s) for time_s, time in timed_entries)
        resolution_s = 0.0 if any(time.microsecond for _, time in timed_entries) else 1.0
        return (start_times[len(start_times) // 2], resolution_s) if start_times else None

    def interpolate_capture(self, time_s: float, time_error_s: float = 0.0) -> Capture:
        """Return the capture metadata at `time_s` in the video, or an empty Capture beyond MAX_ENTRY_AGE_S.

        The pose is interpolated linearly, and its errors grow with the time from an entry. They also cover the poses
        within `time_error_s` of `time_s`, for a log whose offset from the video is uncertain.
        """
        index = max(bisect_right(self._times_s, time_s + 1e-3) - 1, 0)
        if not self._captures or abs(age_s := time_s - self._times_s[index]) > MAX_ENTRY_AGE_S:
            return Capture()
        capture, next_index = self._captures[index], min(index + 1, len(self) - 1)
        interval_s = self._times_s[next_index] - self._times_s[index]
        can_interpolate = 0 < age_s < interval_s <= MAX_INTERPOLATION_INTERVAL_S
        if abs(age_s) > 1e-3:
            next_capture = self._captures[next_index] if can_interpolate else Capture()
            capture = _advance_capture(capture, next_capture, age_s, interval_s)
        if time_error_s:
            for fraction in (-1, -0.5, 0.5, 1):
                capture = _cover_pose(capture, self.interpolate_capture(time_s + fraction * time_error_s))
        return capture


def find_sidecar(video_path: Path) -> Path | None:
    """Return the subtitle file with the stem of `video_path` in any letter case, preferring the exact stem, or None."""
    expected_names = {f"{video_path.stem}{suffix}".casefold() for suffix in SIDECAR_SUFFIXES}
    try:
        with os.scandir(video_path.parent) as entries:  # faster than creating a Path for each file
            paths = [Path(entry.path) for entry in entries if entry.name.casefold() in expected_names]
    except OSError:  # a directory may allow its files to be opened but not listed
        paths = [video_path.with_suffix(case(suffix)) for suffix in SIDECAR_SUFFIXES for case in (str.upper, str.lower)]
    return min(
        filter(Path.is_file, paths),
        key=lambda path: (path.stem != video_path.stem, SIDECAR_SUFFIXES.index(path.suffix.lower()), path.name),
        default=None,
    )


def read_flight_log(video: VideoReader) -> FlightLog:
    """Read the first of the sidecar file, subtitle track and KLV stream of `video` that has positions.

    If none has, returns the first that has any entries, or else an empty log.
    """
    fallback_log = FlightLog()
    for entries in (_read_sidecar(video), _read_subtitle_track(video.path, video.size), _read_klv_stream(video)):
        if (flight_log := FlightLog(entries)).has_positions:
            return flight_log
        fallback_log = fallback_log or flight_log
    return fallback_log


def _read_sidecar(video: VideoReader) -> Iterator[tuple[float, Capture]]:
    """Yield the entries of the sidecar file of `video`, and log a warning if it exists but gives no position."""
    if not (path := find_sidecar(video.path)):
        return
    has_position, cause = False, "it has no entry with valid coordinates in a DJI or Autel format"
    try:
        if path.stat().st_size > MAX_LOG_BYTES:
            cause, entries = f"it is larger than {MAX_LOG_BYTES // 10**6} MB", iter(list[tuple[float, Capture]]())
        elif path.suffix.lower() == ".ass":
            entries = _read_subtitle_track(path, video.size)
        else:  # FFmpeg's SRT demuxer rejects the logs that have no cues
            data = path.read_bytes()
            entries = dji_log.parse_entries(data.decode(json.detect_encoding(data), "replace"), video.size)
        for time_s, capture in entries:
            has_position |= capture.latitude_deg is not None
            yield time_s, capture
    except OSError as error:
        cause = str(error.strerror)
    if not has_position:
        log.warning("the flight log %s gives no position: %s", path, cause)


def _read_subtitle_track(path: Path, video_size: Size) -> Iterator[tuple[float, Capture]]:
    for time_s, text in read_subtitles(path):
        if capture := dji_log.parse_entry(text, video_size):
            yield time_s, capture


def _read_klv_stream(video: VideoReader) -> Iterator[tuple[float, Capture]]:
    """Yield the entries of the KLV stream of `video`, and log a warning if it exists but gives no position."""
    has_position = False
    for time_s, capture in misb.parse_entries(video.read_klv_payloads()):
        has_position |= capture.latitude_deg is not None
        yield time_s, capture
    if video.has_klv_stream and not has_position:
        log.warning("the KLV stream of %s has no MISB ST 0601 packet with a position and a valid checksum", video.path)


def _advance_capture(capture: Capture, next_capture: Capture, age_s: float, interval_s: float) -> Capture:
    """Return `capture` after `age_s`, interpolated towards `next_capture`, which is `interval_s` later.

    A value that `next_capture` lacks is held, with an error in proportion to `age_s`.
    """
    differences: dict[str, float] = {}
    for name in ("latitude_deg", "longitude_deg", "height_m", "altitude_m", "range_m", *ATTITUDE_FIELDS):
        if None not in (endpoints := (getattr(capture, name), getattr(next_capture, name))):
            difference = endpoints[1] - endpoints[0]
            differences[name] = wrap_degrees(difference) if name.endswith("_deg") else difference
    if capture.altitude_datum != next_capture.altitude_datum:
        differences.pop("altitude_m", None)
    if abs(differences.get("roll_deg", 0)) > 90:  # yaw and roll both flip by 180 degrees when the camera passes nadir
        differences = {name: value for name, value in differences.items() if name not in ATTITUDE_FIELDS}
    fraction = age_s / interval_s if differences else 0
    changes: CaptureFields = {"range_m": capture.range_m if abs(age_s) <= MAX_RANGE_AGE_S else None}
    for name, difference in differences.items():
        value = getattr(capture, name) + fraction * difference
        changes[name] = wrap_degrees(value) if name.endswith("_deg") else value
    position_error_m, attitude_error_deg = SPEED_M_PER_S * age_s, TURN_RATE_DEG_PER_S * age_s
    if "latitude_deg" in differences:
        position_error_m = ACCELERATION_M_PER_S2 * age_s * (interval_s - age_s) / 2
    if "yaw_deg" in differences:  # half of the standard deviation for a step at a uniformly distributed time
        turn_deg = max(abs(differences.get(name, 0)) for name in ATTITUDE_FIELDS)
        attitude_error_deg = turn_deg * math.sqrt(fraction * (1 - fraction)) / 2
    return replace(
        capture,
        **changes,
        time=capture.time and capture.time + timedelta(seconds=age_s),
        position_error_m=math.hypot(capture.position_error_m, position_error_m),
        attitude_error_deg=math.hypot(capture.attitude_error_deg, attitude_error_deg),
        height_error_m=math.hypot(capture.height_error_m, CLIMB_RATE_M_PER_S * age_s * ("height_m" not in differences)),
    )


def _cover_pose(capture: Capture, other: Capture) -> Capture:
    """Return `capture` with errors large enough that the pose of `other` is within two standard deviations."""
    differences = {
        name: getattr(other, name) - getattr(capture, name)
        for name in ("height_m", *ATTITUDE_FIELDS)
        if None not in (getattr(other, name), getattr(capture, name))
    }
    turn_deg = max(abs(wrap_degrees(differences.get(name, 0))) for name in ATTITUDE_FIELDS)
    return replace(
        capture,
        position_error_m=max(capture.position_error_m, (compute_distance_m(capture, other) or 0) / 2),
        height_error_m=max(capture.height_error_m, abs(differences.get("height_m", 0)) / 2),
        attitude_error_deg=max(capture.attitude_error_deg, turn_deg / 2),
    )
