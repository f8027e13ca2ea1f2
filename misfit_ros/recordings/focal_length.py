"""Conversion of the 35 mm equivalents and fields of view in file metadata to focal lengths in image widths."""

import math

from misfit_ros.frames import Size

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)


def convert_equivalent_focal_length(equivalent_mm: float, size: Size) -> float | None:
    """Convert a 35 mm equivalent focal length to image widths; return None if it is outside 5 to 20,000 mm.

    An image wider than 3:2 is assumed to be cropped from a 4:3 sensor.
    """
    long_side, short_side = max(size), min(size)
    diagonal = math.hypot(long_side, 0.75 * long_side if long_side > 1.55 * short_side else short_side)
    return equivalent_mm / FULL_FRAME_DIAGONAL_MM * diagonal / size[0] if 5 <= equivalent_mm <= 20_000 else None


def convert_field_of_view(horizontal_deg: float | None) -> float | None:
    """Convert a horizontal field of view to a focal length in image widths; return None outside 0.05 to 170 degrees."""
    return 0.5 / math.tan(math.radians(horizontal_deg / 2)) if horizontal_deg and 0.05 < horizontal_deg < 170 else None
