"""Ground surfaces: the mean and standard deviation of the ground's elevation along rays from the camera.

Coordinates are metres east, north and up from the camera.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from misfit_ros.frames import Array
from misfit_ros.geolocation.terrain import ElevationTile

LEVEL_GROUND, RANGEFINDER, TERRAIN, TRIANGULATION = "level ground", "rangefinder", "terrain", "triangulation"
"""The values of `GeoPosition.method`."""
MAX_RANGE_M = 2500.0
LEVEL_GRADIENT_ERROR, GRADIENT_ERROR, MAX_GRADIENT_ERROR = 0.05, 0.2, 0.6
"""Standard deviations of the ground's gradient: at least, around a few ground points, and at most."""
VOID_GRADIENT_ERROR = 0.3
"""Growth of the elevation's standard deviation per metre from the nearest data in an elevation model."""
MAX_NEARBY_POINT_COUNT = 32
MIN_GRADIENT_BASELINE_M = 15.0
GRAZING_ERROR_RAD = 0.012
"""Angular error that is added to the terrain's, so that a ray that passes near a ridge may also hit the other side."""
_COARSE_RANGES_M = np.append(0, np.geomspace(2, MAX_RANGE_M, 63))
_FINE_RANGES_M = np.concatenate([np.arange(0, 200, 2.0), np.geomspace(200, MAX_RANGE_M, 220)])
_GRADIENT_STEP_M = 8.0


class GroundProfile(NamedTuple):
    """The ground below S sample points on each of N rays."""

    ranges_m: Array
    """S distances along the rays, increasing from 0."""
    elevations_m: Array
    errors_m: Array
    """N x S means and standard deviations. Both are NaN where the ground is unknown."""
    methods: Array
    """N x S: the main source of each elevation."""


class GroundPoints(NamedTuple):
    """N measured points on the ground."""

    positions_m: Array
    """N x 3."""
    errors_m: Array
    """Standard deviation of each elevation."""
    methods: Array

    def select(self, indices: Array) -> "GroundPoints":
        return GroundPoints(*(values[indices] for values in self))


@dataclass(frozen=True, eq=False)
class MeasuredSurface:
    """Ground that is interpolated between measured points, and tends to the take-off level far from them."""

    points: GroundPoints
    takeoff_elevation_m: float
    """NaN if the take-off level is unknown or is not below the camera."""
    relief_error_m: float
    """Standard deviation of the ground about the take-off level, before `points` are considered."""

    def compute_profile(self, rays: Array, ranges_m: Array = _COARSE_RANGES_M) -> GroundProfile:
        """Return the ground along N x 3 unit `rays`, by inverse-distance weighting."""
        samples_m = ranges_m[:, None] * rays[:, None, :2]
        relief_error_m, gradient_error = self._roughness
        points = self.points
        if len(points.errors_m) > MAX_NEARBY_POINT_COUNT:
            direction = rays[:, :2].mean(axis=0)
            along_m = (points.positions_m[:, :2] @ direction / (direction @ direction + 1e-9)).clip(0, MAX_RANGE_M)
            on_ray_m = along_m[:, None] * rays.mean(axis=0)
            points = points.select(
                np.argsort(np.linalg.norm(points.positions_m - on_ray_m, axis=1))[:MAX_NEARBY_POINT_COUNT]
            )
        squared_distances = np.square(samples_m[:, :, None] - points.positions_m[:, :2]).sum(axis=3)
        variances = points.errors_m**2 + gradient_error**2 * squared_distances
        elevations_m, methods = points.positions_m[:, 2], points.methods
        if np.isfinite(self.takeoff_elevation_m):
            level_variances = relief_error_m**2 + LEVEL_GRADIENT_ERROR**2 * np.square(samples_m).sum(2, keepdims=True)
            variances = np.concatenate([variances, level_variances], axis=2)
            elevations_m, methods = np.append(elevations_m, self.takeoff_elevation_m), np.append(methods, LEVEL_GROUND)
        if not len(elevations_m):
            unknown = np.full(samples_m.shape[:2], np.nan)
            return GroundProfile(ranges_m, unknown, unknown, np.full(unknown.shape, LEVEL_GROUND))
        # The sources' errors are correlated, so several are no more accurate than the best one.
        min_variances = variances.min(axis=2)
        weights = (min_variances[..., None] / variances) ** 3
        weights /= weights.sum(axis=2, keepdims=True)
        means_m = weights @ elevations_m
        scatter = (weights @ elevations_m**2 - means_m**2).clip(0)
        return GroundProfile(ranges_m, means_m, np.sqrt(min_variances + scatter), methods[variances.argmin(axis=2)])

    def compute_normals(self, positions_m: Array) -> Array:
        """Return the N x 3 upward normals, scaled to a vertical component of 1, at N x 2 `positions_m`."""
        return np.tile([0.0, 0, 1], (len(positions_m), 1))

    @cached_property
    def _roughness(self) -> tuple[float, float]:
        """The standard deviations of the relief in metres and of the gradient, updated with the measured points."""
        points = self.points
        if not len(points.errors_m):
            return self.relief_error_m, GRADIENT_ERROR
        offsets_m = np.nan_to_num(points.positions_m[:, 2] - self.takeoff_elevation_m)
        relief_m = float(np.sqrt(max(np.mean(offsets_m**2 - points.errors_m**2), 0)))
        points = points.select(np.argsort(np.linalg.norm(points.positions_m, axis=1))[:MAX_NEARBY_POINT_COUNT])
        steps_m = points.positions_m[:, None] - points.positions_m
        squared_baselines = np.square(steps_m[..., :2]).sum(axis=2)
        pair_mask = squared_baselines > MIN_GRADIENT_BASELINE_M**2
        gradient_error = GRADIENT_ERROR
        if pair_mask.sum() >= 6:
            squared_rises = steps_m[..., 2] ** 2 - points.errors_m**2 - points.errors_m[:, None] ** 2
            measured_variance = 2 * np.mean(squared_rises[pair_mask] / squared_baselines[pair_mask])
            # Points show that the ground is flat only as far as their errors are small against their spacing.
            resolution = np.sqrt(4 * np.mean(points.errors_m**2) / np.mean(squared_baselines[pair_mask]))
            gradient_error = max(measured_variance, np.clip(resolution, GRADIENT_ERROR / 2, GRADIENT_ERROR) ** 2) ** 0.5
        # A path along a contour measures no gradient, but ground far from the take-off level is rarely flat.
        gradient_error = min(max(gradient_error, min(relief_m / 150, 0.35)), MAX_GRADIENT_ERROR)
        return float(np.hypot(self.relief_error_m, relief_m)), gradient_error


@dataclass(frozen=True, eq=False)
class TerrainSurface:
    """An elevation tile, with the camera's position and elevation relative to it."""

    tile: ElevationTile
    camera_position_m: Array
    """Metres east and north of the tile's origin."""
    camera_elevation_m: float
    """The camera's elevation in the elevation model's vertical datum."""
    error_m: float
    fallback: MeasuredSurface
    """The ground between the camera and the first elevation data on a ray."""

    def compute_profile(self, rays: Array) -> GroundProfile:
        """Return the ground along N x 3 unit `rays`. Voids are interpolated, with an error that grows inside them."""
        ranges_m = _FINE_RANGES_M
        samples_m = self.camera_position_m + ranges_m[:, None] * rays[:, None, :2]
        elevations_m = self.tile.sample_elevations(samples_m).astype(float) - self.camera_elevation_m
        errors_m = np.tile(np.hypot(self.error_m, GRAZING_ERROR_RAD * ranges_m), (len(rays), 1))
        methods = np.full(elevations_m.shape, TERRAIN, dtype=f"U{len(TRIANGULATION)}")
        for index, ray in enumerate(rays):
            valid_mask = np.isfinite(elevations_m[index])
            first_valid = int(valid_mask.argmax()) if valid_mask.any() else len(ranges_m)
            if valid_mask.any():
                elevations_m[index] = np.interp(ranges_m, ranges_m[valid_mask], elevations_m[index, valid_mask])
                before_m = np.maximum.accumulate(np.where(valid_mask, ranges_m, -np.inf))
                after_m = np.minimum.accumulate(np.where(valid_mask, ranges_m, np.inf)[::-1])[::-1]
                void_depths_m = np.minimum(ranges_m - before_m, after_m - ranges_m) * np.hypot(*ray[:2])
                errors_m[index] = np.hypot(errors_m[index], VOID_GRADIENT_ERROR * void_depths_m)
            if first_valid:
                fallback = self.fallback.compute_profile(ray[None], ranges_m[:first_valid])
                # The model's own data nearby shows how wrong the fallback may be.
                mismatches_m = np.nan_to_num(elevations_m[index, :first_valid] - fallback.elevations_m[0])
                fallback_errors_m = np.hypot(fallback.errors_m[0], mismatches_m / 2)
                is_better = (fallback_errors_m < errors_m[index, :first_valid]) | ~valid_mask.any()
                indices = np.flatnonzero(is_better)
                elevations_m[index, indices] = fallback.elevations_m[0, indices]
                errors_m[index, indices] = fallback_errors_m[indices]
                methods[index, indices] = fallback.methods[0, indices]
        return GroundProfile(ranges_m, elevations_m, errors_m, methods)

    def compute_normals(self, positions_m: Array) -> Array:
        """Return the N x 3 upward normals, scaled to a vertical component of 1, at N x 2 `positions_m`."""
        steps_m = _GRADIENT_STEP_M * np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
        elevations_m = self.tile.sample_elevations((self.camera_position_m + positions_m)[:, None] + steps_m)
        gradients = np.nan_to_num(elevations_m[:, :2] - elevations_m[:, 2:]) / (2 * _GRADIENT_STEP_M)
        return np.column_stack([-gradients, np.ones(len(positions_m))])


GroundSurface = MeasuredSurface | TerrainSurface


def intersect_profile(profile: GroundProfile, rays: Array, z_scores: Array) -> Array:
    """Return the N x Z ranges at which N x 3 unit `rays` first hit the ground, lowered by Z standard deviations.

    A range is 0 if that ground is above the camera, and infinite if it is unknown or beyond MAX_RANGE_M.
    """
    ranges_m = profile.ranges_m
    clearances_m = (rays[:, 2:] * ranges_m - profile.elevations_m)[:, None] + z_scores[:, None] * profile.errors_m[
        :, None
    ]
    hit_mask = clearances_m <= 0
    indices = hit_mask.argmax(axis=2)
    above_m, below_m = (np.take_along_axis(clearances_m, indices[..., None] - step, 2)[..., 0] for step in (1, 0))
    with np.errstate(invalid="ignore", divide="ignore"):
        fractions = np.nan_to_num(below_m / (below_m - above_m)).clip(0, 1)
        crossings_m = ranges_m[indices] - fractions * (ranges_m[indices] - ranges_m[indices - 1])
    return np.where(indices > 0, crossings_m, np.where(hit_mask[..., 0], 0, np.inf))
