"""Parsing of MISB ST 0601 (UAS Datalink Local Set) packets, the KLV metadata of STANAG 4609 transport streams."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from enum import IntEnum

from misfit_ros.frames import Capture
from misfit_ros.recordings.capture_fields import CaptureFields, build_capture, compose_attitude
from misfit_ros.recordings.focal_length import convert_field_of_view

UNIVERSAL_KEY = bytes.fromhex("060e2b34020b01010e01030101000000")
MAX_PACKET_BYTES = 2**16
MAX_ITEM_AGE_S = 30.0
"""Time for which an item stays valid. A sender may omit an unchanged item for this long."""
MAX_RANGE_AGE_S = 0.5
STALE_POSITION_ERROR_M_PER_S = 10.0
UNKNOWN_TILT_ERROR_DEG = 7.0
"""Standard deviation of the platform's pitch and roll if the stream omits them."""
MIN_DEPRESSION_DEG = 3.0
"""Minimum angle below the horizon at which a calculated range is used."""
ASSUMED_GROUND_ERROR_M = 12.0
"""Standard deviation of the ground elevation that a sender assumes when it calculates a range without measuring it."""
_MEASURED_RANGE_FLAG = 0x10
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Tag(IntEnum):
    """The ST 0601 items that are read."""

    TIME = 2
    HEADING = 5
    PITCH = 6
    ROLL = 7
    LATITUDE = 13
    LONGITUDE = 14
    ALTITUDE = 15
    HORIZONTAL_FOV = 16
    SENSOR_AZIMUTH = 18
    SENSOR_ELEVATION = 19
    SENSOR_ROLL = 20
    SLANT_RANGE = 21
    CENTRE_ELEVATION = 25
    FLAGS = 47
    ELLIPSOID_HEIGHT = 75
    CENTRE_ELLIPSOID_HEIGHT = 78
    FULL_PITCH = 90
    FULL_ROLL = 91


_ENCODINGS: dict[int, tuple[int, float, float]] = {
    Tag.TIME: (8, 0, 2**64 - 1),
    Tag.HEADING: (2, 0, 360),
    Tag.PITCH: (2, -20, 20),
    Tag.ROLL: (2, -50, 50),
    Tag.LATITUDE: (4, -90, 90),
    Tag.LONGITUDE: (4, -180, 180),
    Tag.ALTITUDE: (2, -900, 19_000),
    Tag.HORIZONTAL_FOV: (2, 0, 180),
    Tag.SENSOR_AZIMUTH: (4, 0, 360),
    Tag.SENSOR_ELEVATION: (4, -180, 180),
    Tag.SENSOR_ROLL: (4, 0, 360),
    Tag.SLANT_RANGE: (4, 0, 5_000_000),
    Tag.CENTRE_ELEVATION: (2, -900, 19_000),
    Tag.FLAGS: (1, 0, 255),
    Tag.ELLIPSOID_HEIGHT: (2, -900, 19_000),
    Tag.CENTRE_ELLIPSOID_HEIGHT: (2, -900, 19_000),
    Tag.FULL_PITCH: (4, -90, 90),
    Tag.FULL_ROLL: (4, -90, 90),
}
"""(byte count, minimum, maximum) by tag. A range that is symmetric about zero is encoded as a signed integer."""


def parse_entries(payloads: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, Capture]]:
    """Yield (video time in seconds, Capture) for each valid packet in `payloads`, which are (video time, bytes).

    A packet with a wrong checksum is discarded. An omitted item keeps its last value for MAX_ITEM_AGE_S.
    """
    items: dict[int, tuple[float, float]] = {}
    for time_s, payload in payloads:
        for packet in payload.split(UNIVERSAL_KEY)[1:]:
            if new_values := _parse_packet(packet):
                items |= {tag: (value, time_s) for tag, value in new_values.items()}
                ages_s = {tag: abs(time_s - item_time_s) for tag, (_, item_time_s) in items.items()}
                values = {tag: value for tag, (value, _) in items.items() if ages_s[tag] <= MAX_ITEM_AGE_S}
                yield time_s, _convert_to_capture(values, ages_s)


def _parse_packet(data: bytes) -> dict[int, float]:
    """Decode the known items of the packet whose bytes after UNIVERSAL_KEY start `data`; none if it is corrupt."""
    values = {}
    with suppress(IndexError):
        length, offset = _read_ber_length(data, 0)
        end = offset + length
        if not 4 <= length <= MAX_PACKET_BYTES or end > len(data):
            return {}
        checked = UNIVERSAL_KEY + data[: end - 2]  # the checksum is the sum of these as big-endian 16-bit words
        if (256 * sum(checked[::2]) + sum(checked[1::2])) % 2**16 != int.from_bytes(data[end - 2 : end], "big"):
            return {}
        while offset < end:
            tag = data[offset]  # a multi-byte tag starts with a byte above 127, which is not in _ENCODINGS
            while data[offset] > 127:
                offset += 1
            length, offset = _read_ber_length(data, offset + 1)
            if tag in _ENCODINGS:
                values[tag] = _decode_value(data[offset : offset + length], *_ENCODINGS[tag])
            offset += length
        return values if offset == end else {}
    return {}


def _read_ber_length(data: bytes, offset: int) -> tuple[int, int]:
    """Return the BER-encoded length at `offset` in `data`, and the offset of the byte after it."""
    if data[offset] < 128:
        return data[offset], offset + 1
    end = offset + 1 + data[offset] - 128
    return int.from_bytes(data[offset + 1 : end], "big"), end


def _decode_value(data: bytes, byte_count: int, minimum: float, maximum: float) -> float:
    """Map the big-endian integer `data` linearly to [minimum, maximum]; return NaN if it denotes an unknown value.

    Those are an item of zero (or any other wrong) length, and the most negative signed integer.
    """
    is_signed = minimum == -maximum
    integer, max_integer = int.from_bytes(data, "big", signed=is_signed), 2 ** (8 * byte_count - is_signed) - 1
    if len(data) != byte_count or integer < -max_integer:
        return math.nan
    return integer / max_integer * maximum if is_signed else minimum + integer * ((maximum - minimum) / max_integer)


def _convert_to_capture(values: Mapping[int, float], ages_s: Mapping[int, float]) -> Capture:
    """Convert the current item `values` to a Capture. `ages_s` holds the time since each item was received."""
    fields = _compute_attitude_fields(values)
    for datum, tag in (("ellipsoid", Tag.ELLIPSOID_HEIGHT), ("geoid", Tag.ALTITUDE)):
        if math.isfinite(values.get(tag, math.nan)):
            fields |= {"altitude_m": values[tag], "altitude_datum": datum}
    range_m, range_error_m = _compute_range(values, ages_s, -fields.get("pitch_deg", 0))
    position_age_s = min(ages_s.get(Tag.LATITUDE, 0), ages_s.get(Tag.LONGITUDE, 0))
    fields |= {
        "latitude_deg": values.get(Tag.LATITUDE),
        "longitude_deg": values.get(Tag.LONGITUDE),
        "position_error_m": math.hypot(STALE_POSITION_ERROR_M_PER_S * position_age_s, range_error_m),
        "focal_length": convert_field_of_view(values.get(Tag.HORIZONTAL_FOV)),
        "range_m": range_m,
    }
    if 0 < (time_us := values.get(Tag.TIME, 0)) < 1e16:
        fields["time"] = _EPOCH + timedelta(microseconds=time_us, seconds=ages_s[Tag.TIME])
    return build_capture(fields)


def _compute_range(
    values: Mapping[int, float], ages_s: Mapping[int, float], depression_deg: float
) -> tuple[float | None, float]:
    """Return the range to the frame centre, or None, and the horizontal standard deviation that it adds, in metres.

    A slant range that is not flagged as measured, or one derived from the frame centre's elevation, depends on the
    sender's assumed ground. It is used only if the camera points at least MIN_DEPRESSION_DEG below the horizon.
    """
    slant_range_m = values.get(Tag.SLANT_RANGE, 0) if ages_s.get(Tag.SLANT_RANGE, 0) <= MAX_RANGE_AGE_S else 0
    flags = values.get(Tag.FLAGS, 0)
    if slant_range_m > 0 and flags > 0 and round(flags) & _MEASURED_RANGE_FLAG:
        return slant_range_m, 0.0
    if depression_deg < MIN_DEPRESSION_DEG:
        return None, 0.0
    depression_rad = math.radians(depression_deg)
    ranges_m = [slant_range_m] + [
        (values.get(sensor_tag, math.nan) - values.get(centre_tag, math.nan)) / math.sin(depression_rad)
        for sensor_tag, centre_tag in (
            (Tag.ALTITUDE, Tag.CENTRE_ELEVATION),
            (Tag.ELLIPSOID_HEIGHT, Tag.CENTRE_ELLIPSOID_HEIGHT),
        )
    ]
    range_m = next((range_m for range_m in ranges_m if range_m > 0), None)
    return range_m, ASSUMED_GROUND_ERROR_M / math.tan(depression_rad) if range_m else 0.0


def _compute_attitude_fields(values: Mapping[int, float]) -> CaptureFields:
    """Compose the platform's attitude with the sensor's relative angles; return no fields if an angle is unknown."""
    pitch_deg, roll_deg = (
        values.get(Tag.FULL_PITCH, values.get(Tag.PITCH)),
        values.get(Tag.FULL_ROLL, values.get(Tag.ROLL)),
    )
    platform = values.get(Tag.HEADING, math.nan), pitch_deg or 0, roll_deg or 0
    sensor = (
        values.get(Tag.SENSOR_AZIMUTH, math.nan),
        values.get(Tag.SENSOR_ELEVATION, math.nan),
        values.get(Tag.SENSOR_ROLL, 0),
    )
    if not all(map(math.isfinite, platform + sensor)):
        return {}
    error_deg = UNKNOWN_TILT_ERROR_DEG if None in (pitch_deg, roll_deg) else 0.0
    return compose_attitude(platform, sensor) | {"attitude_error_deg": error_deg}
