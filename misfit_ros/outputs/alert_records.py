"""The records of the alert log, version 1, and their JSON Lines encoding. Field names are keys in stored files."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, BinaryIO, Literal, get_args, get_origin

from misfit_ros.errors import RecordingError
from misfit_ros.frames import Sensor

FORMAT_VERSION = 1
SIGNATURE = b'{"record":"misfit_alert_log",'
MAX_LINE_BYTES = 2**21


@dataclass(frozen=True)
class PositionFields:
    """A target's WGS 84 position, with its 95% error radius."""

    latitude_deg: float
    longitude_deg: float
    error_m: float
    method: str
    stamp_ns: int
    time: str | None = None
    """The ISO 8601 time at which the position held."""
    speed_m_s: float | None = None
    course_deg: float | None = None


@dataclass(frozen=True)
class BearingFields:
    """The aircraft's WGS 84 position, and the true direction from it to a target, with its 95% half-angle."""

    latitude_deg: float
    longitude_deg: float
    azimuth_deg: float
    error_deg: float
    stamp_ns: int
    time: str | None = None


@dataclass(frozen=True)
class SessionRecord:
    """The start of one activation of the node. Track and target IDs are unique only within a `session`."""

    session: str
    node: str
    time: str
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class AlertRecord:
    """A change in one track's alert."""

    session: str
    kind: Literal["raised", "updated", "retracted"]
    stamp_ns: int
    track_id: int
    target_id: int
    sensor: Sensor
    score: float
    x: float
    y: float
    """The centre in visible pixels."""
    frame_count: int = 1
    """The number of frames in which the track has been reported so far."""
    in_visible_view: bool = True
    aligned: bool = True
    temperature_c: float | None = None
    size_m: float | None = None
    position: PositionFields | None = None
    bearing: BearingFields | None = None
    crop_jpeg: str = ""
    """Base64; only a "raised" record has one."""


@dataclass(frozen=True)
class FootprintRecord:
    """The ground in one frame of `camera`."""

    session: str
    camera: Literal["visible", "thermal"]
    searched: bool
    stamp_ns: int
    latitude_deg: float
    longitude_deg: float
    """The aircraft's position."""
    east_m: list[float]
    north_m: list[float]
    """The polygon's vertices, relative to the aircraft."""


@dataclass(frozen=True)
class GapFields:
    """An entry of `not_searched` in searched.json."""

    reason: str
    count: int
    files: list[str]
    times: list[list[float]]


@dataclass(frozen=True)
class CoverageRecord:
    """The session's cumulative search coverage, as in searched.json. It supersedes all earlier ones."""

    session: str
    time: str
    first_stamp_ns: int | None
    """The stamp of the first frame, from which the gaps' times count."""
    idle_s: float
    """Time since the pipeline's latest result."""
    is_final: bool
    """Whether the node shut down or was deactivated normally."""
    thermal_frames: int
    searched: int
    not_searched: list[GapFields]
    visible_frames: int
    visible_searched: int
    visible_not_searched: list[GapFields]


Record = SessionRecord | AlertRecord | FootprintRecord | CoverageRecord
_RECORD_NAMES: dict[type, str] = {
    SessionRecord: "misfit_alert_log",
    AlertRecord: "alert",
    FootprintRecord: "footprint",
    CoverageRecord: "coverage",
}
_RECORD_TYPES = {name: record_type for record_type, name in _RECORD_NAMES.items()}


def encode_record(record: Record) -> bytes:
    """Encode `record` as one line of ASCII JSON."""
    values = {"record": _RECORD_NAMES[type(record)], **vars(record)}
    return json.dumps(values, separators=(",", ":"), default=vars).encode() + b"\n"


def iter_records(file: BinaryIO) -> Iterator[Record | None]:
    """Yield each record in `file`, and None for each damaged line.

    A power cut can leave a torn line or a run of zero bytes, after which a later session may have appended. Raises
    RecordingError for a session of a later format version.
    """
    while line := file.readline(MAX_LINE_BYTES):
        if b"\0" in line:
            yield None
            line = line.rpartition(b"\0")[2]
        if not line.strip():
            continue
        try:
            values = json.loads(line)
            record_type = _RECORD_TYPES[values["record"]]
            if record_type is SessionRecord and values["version"] > FORMAT_VERSION:
                raise RecordingError(
                    f"{file.name} is an alert log of version {values['version']}, but this release reads only up to "
                    f"version {FORMAT_VERSION}; upgrade misfit_ros"
                )
            yield parse_value(values, record_type)
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            yield None


def has_signature(path: Path) -> bool:
    """Return whether `path` is a readable regular file with a session record near its start."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return SIGNATURE in file.read(MAX_LINE_BYTES)
    return False


def parse_value(value: Any, value_type: Any) -> Any:
    """Convert a JSON `value` to `value_type`. Raises TypeError, ValueError or KeyError if it is not of that type."""
    if value_type in (str, int, float, bool):
        if value_type is float and isinstance(value, int | float) and math.isfinite(value):
            return float(value)
        if value_type is not float and type(value) is value_type and not (value_type is int and abs(value) >= 2**63):
            return value
    elif is_dataclass(value_type) and isinstance(value_type, type):
        field_types = _get_field_types(value_type)
        return value_type(**{name: parse_value(value[name], field_types[name]) for name in field_types})
    elif isinstance(value_type, UnionType):
        return None if value is None else parse_value(value, get_args(value_type)[0])
    elif get_origin(value_type) is list:
        return [parse_value(item, get_args(value_type)[0]) for item in value]
    elif value in get_args(value_type):
        return value
    raise ValueError(f"expected {value_type}")


@cache
def _get_field_types(record_type: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(record_type)}
