"""Parsing of Teal 2 photo metadata. Its EXIF make and model name the camera module, a Teledyne FLIR Hadron."""

import math

from misfit_ros.frames import Camera
from misfit_ros.recordings.capture_fields import CaptureFields, compose_attitude
from misfit_ros.recordings.focal_length import convert_field_of_view
from misfit_ros.recordings.vendors.photo_tags import SENSOR_WIDTH_640_MM, PhotoTags


def is_vendor_photo(tags: PhotoTags) -> bool:
    return tags.make.startswith("TELEDYNE FLIR") and identify_camera(tags) is not None


def identify_camera(tags: PhotoTags) -> Camera | None:
    """Return THERMAL for a Boson and VISIBLE for a Hadron's electro-optical (EO) camera; otherwise None."""
    words = tags.model.split()
    return Camera.THERMAL if "BOSON" in words else Camera.VISIBLE if "EO" in words else None


def parse_photo_fields(tags: PhotoTags) -> CaptureFields:
    """Return the camera's attitude and focal length, and the datum of the EXIF altitude. The file has no height."""
    focal_length = convert_field_of_view(tags.get_number("CameraHorizontalFOV"))
    if tags.model.startswith("BOSON 640") and (tags.zoom > 1 or not focal_length):
        # The larger value is correct whether or not the field of view includes the digital zoom.
        focal_length = max(focal_length or 0, tags.compute_focal_length(SENSOR_WIDTH_640_MM) or 0) or None
    fields: CaptureFields = {"focal_length": focal_length, "altitude_datum": "geoid"}
    platform, camera = tags.get_angles("Platform{}"), tags.get_angles("Camera{}")
    if platform and camera and any(platform + camera):
        # Users report that the camera's angles are relative to the airframe, but Teal does not document it. The error
        # covers the alternative, in which the gimbal has already removed the airframe's tilt.
        fields |= compose_attitude(platform, camera) | {"attitude_error_deg": math.hypot(*platform[1:]) / 2}
    return fields
