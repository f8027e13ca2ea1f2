"""Parsing of the subtitle flight logs that DJI aircraft write, in ten years of format variants, and Autel imitates."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, pairwise

from misfit_ros.frames import Capture, Size
from misfit_ros.recordings.capture_fields import CaptureFields, build_capture
from misfit_ros.recordings.focal_length import convert_equivalent_focal_length
from misfit_ros.recordings.vendors import autel

MAX_ENTRY_LENGTH = 4000
# The decimal separator may be a point or a comma.
_NUMBER_REGEX, _COORDINATE_REGEX = r"[-+]?\d{1,9}(?:[.,]\d{1,12})?", r"[-+]?\d{1,3}[.,]\d{1,15}"
_CUE_PATTERN = re.compile(r"(\d\d?):(\d\d):(\d\d)[,.](\d{3})[ \t]{0,3}-->")
_DATETIME_PATTERN = re.compile(r"(\d{4})[-.,](\d\d?)[-.,](\d\d?) (\d\d?):(\d\d):(\d\d)(?:[,.](\d{3}))?")
# A value must be followed by a delimiter, because a truncated log may end in the middle of a number.
_KEY_VALUE_PATTERN = re.compile(rf"\b([A-Za-z_]{{1,16}}) ?:? ?({_NUMBER_REGEX})(?=[\]mM\s]|,[ A-Za-z])")
_BRACKETED_COORDINATE_PATTERN = re.compile(rf"\b(latitude|longt?itude) ?: ?({_COORDINATE_REGEX}) ?\]")
_GPS_PATTERN = re.compile(rf"(GPS|RTK) ?\(({_COORDINATE_REGEX}), ?({_COORDINATE_REGEX}), ?{_NUMBER_REGEX}(M?)\)")
_GIMBAL_PATTERN = re.compile(
    rf"G\.PRY ?\(({_NUMBER_REGEX})[^\d,]{{0,2}}, ({_NUMBER_REGEX})[^\d,]{{0,2}}, ({_NUMBER_REGEX})[^\d,]{{0,2}}\)"
)
_FIELD_BY_LOG_KEY = {
    "rel_alt": "height_m",
    "BAROMETER": "height_m",
    "Hb": "height_m",
    "H": "height_m",
    "ReH": "height_m",
    "abs_alt": "altitude_m",
    "altitude": "altitude_m",
    "gb_yaw": "yaw_deg",
    "gb_pitch": "pitch_deg",
    "gb_roll": "roll_deg",
}
_METRES_PER_DEGREE = 111_000


def parse_entries(text: str, video_size: Size) -> Iterator[tuple[float, Capture]]:
    """Yield (video time in seconds, Capture) for each entry of the SRT `text`, timed by its cue or else its datetime.

    Entries are not split at blank lines, because the H20T and H20N write one inside each entry.
    """
    has_cues, first_datetime = bool(_CUE_PATTERN.search(text)), None
    headers = (_CUE_PATTERN if has_cues else _DATETIME_PATTERN).finditer(text)
    for header, next_header in pairwise(chain(headers, [None])):
        assert header
        capture = parse_entry(text[header.start() : next_header and next_header.start()], video_size)
        if has_cues and capture:
            hours, minutes, seconds, milliseconds = map(int, header.groups())
            yield 3600 * hours + 60 * minutes + seconds + milliseconds / 1000, capture
        elif capture and capture.time:
            first_datetime = first_datetime or capture.time
            yield (capture.time - first_datetime).total_seconds(), capture


def parse_entry(text: str, video_size: Size) -> Capture | None:
    """Parse the `text` of one subtitle of a video of `video_size`; return None if it has no flight data."""
    text = text[:MAX_ENTRY_LENGTH]
    # The first value of a key is used, because an entry includes the next one if that one's cue is corrupt.
    values = {key: value.replace(",", ".") for key, value in reversed(_KEY_VALUE_PATTERN.findall(text))}
    fields: CaptureFields = {field: float(values[key]) for key, field in _FIELD_BY_LOG_KEY.items() if key in values}
    fields |= _parse_position(text)
    if gimbal := _GIMBAL_PATTERN.search(text):
        angles_deg = (float(angle.replace(",", ".")) for angle in gimbal.groups())
        fields |= dict(zip(("pitch_deg", "roll_deg", "yaw_deg"), angles_deg, strict=True))
    if focal := values.get("focal_len"):  # 35 mm equivalent, in units of 0.1 mm if it is an integer
        zoom = float(values.get("dzoom_ratio") or values.get("dzoom", 1))
        fields["zoom"] = zoom = max(zoom / 10_000 if zoom >= 10_000 else zoom, 1)
        equivalent_mm = float(focal) / (1 if "." in focal else 10) * zoom
        fields["focal_length"] = convert_equivalent_focal_length(equivalent_mm, video_size)
    if (datetime_match := _DATETIME_PATTERN.search(text)) and 1900 < int(datetime_match[1]) < 9000:
        year, month, day, hour, minute, second, milliseconds = (int(part or 0) for part in datetime_match.groups())
        with suppress(ValueError):
            fields["time"] = datetime(year, month, day, hour, minute, second, 1000 * milliseconds)
    return build_capture(fields) if fields else None


def _parse_position(text: str) -> CaptureFields:
    """Return the position fields in one entry's `text`, with the error that the coordinates' rounding causes."""
    by_prefix = {name[:3]: value for name, value in reversed(_BRACKETED_COORDINATE_PATTERN.findall(text))}
    coordinates = (by_prefix["lat"], by_prefix["lon"]) if len(by_prefix) == 2 else autel.find_log_coordinates(text)
    if gps := _GPS_PATTERN.search(text):  # latitude is first if the tuple ends in M, and otherwise longitude is
        coordinates = (gps[2], gps[3]) if gps[4] else (gps[3], gps[2])
    if not coordinates:
        return {}
    latitude, longitude = (coordinate.replace(",", ".") for coordinate in coordinates)
    decimal_count = max(len(coordinate.partition(".")[2]) for coordinate in (latitude, longitude))
    return {
        "latitude_deg": float(latitude),
        "longitude_deg": float(longitude),
        "position_error_m": 0.6 * _METRES_PER_DEGREE * 10.0**-decimal_count,
        "has_rtk_fix": bool(gps and gps[1] == "RTK"),
    }
