"""Validation and combination of the `Capture` fields that the file parsers extract."""

from collections.abc import Mapping
from typing import Any

from misfit_ros.frames import Capture
from misfit_ros.geolocation.attitude import compute_euler_angles, compute_optical_axes
from misfit_ros.geolocation.coordinates import is_valid_position

CaptureFields = dict[str, Any]
"""Values by `Capture` field name, not yet validated."""
EulerAngles = tuple[float, float, float]
"""Yaw, pitch and roll in degrees, in the convention of `Capture`."""
ATTITUDE_FIELDS = ("yaw_deg", "pitch_deg", "roll_deg")
VALID_RANGES = {
    "altitude_m": (-1000, 40_000),
    "height_m": (-10_000, 40_000),
    "yaw_deg": (-360, 360),
    "pitch_deg": (-180, 180),
    "roll_deg": (-360, 360),
    "range_m": (0.1, 200_000),
    "zoom": (1, 1000),
    "focal_length": (0.05, 1000),
}
"""Inclusive limits of each numeric field. A value outside them is corrupt or denotes an unknown value."""
_LEVEL_AXES = compute_optical_axes(0, 0, 0)


def build_capture(fields: Mapping[str, Any]) -> Capture:
    """Create a Capture from `fields`, omitting values that are None, NaN or outside VALID_RANGES.

    An invalid coordinate removes the whole position, and an invalid angle the whole attitude.
    """
    values = {name: value for name, value in fields.items() if value is not None}
    invalid_names = {
        name for name, (low, high) in VALID_RANGES.items() if name in values and not low <= values[name] <= high
    }
    if invalid_names.intersection(ATTITUDE_FIELDS):
        invalid_names.update(ATTITUDE_FIELDS)
    if not is_valid_position(values.get("latitude_deg", float("nan")), values.get("longitude_deg", float("nan"))):
        invalid_names.update(("latitude_deg", "longitude_deg", "position_error_m", "has_rtk_fix"))
    if "altitude_m" in invalid_names or "altitude_m" not in values:
        invalid_names.add("altitude_datum")
    return Capture(**{name: value for name, value in values.items() if name not in invalid_names})


def compose_attitude(platform: EulerAngles, camera: EulerAngles) -> CaptureFields:
    """Return the attitude fields of a camera whose angles are relative to a `platform` with the given attitude.

    The rotations are multiplied, because adding the angles is correct only for a level platform.
    """
    axes = compute_optical_axes(*platform) @ _LEVEL_AXES.T @ compute_optical_axes(*camera)
    return dict(zip(ATTITUDE_FIELDS, compute_euler_angles(axes), strict=True))


def wrap_degrees(angle_deg: float) -> float:
    """Return the equivalent of `angle_deg` in [-180, 180]. An angle in that range is returned without rounding."""
    return angle_deg if abs(angle_deg) <= 180 else (angle_deg + 180) % 360 - 180
