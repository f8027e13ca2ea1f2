"""Reading of the node's alert logs into the final state of each track, and the search coverage of each session."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Sensor
from misfit_ros.geolocation import Bearing, GeoPosition
from misfit_ros.geolocation.coordinates import is_valid_position
from misfit_ros.outputs.alert_records import (
    AlertRecord,
    BearingFields,
    CoverageRecord,
    FootprintRecord,
    GapFields,
    PositionFields,
    Record,
    SessionRecord,
    iter_records,
)

MAX_IDLE_S = 2.5
"""A session whose last frame is longer ago than this when its log ends gets a gap."""


@dataclass
class LoggedTrack:
    """A track that was raised and not retracted."""

    path: Path
    first_stamp_ns: int
    latest: AlertRecord
    best: AlertRecord
    """The latest record that has a crop, or else the first record."""
    sensor: Sensor
    """The best that the track has had."""
    crop_jpeg: bytes = b""
    max_score: float = 0.0
    position: GeoPosition | None = None
    bearing: Bearing | None = None
    """The latest bearing, unless `position` is more recent."""
    position_index: int = 0
    """The index in its session of the record that gave `position`."""


@dataclass
class LoggedSession:
    """One activation of a node."""

    session_id: str
    path: Path
    tracks: dict[int, LoggedTrack] = field(default_factory=dict)
    footprints: list[FootprintRecord] = field(default_factory=list)
    coverage: CoverageRecord | None = None
    start_time: datetime | None = None
    record_count: int = 0

    def add_record(self, record: Record, path: Path) -> None:
        """Apply a `record` from the file `path`. Raises ValueError, and changes nothing, if a value is invalid."""
        self.record_count += 1
        if isinstance(record, SessionRecord):
            self.start_time = datetime.fromisoformat(record.time)
        elif isinstance(record, AlertRecord):
            self._add_alert(record, path)
        elif isinstance(record, FootprintRecord):
            _check_position(record)
            if len(record.east_m) != len(record.north_m):
                raise ValueError("east_m and north_m differ in length")
            self.footprints.append(record)
        elif isinstance(record, CoverageRecord):
            if any(len(times) != 2 for gap in record.not_searched + record.visible_not_searched for times in gap.times):
                raise ValueError("an interval needs a start and an end")
            if not self.coverage or path == self.path or record.time >= self.coverage.time:
                self.coverage, self.path = record, path

    def _add_alert(self, alert: AlertRecord, path: Path) -> None:
        if not (0 <= alert.track_id < 2**32 and 0 <= alert.target_id < 2**32):
            raise ValueError("an ID is out of range")
        position = GeoPosition(**_convert_location(alert.position)) if alert.position else None
        bearing = Bearing(**_convert_location(alert.bearing)) if alert.bearing else None
        crop_jpeg = base64.b64decode(alert.crop_jpeg)
        track = self.tracks.setdefault(alert.track_id, LoggedTrack(path, alert.stamp_ns, alert, alert, alert.sensor))
        if path != track.path and alert.stamp_ns < track.latest.stamp_ns:  # an older copy of the same log
            return
        if alert.kind == "retracted":
            del self.tracks[alert.track_id]
            return
        track.path, track.latest, track.max_score = path, alert, max(track.max_score, alert.score)
        track.sensor = min(track.sensor, alert.sensor, key=get_args(Sensor).index)
        if crop_jpeg:
            track.best, track.crop_jpeg = alert, crop_jpeg
        if position:
            track.position, track.bearing, track.position_index = position, None, self.record_count
        elif bearing:
            track.bearing = bearing


def read_alert_logs(paths: Sequence[Path]) -> tuple[list[LoggedSession], dict[str, Any]]:
    """Return the sessions in `paths` in their order, and their combined coverage in the form of searched.json.

    Damaged lines are skipped, and are reported as a gap.
    """
    sessions: dict[str, LoggedSession] = {}
    damage_gaps = []
    for path in paths:
        damaged_count = 0
        try:
            with path.open("rb") as file:
                for record in iter_records(file):
                    try:
                        if record:
                            sessions.setdefault(record.session, LoggedSession(record.session, path)).add_record(
                                record, path
                            )
                    except ValueError:
                        record = None
                    damaged_count += record is None
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from error
        if damaged_count:
            reason = f"{damaged_count} damaged line{'s' * (damaged_count != 1)} of the log could not be read"
            damage_gaps.append(GapFields(reason, 0, [path.name], []))
    if not sessions:
        raise RecordingError(f"there is no alert log record in {', '.join(map(str, paths))}")
    return list(sessions.values()), _combine_coverage(list(sessions.values()), damage_gaps)


def _combine_coverage(sessions: list[LoggedSession], damage_gaps: list[GapFields]) -> dict[str, Any]:
    """Sum the sessions' frame counts and list their gaps, together with the time that each log does not cover."""
    coverages = [session.coverage for session in sessions if session.coverage]
    report: dict[str, Any] = {"not_searched": [], "visible_not_searched": []}
    for key in ("thermal_frames", "searched", "visible_frames", "visible_searched"):
        report[key] = sum(getattr(coverage, key) for coverage in coverages)
    for session in sessions:
        coverage, reasons = session.coverage, []
        suffix = f", in session {session.session_id[:4]}" * (len(sessions) > 1)
        for key in ("not_searched", "visible_not_searched") if coverage else ():
            report[key] += [asdict(gap) | {"reason": gap.reason + suffix} for gap in getattr(coverage, key)]
        if not coverage:
            reasons.append("the log does not say which frames were searched")
        elif coverage.idle_s > MAX_IDLE_S:
            reasons.append(f"no frame was processed in the last {coverage.idle_s:.0f} s of the log")
        if coverage and not coverage.is_final:
            reasons.append(f"the log ends without a shutdown, and has no coverage after {coverage.time}")
        report["not_searched"] += [asdict(GapFields(reason + suffix, 0, [], [])) for reason in reasons]
    report["not_searched"] += map(asdict, damage_gaps)
    return report


def _convert_location(location: PositionFields | BearingFields) -> dict[str, Any]:
    """Return the arguments of the GeoPosition or Bearing for `location`."""
    _check_position(location)
    return vars(location) | {"time": datetime.fromisoformat(location.time) if location.time else None}


def _check_position(location: PositionFields | BearingFields | FootprintRecord) -> None:
    if not is_valid_position(location.latitude_deg, location.longitude_deg):
        raise ValueError("latitude_deg or longitude_deg is out of range")
