"""The aircraft's geodetic position, as read from a recording's metadata."""

import math
from dataclasses import dataclass

import pymap3d

from misfit_ros.frames import Capture
from misfit_ros.geolocation.coordinates import is_valid_position


@dataclass(frozen=True)
class AircraftPosition:
    """WGS 84 position of the aircraft itself, rather than of the ground in its images."""

    latitude_deg: float
    longitude_deg: float
    altitude_m: float | None = None


def make_valid_position(latitude_deg: float, longitude_deg: float, altitude_m: float) -> AircraftPosition | None:
    """Return an AircraftPosition, or None if the coordinates are invalid. A non-finite `altitude_m` becomes None."""
    if not is_valid_position(latitude_deg, longitude_deg):
        return None
    return AircraftPosition(latitude_deg, longitude_deg, altitude_m if math.isfinite(altitude_m) else None)


def compute_distance_m(first: Capture, second: Capture) -> float | None:
    """Compute the straight-line distance between two captures at zero altitude; None if either has no position."""
    if first.latitude_deg is None or second.latitude_deg is None:
        return None
    return math.dist(*(pymap3d.geodetic2ecef(item.latitude_deg, item.longitude_deg, 0) for item in (first, second)))
