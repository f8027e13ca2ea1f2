"""The EXIF and XMP values from which a vendor's module derives a photo's camera, pose and focal length."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from misfit_ros.frames import Size
from misfit_ros.recordings.capture_fields import ATTITUDE_FIELDS, CaptureFields, EulerAngles

MAX_MAGNITUDE = 1e9
SENSOR_WIDTH_640_MM, SENSOR_WIDTH_320_MM = 7.68, 3.84
"""Widths of thermal sensors with 640 and 320 columns at a pixel pitch of 12 micrometres."""
UNSPECIFIED_HEIGHT_ERROR_M = 2.0
"""Standard deviation added to a height whose zero is taken to be the take-off point without vendor confirmation."""


@dataclass(frozen=True)
class PhotoTags:
    """One photo's vendor-independent tags."""

    make: str
    model: str
    """`make` and `model` are in upper case, and empty if unknown."""
    size: Size
    raw_size: Size | None
    """Size of the embedded raw thermal image, if there is one."""
    focal_mm: float | None
    zoom: float
    """Digital zoom factor; 1 if the file states none."""
    xmp: Mapping[str, str]
    """The result of `parse_xmp_properties`."""

    def get_text(self, name: str) -> str:
        """Return the XMP property `name`, in any letter case, or an empty string if it is absent."""
        return self.xmp.get(name.lower(), "")

    def get_number(self, name: str) -> float | None:
        """Return the XMP property `name`, a decimal or a fraction; None if it is absent, malformed or not finite."""
        numerator, slash, denominator = self.get_text(name).replace(",", ".").partition("/")
        with suppress(ValueError, ArithmeticError):
            value = float(numerator) / (float(denominator) if slash else 1)
            return value if abs(value) < MAX_MAGNITUDE else None
        return None

    def get_angles(self, name_format: str) -> EulerAngles | None:
        """Return the properties that `name_format` names with Yaw, Pitch and Roll; None without a yaw or a pitch."""
        yaw_deg, pitch_deg, roll_deg = (self.get_number(name_format.format(axis)) for axis in ("Yaw", "Pitch", "Roll"))
        return None if yaw_deg is None or pitch_deg is None else (yaw_deg, pitch_deg, roll_deg or 0.0)

    def get_attitude_fields(self, name_format: str) -> CaptureFields:
        """Return the result of `get_angles` as Capture fields, which are empty if it is None."""
        return dict(zip(ATTITUDE_FIELDS, self.get_angles(name_format) or (), strict=False))

    def get_height_fields(self, name: str) -> CaptureFields:
        """Return the property `name` as a height with UNSPECIFIED_HEIGHT_ERROR_M; empty fields if it is absent."""
        height_m = self.get_number(name)
        return {} if height_m is None else {"height_m": height_m, "height_error_m": UNSPECIFIED_HEIGHT_ERROR_M}

    def compute_focal_length(self, sensor_width_mm: float, default_focal_mm: float | None = None) -> float | None:
        """Compute the focal length in image widths, including the digital zoom; None if no focal length is known."""
        focal_mm = self.focal_mm or default_focal_mm
        return focal_mm and focal_mm * self.zoom / sensor_width_mm


def has_thermal_aspect_ratio(size: Size) -> bool:
    """Return whether `size` is 5:4, as 640x512 and 320x256 thermal sensors are and aerial visible cameras are not."""
    return 4 * size[0] == 5 * size[1]
