"""The CSV writer, and the conversion of tracks to CSV rows and GeoJSON features."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import shapely

from misfit_ros.review.geojson import COLOURS, Feature, build_bearing_line, build_feature, write_feature_collection
from misfit_ros.review.track_store import TrackSummary

CSV_COLUMNS = (
    "track_id", "score", "frames", "first_s", "last_s", "video_s", "stamp_s", "source", "x", "y", "in_visible_view",
    "aligned", "temperature_c", "aircraft_latitude_deg", "aircraft_longitude_deg", "aircraft_altitude_m",
    "target_id", "latitude_deg", "longitude_deg", "error_m", "mgrs", "position_from", "time",
    "position_stamp_s", "frame_time", "speed_m_s", "course_deg", "size_m",
    "bearing_deg", "bearing_error_deg", "bearing_from_latitude_deg", "bearing_from_longitude_deg", "bearing_time",
    "sensor",
)  # fmt: skip
FORMULA_PATTERN = re.compile(r"^(?=\s*[=+\-@])")
"""Matches the start of a cell that a spreadsheet would evaluate as a formula, even inside quotes (CSV injection)."""
_POSITION_COLUMNS = ("error_m", "mgrs", "position_from", "time", "speed_m_s", "course_deg", "size_m")
_BEARING_COLUMNS = ("bearing_deg", "bearing_error_deg", "bearing_time")
_DECIMALS = dict.fromkeys(
    ("x", "y", "temperature_c", "error_m", "speed_m_s", "course_deg", "size_m", "bearing_deg", "bearing_error_deg"), 1
) | {name: 7 for name in CSV_COLUMNS if name.endswith("itude_deg")}


def write_tracks_csv(path: Path, tracks: Iterable[TrackSummary]) -> None:
    """Stream one row of CSV_COLUMNS for each track to `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(format_csv_header(CSV_COLUMNS))
        file.writelines(format_csv_row(serialize_track(track).values()) for track in tracks)


def format_csv_header(columns: Iterable[str]) -> str:
    """Format the first line of a CSV file, with the byte order mark that Excel needs to detect UTF-8."""
    return "\ufeff" + format_csv_row(columns)


def format_csv_row(values: Iterable[Any]) -> str:
    """Format one CSV line. Strings are quoted, and get a leading apostrophe if they match FORMULA_PATTERN."""
    cells = [FORMULA_PATTERN.sub("'", value) if isinstance(value, str) else value for value in values]
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue()


def write_aircraft_geojson(path: Path, tracks: Iterable[TrackSummary]) -> None:
    """Write one GeoJSON point per track at the aircraft's position, omitting tracks that have no such position."""
    features = (
        build_feature(
            shapely.Point(fields["aircraft_longitude_deg"], fields["aircraft_latitude_deg"]),
            f"Aircraft's position at hot spot #{fields['track_id']}",
            "This is not the position of the hot spot.",
            COLOURS["path"],
            {"position_of": "aircraft", **fields},
        )
        for fields in map(serialize_track, tracks)
        if fields["aircraft_latitude_deg"] is not None
    )
    write_feature_collection(path, features)


def iter_target_features(targets: Iterable[list[TrackSummary]]) -> Iterator[Feature]:
    """Yield a GeoJSON point for each target's position and a line for each bearing."""
    for best_track, *_ in targets:
        fields, name = serialize_track(best_track), f"#{best_track.target_id}, not yet checked"
        if best_track.position:
            point = shapely.Point(fields["longitude_deg"], fields["latitude_deg"])
            properties = {"layer": "targets"} | {column: fields[column] for column in _POSITION_COLUMNS}
            description = f"Within {math.ceil(best_track.position.error_m)} m. {fields['time']}".strip()
            yield build_feature(point, f"Hot spot {name}", description, COLOURS["unchecked"], properties)
        for line in build_bearing_line(best_track.bearing) if best_track.bearing else ():
            properties = {"layer": "bearings"} | {column: fields[column] for column in _BEARING_COLUMNS}
            description = "The distance is unknown."
            yield build_feature(line, f"Bearing to hot spot {name}", description, COLOURS["unchecked"], properties)


def serialize_track(track: TrackSummary) -> dict[str, Any]:
    """Return a track's value for each of CSV_COLUMNS, with floats rounded and None for missing values."""
    sample, position, bearing = track.best_sample, track.position, track.bearing
    fields = sample._asdict() | track._asdict() | {"stamp_s": sample.stamp_ns / 1e9, "time": sample.frame_time}
    if bearing:
        fields |= {
            "bearing_deg": bearing.azimuth_deg,
            "bearing_error_deg": bearing.error_deg,
            "bearing_from_latitude_deg": bearing.latitude_deg,
            "bearing_from_longitude_deg": bearing.longitude_deg,
        } | dict.fromkeys(("time", "bearing_time"), format_time(bearing.time))
    if position:
        fields |= vars(position) | {"mgrs": position.mgrs, "position_from": position.method}
        fields |= {"time": format_time(position.time), "position_stamp_s": position.stamp_ns / 1e9}
    return {
        name: round(value, _DECIMALS.get(name, 3)) if isinstance(value := fields.get(name), float) else value
        for name in CSV_COLUMNS
    }


def format_time(time: datetime | None) -> str:
    """Format `time` in ISO 8601, with milliseconds if it has a fraction of a second; "" for None."""
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds") if time else ""
