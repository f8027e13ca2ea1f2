"""Ground positions on a grid over one image, between which the page interpolates the position of a manual mark."""

import math
from typing import Any

import numpy as np
from mgrs import MGRS

from misfit_ros.frames import Array
from misfit_ros.geolocation import CameraProjection
from misfit_ros.geolocation.coordinates import EnuOrigin
from misfit_ros.geolocation.surfaces import intersect_profile
from misfit_ros.geolocation.target_registry import MAX_ERROR_M

GRID_COLUMNS, GRID_ROWS = 11, 9
MGRS_BASELINE_M = 2000.0
"""Distance over which the grid's orientation is measured. It is long, because references are truncated to 1 m."""
_RADIUS_95, _INTERVAL_95 = 2.45, 1.96
"""Standard deviations that contain 95% of a circular and of a one-dimensional normal distribution."""


def build_position_grid(projection: CameraProjection) -> dict[str, Any]:
    """Return the grid of `projection` as JSON data. Its outer nodes lie on the image's edges.

    A node is [east, north, inverse depth, error radius in metres, bearing error in degrees, index into `methods`].
    East and north are those of the ray at a depth of 1, and the inverse depth is per kilometre, or 0 without a
    position. All three are linear in the image for flat ground, so that interpolation is then exact.
    """
    (width, height), axes, origin = projection.image_size, projection.pose.optical_axes, projection.origin
    pixels = np.stack(np.meshgrid(np.linspace(0, width, GRID_COLUMNS), np.linspace(0, height, GRID_ROWS)), 2) - 0.5
    directions = projection.intrinsics.unproject_pixels(pixels.reshape(-1, 2)) @ axes[:, :2].T + axes[:, 2]
    lengths = np.linalg.norm(directions, axis=1)
    rays = directions / lengths[:, None]
    horizontals = np.hypot(rays[:, 0], rays[:, 1])
    position_error_m, tilt_errors_rad, heading_error_rad = _compute_errors(projection, rays)
    lateral_errors_rad = np.hypot(tilt_errors_rad, heading_error_rad * horizontals)

    profile = projection.ground.surface.compute_profile(rays)
    tilt_errors_m = (tilt_errors_rad * horizontals)[:, None] * profile.ranges_m
    profile = profile._replace(errors_m=np.hypot(profile.errors_m, tilt_errors_m))
    near_m, ranges_m, far_m = intersect_profile(profile, rays, np.array([-_INTERVAL_95, 0, _INTERVAL_95])).T
    methods = profile.methods[np.arange(len(rays)), np.searchsorted(profile.ranges_m[:-1], ranges_m)]
    with np.errstate(invalid="ignore", divide="ignore"):
        inverse_depths = np.where(ranges_m > 0, lengths / ranges_m, 0)
        range_errors_m = np.maximum(far_m - ranges_m, ranges_m - near_m)
        range_errors_m = np.hypot(range_errors_m, ranges_m * _measure_curvature(inverse_depths) / inverse_depths)
        errors_m = np.hypot(
            _RADIUS_95 * np.hypot(position_error_m, ranges_m * lateral_errors_rad), range_errors_m * horizontals
        )
        sines = _INTERVAL_95 * lateral_errors_rad / horizontals
    located_mask = errors_m <= MAX_ERROR_M
    method_names, method_indices = np.unique(methods, return_inverse=True)
    nodes = np.column_stack([
        directions[:, :2].round(4),
        np.where(located_mask, 1000 * inverse_depths, 0).round(4),
        np.where(located_mask, errors_m, 0).round(1),
        np.where(sines < 1, np.degrees(np.arcsin(sines.clip(0, 1))), 180).round(1),
        method_indices,
    ])  # fmt: skip
    offsets_m = ranges_m[located_mask, None] * rays[located_mask, :2]
    steps_deg = origin.convert_to_geodetic(np.eye(2)) - origin
    return {
        "columns": GRID_COLUMNS,
        "nodes": nodes.tolist(),
        "methods": method_names.tolist(),
        "origin": origin,
        "degreesPerMetre": [(steps_deg[0, 1] + 180) % 360 - 180, steps_deg[1, 0]],
        "mgrsSquares": _fit_mgrs_squares(origin, offsets_m) if len(offsets_m) else [],
    }


def _compute_errors(projection: CameraProjection, rays: Array) -> tuple[float, Array, float]:
    """Return the standard deviations of the camera's position, of the direction of N x 3 `rays`, and of the heading.

    They come from the error model at an image corner, where the lens's error is largest.
    """
    corner = projection.create_observation((0, 0))
    timing_rad, pitch_rad, roll_rad, heading_rad, *lens_rad = np.linalg.norm(corner.ray_jacobian[:, 3:], axis=0)
    axis = projection.pose.optical_axes[:, 2]
    lens_errors_rad = math.hypot(*lens_rad) * np.linalg.norm(rays - axis, axis=1) / np.linalg.norm(corner.ray - axis)
    return (
        math.hypot(np.linalg.norm(corner.position_jacobian_m[:2], axis=1).max(), corner.position_noise_m),
        np.hypot(math.hypot(timing_rad, max(pitch_rad, roll_rad), corner.angle_noise_rad), lens_errors_rad),
        heading_rad / max(math.hypot(*corner.ray[:2]), 1e-6),
    )


def _measure_curvature(values: Array) -> Array:
    """Return half of each node's largest second difference, which bounds the error of interpolating `values`."""
    grid = values.reshape(GRID_ROWS, GRID_COLUMNS)
    vertical = np.pad(np.abs(np.diff(grid, 2, axis=0)), ((1, 1), (0, 0)), "edge")
    horizontal = np.pad(np.abs(np.diff(grid, 2, axis=1)), ((0, 0), (1, 1)), "edge")
    return np.asarray(np.maximum(vertical, horizontal).ravel() / 2)


def _fit_mgrs_squares(origin: EnuOrigin, offsets_m: Array) -> list[dict[str, Any]]:
    """Return the 100 km MGRS squares at the corners of the bounding box of N x 2 `offsets_m` from `origin`.

    Each has its `prefix`, and the 2 x 3 `matrix` from metres east and north to its easting and northing.
    """
    converter, squares = MGRS(), {}
    bounds_m = offsets_m.min(axis=0), offsets_m.max(axis=0)
    corners_m = np.array([(first[0], second[1]) for first in bounds_m for second in bounds_m])
    points_m = corners_m[:, None] + MGRS_BASELINE_M * np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)])
    for corner_points_m, coordinates in zip(points_m, origin.convert_to_geodetic(points_m).tolist(), strict=True):
        if (prefix := converter.toMGRS(*coordinates[0])[:-10]) in squares:
            continue
        references = [converter.toMGRS(*point) for point in coordinates]
        indices = [index for index, reference in enumerate(references) if reference[:-10] == prefix]
        grid_points_m = [(int(references[index][-10:-5]), int(references[index][-5:])) for index in indices]
        inputs = np.column_stack([corner_points_m[indices], np.ones(len(indices))])
        matrix, _, rank, _ = np.linalg.lstsq(inputs, np.add(grid_points_m, 0.5), rcond=None)
        if rank == 3:
            squares[prefix] = {"prefix": prefix, "matrix": matrix.T.round(5).tolist()}
    return list(squares.values())
