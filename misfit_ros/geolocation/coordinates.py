"""Geodetic positions, and conversion to and from a local east-north-up (ENU) tangent plane."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pymap3d
from mgrs import MGRS

from misfit_ros.frames import Array


@dataclass(frozen=True)
class GeoPosition:
    """A target's estimated position on the ground at one time, in WGS 84."""

    latitude_deg: float
    longitude_deg: float
    error_m: float
    """Radius of the circle that contains the target with 95% probability."""
    method: str
    """The main source of the range: `rangefinder`, `terrain`, `triangulation` or `level ground`."""
    stamp_ns: int = 0
    """Stamp of the frame at which the position held."""
    time: datetime | None = None
    """Capture time of that frame; None if the recording has no calendar time."""
    speed_m_s: float | None = None
    course_deg: float | None = None
    """Speed, and direction of travel clockwise from true north. Both are None unless movement is measured."""

    @property
    def mgrs(self) -> str:
        """The position as a Military Grid Reference System string."""
        return str(MGRS().toMGRS(self.latitude_deg, self.longitude_deg))


@dataclass(frozen=True)
class Bearing:
    """The direction from the aircraft to a target whose range cannot be bounded."""

    latitude_deg: float
    longitude_deg: float
    """The aircraft's position in WGS 84, which is not the target's."""
    azimuth_deg: float
    """Direction to the target, clockwise from true north."""
    error_deg: float
    """Half-angle of the sector that contains the target with 95% probability; at most 180."""
    stamp_ns: int = 0
    time: datetime | None = None
    """Stamp and capture time of the frame, as in `GeoPosition`."""


class EnuOrigin(NamedTuple):
    """The WGS 84 origin of a local tangent plane, whose coordinates are metres east and north."""

    latitude_deg: float
    longitude_deg: float

    def convert_to_enu(self, latitude_deg: Any, longitude_deg: Any) -> Array:
        """Convert scalars or arrays of latitude and longitude to ... x 2 metres east and north of this origin."""
        return np.stack(pymap3d.geodetic2enu(latitude_deg, longitude_deg, 0, *self, 0)[:2], axis=-1)

    def convert_to_geodetic(self, east_north_m: Array) -> Array:
        """Convert ... x 2 metres east and north of this origin to ... x 2 (latitude, longitude) in degrees."""
        return np.stack(pymap3d.enu2geodetic(east_north_m[..., 0], east_north_m[..., 1], 0, *self, 0)[:2], axis=-1)


def is_valid_position(latitude_deg: float, longitude_deg: float) -> bool:
    """Return whether the coordinates are in range and are not NaN or (0, 0), which receivers write without a fix."""
    return abs(latitude_deg) <= 90 and abs(longitude_deg) <= 180 and not latitude_deg == longitude_deg == 0
