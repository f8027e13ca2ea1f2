"""Parsing of DJI filenames, the raw sensor counts in DJI thermal JPEGs, and DJI XMP properties."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np

from misfit_ros.frames import Array, Camera
from misfit_ros.recordings.capture_fields import CaptureFields
from misfit_ros.recordings.vendors.filename_info import FilenameInfo
from misfit_ros.recordings.vendors.photo_tags import PhotoTags

_FILENAME_PATTERN = re.compile(r"DJI_(?:(\d{14})_)?(\d{1,9})_([A-Z]+)(?![a-z0-9])", re.IGNORECASE)
_THERMAL_LENSES, _VISIBLE_LENSES, _SCREEN_CODES = ("T", "THRM"), ("V", "W", "WIDE", "D", "Z", "ZOOM"), ("S", "SCRN")
"""Lens codes in filenames. Visible lenses are in order of preference: zoom may cover too little of the thermal view."""
_RAW_SHAPE_BY_BYTE_COUNT = {2 * height * width: (height, width) for height, width in ((512, 640), (1024, 1280))}
_PIXEL_PITCH_MM = {"ZH20T": 0.012, "ZH20N": 0.012, "H30T": 0.012, "M30T": 0.012, "M3T": 0.012, "M3TD": 0.012,
                   "M4T": 0.012, "MAVIC2-ENTERPRISE-ADVANCED": 0.012, "XT S": 0.017, "FLIR": 0.017}  # fmt: skip
"""Thermal sensor pixel pitch by EXIF Model tag. The XT2 reports its model as FLIR."""
_DEFAULT_FOCAL_MM = {"MAVIC2-ENTERPRISE-ADVANCED": 9.0}
TYPICAL_FOCAL_LENGTH = 1.45
"""Typical focal length of DJI thermal cameras, in image widths. The M3T's is 1.19, and the H20T's 1.76."""
_THERMAL_DISTORTION = {"M3T": -0.33, "M3TD": -0.33, "M30T": -0.27, "MAVIC2-ENTERPRISE-ADVANCED": -0.26, "M4T": -0.12,
                       "H30T": -0.09}  # fmt: skip
"""Thermal lens k1 by EXIF Model tag: the single coefficient that matches Thermogram's calibration near the edges."""
_CAMERA_BY_IMAGE_SOURCE = {"InfraredCamera": Camera.THERMAL, "WideCamera": Camera.VISIBLE, "ZoomCamera": Camera.VISIBLE}
_RTK_FIXED_FLAG = 50
"""RtkFlag of a fixed solution. 0 is no position, 16 a single-point solution and 34 a float solution."""
_XMP_PROPERTY_BY_FIELD = {
    "yaw_deg": "GimbalYawDegree",
    "pitch_deg": "GimbalPitchDegree",
    "roll_deg": "GimbalRollDegree",
}


def parse_filename(stem: str) -> FilenameInfo | None:
    """Parse a DJI `stem` such as DJI_0001_T; return None if it has no known lens code.

    A renamed file that still ends in T, V, W or Z is accepted, with sequence number -1.
    """
    match = _FILENAME_PATTERN.match(stem)
    lens = (match[3] if match else stem.rpartition("_")[2]).upper()
    if not match and (len(lens) > 1 or lens == "D"):
        return None
    sequence_number, time_s = (int(match[2]), _parse_timestamp_s(match[1])) if match else (-1, 0.0)
    if lens in _VISIBLE_LENSES:
        return FilenameInfo(Camera.VISIBLE, sequence_number, time_s, _VISIBLE_LENSES.index(lens))
    if lens in _THERMAL_LENSES or (match and lens in _SCREEN_CODES):
        return FilenameInfo(Camera.THERMAL if lens in _THERMAL_LENSES else None, sequence_number, time_s)
    return None


def extract_raw_counts(segments: Sequence[tuple[str, bytes]]) -> Array | None:
    """Return the H x W uint16 sensor counts in a JPEG's APP3 or APP4 `segments`, or None if there are none.

    Counts increase with temperature, but the file does not state their scale.
    """
    for marker in ("APP3", "APP4"):
        parts = [data for name, data in segments if name == marker]
        if shape := _RAW_SHAPE_BY_BYTE_COUNT.get(sum(map(len, parts))):
            return np.frombuffer(b"".join(parts), "<u2").reshape(shape)
    return None


def identify_camera(tags: PhotoTags) -> Camera | None:
    """Return the camera that ImageSource names, or None if it names neither."""
    return _CAMERA_BY_IMAGE_SOURCE.get(tags.get_text("ImageSource"))


def parse_photo_fields(tags: PhotoTags) -> CaptureFields:
    """Return the fields of `parse_pose_fields`, and a thermal camera's focal length and distortion.

    The focal length comes from the pixel pitch, because the file's 35 mm equivalent has an error of up to 2.5%.
    """
    fields = parse_pose_fields(tags)
    if "yaw_deg" in fields and tags.zoom == 1:
        fields["typical_focal_length"] = TYPICAL_FOCAL_LENGTH
    if tags.raw_size or identify_camera(tags) is Camera.THERMAL:
        fields["radial_distortion"] = _THERMAL_DISTORTION.get(tags.model)
    if tags.raw_size and tags.raw_size[0] and tags.model in _PIXEL_PITCH_MM:
        sensor_width_mm = _PIXEL_PITCH_MM[tags.model] * tags.raw_size[0]
        fields["focal_length"] = tags.compute_focal_length(sensor_width_mm, _DEFAULT_FOCAL_MM.get(tags.model))
    return fields


def parse_pose_fields(tags: PhotoTags) -> CaptureFields:
    """Convert DJI XMP properties to Capture fields: altitude, height, gimbal angles, range, fix type and time.

    Only an RTK receiver's altitude has a known datum. The other type, GpsFusionAlt, is partly barometric.
    """
    fields: CaptureFields = {
        field: value for field, name in _XMP_PROPERTY_BY_FIELD.items() if (value := tags.get_number(name)) is not None
    }
    rtk_flag, altitude_type = tags.get_number("RtkFlag"), tags.get_text("AltitudeType")
    has_rtk_altitude = altitude_type == "RtkAlt" if altitude_type else rtk_flag == _RTK_FIXED_FLAG
    fields |= {
        "altitude_m": tags.get_number("AbsoluteAltitude"),
        "altitude_datum": "ellipsoid" * has_rtk_altitude,
        "has_rtk_fix": has_rtk_altitude and rtk_flag in (None, _RTK_FIXED_FLAG),
        "height_m": tags.get_number("RelativeAltitude"),
        "range_m": tags.get_number("LRFTargetDistance") if tags.get_text("LRFStatus") == "Normal" else None,
    }
    with suppress(ValueError):
        if (time := datetime.fromisoformat(tags.get_text("CreateDate"))).tzinfo:
            fields["time"] = time
    return fields


def _parse_timestamp_s(digits: str | None) -> float:
    """Convert YYYYMMDDhhmmss `digits` to seconds since `datetime.min`; return 0 if they are missing or invalid."""
    with suppress(ValueError):
        return (datetime.strptime(digits or "", "%Y%m%d%H%M%S") - datetime.min).total_seconds()
    return 0.0
