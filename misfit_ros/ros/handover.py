"""The node's alert outputs outside ROS: the on-board log, Cursor on Target and MAVLink."""

import base64
import logging
import math
import os
import time
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.logging import get_logging_directory

from misfit_ros.coverage import SearchCoverage
from misfit_ros.errors import SettingsError
from misfit_ros.frames import Camera, CameraState, Pair
from misfit_ros.geolocation import Bearing, CameraProjection, GeoPosition
from misfit_ros.outputs.alert_log import AlertLog
from misfit_ros.outputs.alert_records import (
    AlertRecord,
    BearingFields,
    CoverageRecord,
    FootprintRecord,
    PositionFields,
    Record,
    SessionRecord,
    encode_record,
    parse_value,
)
from misfit_ros.outputs.endpoints import parse_cot_url, parse_mavlink_url
from misfit_ros.outputs.target_sender import TargetSender
from misfit_ros.pipeline import Result
from misfit_ros.ros.alerts import MAX_ALERTED_TRACKS, AlertEvent
from misfit_ros.settings.alerts import AlertSettings
from misfit_ros.views.crops import is_in_visible_view

log = logging.getLogger(__name__)
COVERAGE_PERIOD_S, IDLE_COVERAGE_PERIOD_S = 1.0, 10.0
"""The intervals between coverage records while frames arrive, and while none do."""
MAX_COVERAGE_BYTES_PER_S = 2000
"""A coverage record that lists many gaps is written less often."""
F = TypeVar("F", PositionFields, BearingFields)


def create_senders(settings: AlertSettings) -> list[TargetSender]:
    """Create a sender, not yet started, for each URL that is set. Raises SettingsError if its extra is missing."""
    senders: list[TargetSender] = []
    try:
        if endpoint := parse_cot_url(settings.cot_url):
            setting, extra = "alerts.cot_url", "tak"
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pytak warns that its HTTP transports, which are unused, need aiohttp
                from misfit_ros.outputs.cot import CotSender
            senders.append(CotSender(endpoint))
        if endpoint := parse_mavlink_url(settings.mavlink_url):
            setting, extra = "alerts.mavlink_url", "mavlink"
            from misfit_ros.outputs.mavlink import MavlinkSender

            senders.append(MavlinkSender(endpoint))
    except ModuleNotFoundError as error:
        advice = f'install this package\'s [{extra}] extra: pip install ".[{extra}]" in its source directory'
        raise SettingsError(f"{setting} requires the module {error.name}; {advice}") from error
    return senders


class AlertHandover:
    """Passes one activation's alerts to the log and to `senders`, each of which has its own thread."""

    def __init__(self, log_file: str, senders: list[TargetSender], node_name: str, coverage: SearchCoverage) -> None:
        self._session_id, self._senders, self._coverage = uuid.uuid4().hex[:16], senders, coverage
        self._projections: dict[tuple[Camera, bool], CameraProjection] = {}
        """The latest projection that has not been logged, by camera and by whether its frame was searched."""
        self._result_s, self._coverage_s, self._coverage_bytes = time.monotonic(), -math.inf, 0
        self._first_stamp_ns: int | None = None
        self._result: Result | None = None
        self._frame_counts: dict[int, int] = {}
        self._log = None
        if path := _select_log_path(log_file, self._session_id):
            session = SessionRecord(self._session_id, node_name, _format_current_time())
            self._log = AlertLog(path, session, self._poll_records)
            log.info("logging alerts to %s", path)
        for sender in senders:
            sender.start()

    def handle_alert(self, event: AlertEvent) -> None:
        """Log and send `event`, which belongs to the latest result."""
        record = self._build_record(event)
        if self._log:
            self._log.append(record)
        for sender in self._senders:
            sender.add_alert(record)

    def handle_result(self, pair: Pair, result: Result) -> None:
        """Count each track's frames, and keep the projections, whose footprints are computed on the log's thread."""
        self._result, self._result_s = result, time.monotonic()
        if self._first_stamp_ns is None:
            self._first_stamp_ns = int(pair.stamp_ns)
        for hot_spot in result.hot_spots:
            previous_count = self._frame_counts.pop(hot_spot.track_id, 0)
            self._frame_counts[hot_spot.track_id] = max(previous_count + (not pair.is_thermal_repeat), 1)
            # A track without a location gets no update event, but the review needs its score and duration.
            if self._log and previous_count and not (hot_spot.place or hot_spot.bearing or pair.is_thermal_repeat):
                self._log.append(self._build_record(AlertEvent("updated", hot_spot, pair.stamp_ns)))
        while len(self._frame_counts) > MAX_ALERTED_TRACKS:
            del self._frame_counts[next(iter(self._frame_counts))]
        if result.projection and not pair.is_thermal_repeat:
            is_searched = result.searched and result.thermal_state is CameraState.LIVE
            self._projections[Camera.THERMAL, is_searched] = result.projection
        if result.visible_projection and result.pictured:
            is_searched = result.visible_searched and result.visible_state is CameraState.LIVE
            self._projections[Camera.VISIBLE, is_searched] = result.visible_projection

    def get_status(self) -> tuple[tuple[bytes, str], dict[str, object]]:
        """Return the diagnostic (level, message) and values."""
        values: dict[str, object] = {"session": self._session_id, "log_file": self._log.path if self._log else "off"}
        errors = [sender.error for sender in self._senders]
        if self._log:
            values |= {"log_written": self._log.written_count, "log_pending": self._log.pending_count}
            errors.insert(0, self._log.error)
        for sender in self._senders:
            name = sender.name.lower()
            values |= {f"{name}_sent": sender.sent_count, f"{name}_pending": sender.queue.pending_count}
        if any(errors):
            return (DiagnosticStatus.ERROR, ". ".join(filter(None, errors))), values
        outputs = ["logging"] * bool(self._log) + [f"sending {sender.name}" for sender in self._senders]
        return (DiagnosticStatus.OK, ", ".join(outputs) or "off"), values

    def close(self) -> None:
        if self._log:
            self._log.close()
        for sender in self._senders:
            sender.close()

    def _build_record(self, event: AlertEvent) -> AlertRecord:
        assert self._result
        hot_spot = event.hot_spot
        return AlertRecord(
            session=self._session_id,
            kind=event.kind,
            stamp_ns=int(event.stamp_ns),
            track_id=int(hot_spot.track_id),
            target_id=int(hot_spot.target_id),
            sensor=hot_spot.sensor,
            score=round(float(hot_spot.score), 3),
            x=round(float(hot_spot.x), 1),
            y=round(float(hot_spot.y), 1),
            frame_count=self._frame_counts.get(hot_spot.track_id, 1),
            in_visible_view=bool(is_in_visible_view(self._result, hot_spot)),
            aligned=bool(self._result.aligned),
            temperature_c=_round_finite(hot_spot.temperature_c, 1),
            size_m=_round_finite(hot_spot.size_m, 2),
            position=_convert_location(hot_spot.place, PositionFields),
            bearing=_convert_location(hot_spot.bearing, BearingFields),
            crop_jpeg=base64.b64encode(event.crop_jpeg).decode(),
        )

    def _poll_records(self, is_final: bool) -> Iterator[Record]:
        """Yield the latest footprints and the coverage, if they are due."""
        now_s = time.monotonic()
        period_s = COVERAGE_PERIOD_S if self._result_s > self._coverage_s else IDLE_COVERAGE_PERIOD_S
        if is_final or now_s - self._coverage_s >= max(period_s, self._coverage_bytes / MAX_COVERAGE_BYTES_PER_S):
            values = {"session": self._session_id, "time": _format_current_time(), "is_final": is_final}
            values |= {"first_stamp_ns": self._first_stamp_ns, "idle_s": round(max(now_s - self._result_s, 0), 1)}
            record = parse_value(values | self._coverage.build_report(), CoverageRecord)
            self._coverage_s, self._coverage_bytes = now_s, len(encode_record(record))
            yield record
        for camera, is_searched in list(self._projections):
            projection = self._projections.pop((camera, is_searched))
            east_m, north_m = projection.compute_footprint().round(1).T.tolist()
            latitude_deg, longitude_deg = (round(float(value), 7) for value in projection.origin)
            stamp_ns = int(projection.pose.stamp_ns)
            yield FootprintRecord(
                self._session_id,
                camera.value,
                bool(is_searched),
                stamp_ns,
                latitude_deg,
                longitude_deg,
                east_m,
                north_m,
            )


def _select_log_path(log_file: str, session_id: str) -> Path | None:
    """Return the path for the setting alerts.log_file, or None if the log is off.

    It uses os.path, which does not raise for an unusable path, so that the search runs and diagnostics report it.
    """
    if log_file.strip().lower() == "off":
        return None
    path = Path(os.path.expanduser(log_file or get_logging_directory())).absolute()  # noqa: PTH111
    if not log_file or log_file.endswith("/") or os.path.isdir(path):  # noqa: PTH112
        return path / time.strftime(f"misfit_alerts_%Y%m%d_%H%M%S_{session_id[:4]}.jsonl")
    return path


def _convert_location(location: GeoPosition | Bearing | None, fields_type: type[F]) -> F | None:
    """Convert a position or a bearing to its stored form, whose floats have 7 decimals for coordinates and else 2."""
    if not location:
        return None
    values: dict[str, Any] = {field.name: getattr(location, field.name) for field in fields(fields_type)}
    for name, value in values.items():
        if name.endswith(("_deg", "_m", "_m_s")):
            values[name] = _round_finite(value, 7 if name.endswith("itude_deg") else 2)
    time_text = location.time and location.time.isoformat(timespec="milliseconds")
    values |= {"stamp_ns": int(location.stamp_ns), "time": time_text}
    return fields_type(**values)


def _round_finite(value: float | None, decimal_count: int) -> float | None:
    return round(float(value), decimal_count) if value is not None and math.isfinite(value) else None


def _format_current_time() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
