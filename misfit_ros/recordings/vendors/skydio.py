"""Parsing of Skydio filenames and photo metadata. Both cameras share one filename counter and one EXIF model."""

import re

from misfit_ros.frames import Camera
from misfit_ros.recordings.capture_fields import CaptureFields
from misfit_ros.recordings.vendors.photo_tags import (
    SENSOR_WIDTH_320_MM,
    SENSOR_WIDTH_640_MM,
    PhotoTags,
    has_thermal_aspect_ratio,
)

_FILENAME_PATTERN = re.compile(r"S(\d{7})(?:_R)?", re.IGNORECASE)
_THERMAL_FOCAL_LENGTHS = {"X2": 9.1 / SENSOR_WIDTH_320_MM, "VT300": 13.6 / SENSOR_WIDTH_640_MM}
"""Thermal focal length in image widths, by the start of the EXIF model. VT300 is the X10's camera.

The X2's thermal photos have no EXIF focal length, and their CalibratedFocalLength is that of the visible camera.
"""


def parse_sequence_number(stem: str) -> int | None:
    """Return the file counter in a `stem` such as S1000011, or None for any other name."""
    match = _FILENAME_PATTERN.fullmatch(stem)
    return int(match[1]) if match else None


def is_vendor_photo(tags: PhotoTags) -> bool:
    return tags.make.startswith("SKYDIO")


def identify_camera(tags: PhotoTags) -> Camera | None:
    """Return the camera that CameraSource, the model or the image size identifies, or None if none does."""
    source = tags.get_text("CameraSource").upper()
    if "INFRARED" in source or tags.model.endswith("IR") or has_thermal_aspect_ratio(tags.size):
        return Camera.THERMAL
    return Camera.VISIBLE if source else None


def parse_photo_fields(tags: PhotoTags) -> CaptureFields:
    """Return the camera's attitude, its height in the flight's local frame, its altitude and a thermal focal length."""
    fields = tags.get_attitude_fields("CameraOrientationNED/{}") | tags.get_height_fields("CameraPositionFLU/Z")
    fields |= {"altitude_m": tags.get_number("AbsoluteAltitude"), "altitude_datum": "geoid"}
    for model_prefix, focal_length in _THERMAL_FOCAL_LENGTHS.items():
        if tags.model.startswith(model_prefix) and identify_camera(tags) is Camera.THERMAL:
            fields["focal_length"] = focal_length * tags.zoom
    return fields
