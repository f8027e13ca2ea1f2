"""Lens distortion models from CameraInfo, applied in unit coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from misfit_ros.alignment.geometry import DISPLACEMENT_NODES, Box, Warp, invert_matrix, pixels_to_unit, transform_points
from misfit_ros.errors import CalibrationError
from misfit_ros.frames import Array, Size

COEFFICIENT_COUNTS = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}
_RADII = np.linspace(0, 4, 801)  # tangents of the angle from the axis, to 76 degrees


@dataclass(frozen=True)
class Lens:
    """Intrinsics that map points between the distorted image and that of a pinhole camera with the same K."""

    size: Size
    k: tuple[float, ...]
    d: tuple[float, ...]
    model: str

    @classmethod
    def from_camera_info(cls, size: Size, k: Sequence[float], d: Sequence[float], model: str) -> "Lens":
        """Build a lens from CameraInfo's fields, or raise CalibrationError if they are invalid or unsupported."""
        k, d = tuple(map(float, k)), tuple(map(float, d))
        if min(size) <= 0 or len(k) != 9 or not np.isfinite([*k, *d]).all():
            raise CalibrationError(f"expected a positive size, 9 values in k, and finite k and d; got {size}, k={k}")
        if not (0.1 * size[0] < k[0] and 0.8 < k[4] / k[0] < 1.25 and 0 < k[2] < size[0] and 0 < k[5] < size[1]):
            raise CalibrationError(f"its k does not describe a {size[0]}x{size[1]} camera")
        if model != "equidistant" and not any(d):
            return cls(size, k, (), "plumb_bob")
        if model not in COEFFICIENT_COUNTS or any(d[COEFFICIENT_COUNTS[model] :]):
            raise CalibrationError(f"distortion model {model!r} with {len(d)} coefficients is not supported")
        lens = cls(size, k, (d + (0.0,) * 8)[: COEFFICIENT_COUNTS[model]], model)
        points = Box.from_image_size(size).add_margin(-0.1).sample_points(5, 5)
        max_radius = lens._radial_profile[1][-1] * lens.focal_length
        if not (max_radius > 0.25 and np.abs(lens.distort(lens.undistort(points)) - points).max() < 1e-3):
            raise CalibrationError(f"its distortion d={d} is not invertible over the image")
        return lens

    @property
    def focal_length(self) -> float:
        """The horizontal focal length in image widths."""
        return self.k[0] / self.size[0]

    @property
    def camera_matrix(self) -> Array:
        """K in unit coordinates."""
        return self._camera_matrices[0]

    def distort(self, points: Array) -> Array:
        """Map N x 2 undistorted `points` to the distorted image, in unit coordinates."""
        if not self.d:
            return points
        rays = self._to_rays(points)
        radius = np.abs(rays) + 1e-12
        radii, distorted_radii = self._radial_profile
        # Beyond its increasing range the model is not invertible, so it is extrapolated in proportion to the radius.
        extrapolation = np.maximum(radius / radii[-1], 1)
        return self._from_rays(
            rays * (np.interp(radius, radii, distorted_radii) * extrapolation / radius)
            + self._compute_tangential_distortion(rays)
        )

    def undistort(self, points: Array) -> Array:
        """Map N x 2 distorted `points` to the undistorted image, in unit coordinates."""
        if not self.d:
            return points
        rays = distorted_rays = self._to_rays(points)
        radii, distorted_radii = self._radial_profile
        for _ in range(4 if self.model != "equidistant" and any(self.d[2:4]) else 1):
            radial_rays = (
                distorted_rays if rays is distorted_rays else distorted_rays - self._compute_tangential_distortion(rays)
            )
            radius = np.abs(radial_rays) + 1e-12
            rays = radial_rays * (
                np.interp(radius, distorted_radii, radii) * np.maximum(radius / distorted_radii[-1], 1) / radius
            )
        return self._from_rays(rays)

    def compute_ray_tangents(self, points: Array) -> Array:
        """Return the normalised camera coordinates (x / z right, y / z down) of N x 2 distorted unit `points`."""
        return transform_points(self._camera_matrices[1], self.undistort(points))

    @cached_property
    def _radial_profile(self) -> tuple[Array, Array]:
        """A lookup table of undistorted and distorted radii, over the range in which the model is increasing."""
        if self.model == "equidistant":
            angle = np.arctan(_RADII)
            distorted_radii = angle * np.polyval([*self.d[::-1], 1], angle**2)
        else:
            k1, k2, _, _, k3, k4, k5, k6 = (*self.d, 0, 0, 0)[:8]
            distorted_radii = _RADII * np.polyval([k3, k2, k1, 1], _RADII**2) / np.polyval([k6, k5, k4, 1], _RADII**2)
        monotonic_count = max(2, int(np.argmin(np.append(np.diff(distorted_radii) > 0.05 * _RADII[1], False))) + 1)
        return _RADII[:monotonic_count], distorted_radii[:monotonic_count]

    def _compute_tangential_distortion(self, rays: Array) -> Array:
        """Evaluate the tangential terms of OpenCV's distortion model at complex `rays`."""
        if self.model == "equidistant":
            return np.zeros_like(rays)
        rays = rays / np.maximum(np.abs(rays) / self._radial_profile[0][-1], 1)
        p = complex(self.d[3], self.d[2])
        return 2 * p * np.abs(rays) ** 2 + p.conjugate() * rays**2

    @cached_property
    def _camera_matrices(self) -> tuple[Array, Array]:
        """The camera matrix in unit coordinates, and its inverse."""
        matrix = pixels_to_unit(self.size) @ np.array([[self.k[0], 0, self.k[2]], [0, *self.k[4:6]], [0, 0, 1]])
        return matrix, invert_matrix(matrix)

    def _to_rays(self, points: Array) -> Array:
        """Convert N x 2 unit coordinates to normalised camera coordinates, as complex x + iy."""
        return transform_points(self._camera_matrices[1], points).view(np.complex128)[:, 0]

    def _from_rays(self, rays: Array) -> Array:
        """Convert complex normalised camera coordinates to N x 2 unit coordinates."""
        return transform_points(self._camera_matrices[0], rays.view(np.float64).reshape(-1, 2))


Lenses = tuple[Lens, Lens]
"""The visible lens and the thermal lens."""
PINHOLE = Lens((1, 1), (), (), "plumb_bob")
"""The placeholder for a camera without intrinsics. It applies no distortion."""


def convert_warp_to_lenses(warp: Warp, old_lenses: Lenses, new_lenses: Lenses) -> Warp:
    """Refit `warp` so that, with `new_lenses`, it gives the same pixel correspondences as with `old_lenses`."""
    if not any(lens.d for lens in (*old_lenses, *new_lenses)):
        return warp

    def to_thermal(points: Array) -> Array:
        thermal_points = warp.to_thermal(old_lenses[0].undistort(new_lenses[0].distort(points)))
        return new_lenses[1].undistort(old_lenses[1].distort(thermal_points))

    overlap = warp.overlap
    points = overlap.sample_points(9, 7)
    homography = cv2.findHomography(points, to_thermal(points))[0]
    nodes = np.clip(warp.visible.sample_points(*DISPLACEMENT_NODES), overlap.bounds[:2], overlap.bounds[2:])
    displacement = (transform_points(invert_matrix(homography), to_thermal(nodes)) - nodes).view(np.complex128)
    return Warp(homography, warp.visible, warp.thermal).add_displacement(displacement.reshape(DISPLACEMENT_NODES[::-1]))
