"""What a flight has measured of the ground, and the surface that follows from it for each frame."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.geolocation.pose import CameraPose
from misfit_ros.geolocation.surfaces import (
    RANGEFINDER,
    TRIANGULATION,
    GroundPoints,
    GroundSurface,
    MeasuredSurface,
    TerrainSurface,
)
from misfit_ros.geolocation.terrain import ElevationModel, ElevationTile
from misfit_ros.settings.groups import GroundSettings

MIN_HEIGHT_M = 1.0
"""Minimum usable camera height. Files record 0 for unknown, and below this a small slope dominates the result."""
MIN_BEAM_DEPRESSION_DEG = 15.0
"""Minimum angle below the horizon of a laser beam that measures the ground. A shallower one often ends on a wall."""
RANGE_ERROR_M, OBSTACLE_HEIGHT_M = 3.0, 30.0
"""Standard deviation of a laser range, and the height of a tree or building on whose side an oblique beam may end."""
BAROMETER_ERROR_M, TERRAIN_ERROR_M = 2.0, 3.0
"""Standard deviations of the barometric height and of the elevation model."""
ALTITUDE_ERROR_M, GEOID_ALTITUDE_ERROR_M, RTK_ALTITUDE_ERROR_M, UNDULATION_ERROR_M = 30.0, 8.0, 1.0, 45.0
"""Standard deviations of an altitude with no datum, of ordinary and RTK ones above the geoid, and of the geoid."""
RELIEF_PER_ALTITUDE, RELIEF_PER_DISTANCE, MAX_DISTANCE_RELIEF_M = 0.04, 0.08, 150.0
"""Growth of the relief's standard deviation with the take-off altitude and the distance from the first position."""
LOWLAND_RELIEF_M = 18.0
"""Minimum of the term for a known take-off altitude, because coasts and valley floors also have hills."""
USUAL_MIN_HEIGHT_M, USUAL_MAX_HEIGHT_M = 50.0, 120.0
"""Usual search heights above the ground. A height above take-off outside them suggests that the ground is not level."""
TAKEOFF_RADIUS_M = 500.0
"""Distance from a flight's first position within which the take-off point is assumed to lie."""
MAX_POINT_COUNT, POINT_SPACING_M = 1024, 10.0
LASER_SOURCE_ID, IMAGE_MOTION_SOURCE_ID = -1, -2
_LASER_INTERVAL_S = 0.5
_ECEF, _ELEVATION, _ERROR, _SOURCE = slice(0, 3), 3, 4, 5
"""Columns of a table of ground points. The elevation has the same reference as `CameraPose.elevation_m`."""


@dataclass(frozen=True, eq=False)
class GroundSnapshot:
    """The knowledge of the ground at one frame. Surfaces are built on demand, since most frames have no target."""

    pose: CameraPose
    point_table: Array
    relief_error_m: float
    terrain: tuple[ElevationTile, Array, float, float] | None
    """The leading arguments of `TerrainSurface`, if an elevation model is usable."""

    @property
    def is_known(self) -> bool:
        return bool(self.terrain or len(self.point_table) or (self.pose.capture.height_m or 0) > MIN_HEIGHT_M)

    @cached_property
    def surface(self) -> GroundSurface:
        return self._build_surface(self.point_table)

    def get_surface_without(self, source_id: int) -> GroundSurface:
        """Return the surface without the point from `source_id`, so that a target does not confirm its own range."""
        keep_mask = self.point_table[:, _SOURCE] != source_id
        return self.surface if keep_mask.all() else self._build_surface(self.point_table[keep_mask])

    def _build_surface(self, table: Array) -> GroundSurface:
        pose, height_m = self.pose, self.pose.capture.height_m or 0
        points = GroundPoints(
            np.column_stack([pose.convert_ecef_to_enu(table[:, _ECEF]), table[:, _ELEVATION] - pose.elevation_m]),
            table[:, _ERROR],
            np.where(table[:, _SOURCE] == LASER_SOURCE_ID, RANGEFINDER, TRIANGULATION),
        )
        measured = MeasuredSurface(points, -height_m if height_m > MIN_HEIGHT_M else math.nan, self.relief_error_m)
        return TerrainSurface(*self.terrain, measured) if self.terrain else measured


class GroundModel:
    """Accumulates one flight's ground points and take-off elevation."""

    def __init__(self, settings: GroundSettings) -> None:
        self._settings = settings
        self._elevation_model = ElevationModel(Path(settings.terrain).expanduser()) if settings.terrain else None
        self.reset()

    def reset(self) -> None:
        """Discard everything that earlier frames measured."""
        self._first_pose: CameraPose | None = None
        self._point_table, self._last_laser_s = np.empty((0, 6)), -math.inf
        self._ranged_takeoffs: deque[tuple[float, float]] = deque(maxlen=31)
        """Take-off elevations in the terrain's datum from recent laser ranges, each with its standard deviation."""
        self._nearby_takeoff: tuple[float, float] | None = None
        """The same from the terrain around the flight's first position."""

    def update(self, pose: CameraPose) -> GroundSnapshot:
        """Record the frame's laser range, and return what is known of the ground."""
        if not self._first_pose or self._first_pose.flight_index != pose.flight_index:
            self.reset()
            self._first_pose = pose
        if not pose.elevation_m:
            self._point_table = self._point_table[:0]  # the camera may have climbed since they were measured
        beam_m, point_table, is_new_range = _get_ground_beam(pose), self._point_table, False
        if beam_m is not None:
            point_table = _insert_point(point_table, pose, beam_m, _compute_beam_error(pose, beam_m), LASER_SOURCE_ID)
            if is_new_range := abs(pose.time_s - self._last_laser_s) >= _LASER_INTERVAL_S:
                self._point_table, self._last_laser_s = point_table, pose.time_s
        terrain = self._locate_on_terrain(pose, self._first_pose, beam_m, is_new_range)
        return GroundSnapshot(pose, point_table, self._compute_relief_error(pose, self._first_pose), terrain)

    def add_point(self, pose: CameraPose, offset_m: Array, error_m: float, source_id: int) -> None:
        """Record a triangulated point `offset_m` east, north and up from `pose`, with elevation error `error_m`."""
        self._point_table = _insert_point(self._point_table, pose, offset_m, error_m, source_id)

    def remove_point(self, source_id: int) -> None:
        """Discard the point that the target `source_id` triangulated, if there is one."""
        self._point_table = self._point_table[self._point_table[:, _SOURCE] != source_id]

    def _compute_relief_error(self, pose: CameraPose, first_pose: CameraPose) -> float:
        """Return the standard deviation of unmeasured ground about the take-off level, in metres."""
        takeoff_altitude_m, height_m = pose.takeoff_altitude_m, pose.capture.height_m or 0
        inferred_m = math.hypot(
            0 if math.isnan(takeoff_altitude_m) else max(RELIEF_PER_ALTITUDE * takeoff_altitude_m, LOWLAND_RELIEF_M),
            min(RELIEF_PER_DISTANCE * math.dist(pose.ecef_m, first_pose.ecef_m), MAX_DISTANCE_RELIEF_M),
            max(height_m - USUAL_MAX_HEIGHT_M, USUAL_MIN_HEIGHT_M - height_m, 0),
        )
        # A setting below the default declares flat ground, such as a lake, whatever its altitude.
        inferred_m *= min(self._settings.relief_m / GroundSettings.relief_m, 1)
        return math.hypot(BAROMETER_ERROR_M, pose.capture.height_error_m, self._settings.relief_m / 2, inferred_m)

    def _locate_on_terrain(
        self, pose: CameraPose, first_pose: CameraPose, beam_m: Array | None, is_new_range: bool
    ) -> tuple[ElevationTile, Array, float, float] | None:
        """Return the elevation tile, the camera's position and elevation on it, and the error of that elevation.

        The elevation comes from the most accurate of a laser range, a height above a known take-off elevation, and the
        altitude. Returns None if there is no elevation model or none of these.
        """
        if not self._elevation_model:
            return None
        tile, capture = self._elevation_model.get_tile(pose.origin), pose.capture
        position_m, estimates = tile.origin.convert_to_enu(*pose.origin), []
        if beam_m is not None and (ranged := _compute_ranged_elevation(tile, position_m, beam_m)):
            estimates.append(ranged)
            if capture.height_m and is_new_range:
                self._ranged_takeoffs.append((ranged[0] - capture.height_m, ranged[1]))
        if self._nearby_takeoff is None:
            self._nearby_takeoff = _estimate_takeoff_elevation(tile, first_pose)
        if capture.height_m:
            takeoffs = [(self._settings.takeoff_elevation_m, 0.0)] if self._settings.takeoff_elevation_m else []
            if self._ranged_takeoffs:  # the median rejects ranges that ended on trees
                elevations_m, errors_m = zip(*self._ranged_takeoffs, strict=True)
                takeoffs.append((median(elevations_m), median(errors_m)))
            estimates += [
                (elevation_m + capture.height_m, math.hypot(error_m, BAROMETER_ERROR_M, capture.height_error_m))
                for elevation_m, error_m in takeoffs
            ]
        if not estimates:
            if capture.altitude_m:
                estimates.append((capture.altitude_m, _get_altitude_error(pose)))
            if capture.height_m and math.isfinite(self._nearby_takeoff[0]):
                elevation_m = self._nearby_takeoff[0] + capture.height_m
                if not estimates or abs(elevation_m - estimates[0][0]) < 3 * estimates[0][1]:
                    estimates.append(
                        (elevation_m, math.hypot(self._nearby_takeoff[1], BAROMETER_ERROR_M, capture.height_error_m))
                    )
        if not estimates:
            return None
        elevation_m, error_m = min(estimates, key=lambda estimate: estimate[1])
        conflict_m = max(abs(other_m - elevation_m) - 2 * other_error_m for other_m, other_error_m in estimates)
        return tile, position_m, elevation_m, math.hypot(error_m, TERRAIN_ERROR_M, max(conflict_m, 0) / 2)


def _get_ground_beam(pose: CameraPose) -> Array | None:
    """Return the laser beam's end in metres east, north and up from the camera, if it plausibly hit the ground."""
    axis, range_m = pose.optical_axes[:, 2], pose.capture.range_m or 0
    is_steep = -axis[2] > math.sin(math.radians(MIN_BEAM_DEPRESSION_DEG))
    return axis * range_m if is_steep and -axis[2] * range_m > MIN_HEIGHT_M else None


def _compute_beam_error(pose: CameraPose, beam_m: Array) -> float:
    """Return the standard deviation of the ground's elevation at the end of the beam `beam_m`."""
    height_m = pose.capture.height_m
    obstacle_m = min(max(height_m + beam_m[2], 0), OBSTACLE_HEIGHT_M) if height_m else OBSTACLE_HEIGHT_M / 2
    return math.hypot(RANGE_ERROR_M, obstacle_m * (1 - pose.optical_axes[2, 2] ** 2) ** 2 / 1.5)


def _insert_point(table: Array, pose: CameraPose, offset_m: Array, error_m: float, source_id: int) -> Array:
    """Return a copy of `table` with a new point. It replaces its target's point, or its source's in the same cell."""
    ecef_m, replaced_mask = pose.convert_enu_to_ecef(offset_m[:2]), table[:, _SOURCE] == source_id
    if source_id < 0:
        replaced_mask &= (table[:, _ECEF] // POINT_SPACING_M == ecef_m // POINT_SPACING_M).all(axis=1)
    row = [*ecef_m, pose.elevation_m + offset_m[2], error_m, source_id]
    return np.vstack([table[~replaced_mask][1 - MAX_POINT_COUNT :], row])


def _get_altitude_error(pose: CameraPose) -> float:
    """Return the standard deviation of the pose's altitude as an elevation above the geoid."""
    if pose.capture.altitude_datum == "geoid":
        return RTK_ALTITUDE_ERROR_M if pose.capture.has_rtk_fix else GEOID_ALTITUDE_ERROR_M
    return UNDULATION_ERROR_M if pose.capture.altitude_datum == "ellipsoid" else ALTITUDE_ERROR_M


def _compute_ranged_elevation(tile: ElevationTile, position_m: Array, beam_m: Array) -> tuple[float, float] | None:
    """Return the camera's elevation and its error from a laser beam, or None if the beam ends outside the data.

    The error includes the change of the terrain over the horizontal error of the beam's end.
    """
    radius_m = 3 + 0.05 * float(np.linalg.norm(beam_m))
    steps_m = radius_m * np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)])
    elevations_m = tile.sample_elevations((position_m + beam_m[:2] + steps_m)[None])[0]
    error_m = math.hypot(RANGE_ERROR_M, float(elevations_m.std()))
    return (float(elevations_m[0] - beam_m[2]), error_m) if math.isfinite(error_m) else None


def _estimate_takeoff_elevation(tile: ElevationTile, first_pose: CameraPose) -> tuple[float, float]:
    """Return the take-off elevation and its error from the terrain around a flight's first position; NaN in a void.

    A first pose that is still on the ground gives the take-off point itself.
    """
    height_m = first_pose.capture.height_m
    radius_m = 5.0 if height_m and abs(height_m) < 2 * MIN_HEIGHT_M else TAKEOFF_RADIUS_M
    grid_m = np.stack(np.meshgrid(*[np.linspace(-radius_m, radius_m, 21)] * 2), axis=2)
    elevations_m = tile.sample_elevations(tile.origin.convert_to_enu(*first_pose.origin) + grid_m)
    if not len(elevations_m := elevations_m[np.isfinite(elevations_m)]):
        return math.nan, math.nan
    return float(np.median(elevations_m)), math.hypot(TERRAIN_ERROR_M, float(elevations_m.std()))
