"""Parsing of Parrot ANAFI photo metadata."""

from misfit_ros.frames import Camera
from misfit_ros.recordings.capture_fields import CaptureFields
from misfit_ros.recordings.vendors.photo_tags import SENSOR_WIDTH_320_MM, PhotoTags, has_thermal_aspect_ratio

_BOSON_FOCAL_MM = 4.3
"""Focal length of the ANAFI USA's thermal camera, a FLIR Boson 320."""


def is_vendor_photo(tags: PhotoTags) -> bool:
    return tags.make.startswith("PARROT")


def identify_camera(tags: PhotoTags) -> Camera | None:
    """Return THERMAL if the lens or the image size is a thermal camera's. No tag identifies the visible camera."""
    return Camera.THERMAL if _has_boson_lens(tags) or has_thermal_aspect_ratio(tags.size) else None


def parse_photo_fields(tags: PhotoTags) -> CaptureFields:
    """Return the camera's attitude and height, the datum of the EXIF altitude, and a thermal focal length."""
    fields = tags.get_attitude_fields("Camera{}Degree") | tags.get_height_fields("AboveGroundAltitude")
    fields["altitude_datum"] = "ellipsoid" if tags.model.replace(" ", "") == "ANAFIAI" else "geoid"
    if _has_boson_lens(tags):  # an image of another aspect ratio may not span the sensor's width
        name = "focal_length" if has_thermal_aspect_ratio(tags.size) else "typical_focal_length"
        fields[name] = tags.compute_focal_length(SENSOR_WIDTH_320_MM)
    return fields


def _has_boson_lens(tags: PhotoTags) -> bool:
    return "USA" in tags.model and abs((tags.focal_mm or 0) - _BOSON_FOCAL_MM) < 0.01
