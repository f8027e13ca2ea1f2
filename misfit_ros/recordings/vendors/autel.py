"""Parsing of Autel filenames, photo metadata and subtitle coordinates."""

import re

from misfit_ros.frames import Camera
from misfit_ros.recordings.capture_fields import CaptureFields
from misfit_ros.recordings.vendors import dji
from misfit_ros.recordings.vendors.filename_info import FilenameInfo
from misfit_ros.recordings.vendors.photo_tags import SENSOR_WIDTH_640_MM, PhotoTags, has_thermal_aspect_ratio

_FILENAME_PATTERN = re.compile(r"(IRX|MAX)_(\d{1,9})(?!\d)", re.IGNORECASE)
_MODEL_PATTERN = re.compile(r"X[LT]\d{3}")
# Some firmware repeats the minus sign after the decimal point.
_COORDINATE_REGEX = r": ?-?(\d{1,3})[.,]-?(\d{1,12})"
_GPS_PATTERN = re.compile(rf"GPS ?\(([EW]){_COORDINATE_REGEX}, ?([NS]){_COORDINATE_REGEX},")
_THERMAL_FOCAL_MM = {"XT709": 13.0, "XL709": 13.0, "XL715": 9.1}
"""Thermal focal length by EXIF model, for files that state none."""
MAX_NADIR_OVERSHOOT_DEG = 10.0


def parse_filename(stem: str) -> FilenameInfo | None:
    """Parse an IRX_nnnn (thermal) or MAX_nnnn (visible) `stem`; return None for any other name."""
    match = _FILENAME_PATTERN.match(stem)
    return match and FilenameInfo(Camera.THERMAL if match[1].upper() == "IRX" else Camera.VISIBLE, int(match[2]))


def find_log_coordinates(text: str) -> tuple[str, str] | None:
    """Return the signed decimal (latitude, longitude) in a subtitle's `GPS(W: 109.3, N: 40.7, ...)`, or None."""
    if not (match := _GPS_PATTERN.search(text)):
        return None
    return f"{'-' * (match[4] == 'S')}{match[5]}.{match[6]}", f"{'-' * (match[1] == 'W')}{match[2]}.{match[3]}"


def is_vendor_photo(tags: PhotoTags) -> bool:
    """Return whether the make or the model is Autel's. The XL715 writes another make."""
    return tags.make.startswith("AUTEL") or bool(_MODEL_PATTERN.fullmatch(tags.model))


def identify_camera(tags: PhotoTags) -> Camera | None:
    """Return THERMAL for an image with a thermal sensor's aspect ratio. Both cameras write the same model."""
    return Camera.THERMAL if has_thermal_aspect_ratio(tags.size) else None


def parse_photo_fields(tags: PhotoTags) -> CaptureFields:
    """Return the pose, from DJI's properties on newer firmware or Pix4D's on older, and a thermal focal length."""
    fields = dji.parse_pose_fields(tags)
    if fields["height_m"] is None:
        fields |= tags.get_height_fields("AboveGroundAltitude")
    if "yaw_deg" not in fields:
        fields |= _parse_pix4d_attitude(tags)
    if identify_camera(tags):
        fields["focal_length"] = tags.compute_focal_length(SENSOR_WIDTH_640_MM, _THERMAL_FOCAL_MM.get(tags.model))
    return fields


def _parse_pix4d_attitude(tags: PhotoTags) -> CaptureFields:
    """Convert Camera:Yaw, Pitch and Roll to attitude fields; return no fields if they are unknown or ambiguous.

    Pix4D's pitch is 0 at nadir and 90 at the horizon. The XL715 instead writes 0 at the horizon and -90 at nadir, so
    on an unknown model a slightly negative pitch could be either.
    """
    yaw_deg, pitch_deg, roll_deg = angles = tags.get_angles("{}") or (0, 0, 0)
    if not any(angles):
        return {}
    if tags.model != "XL715" and pitch_deg >= -MAX_NADIR_OVERSHOOT_DEG:
        if pitch_deg < 0 and tags.model not in _THERMAL_FOCAL_MM:
            return {}
        pitch_deg -= 90
    # Pix4D's roll is about the image's vertical axis, but a gimbal's is about the optical axis. It is normally 0.
    return {"yaw_deg": yaw_deg, "pitch_deg": pitch_deg, "roll_deg": roll_deg, "attitude_error_deg": abs(roll_deg)}
