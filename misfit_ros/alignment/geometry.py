"""Warps and boxes in unit coordinates, which are independent of image resolution.

In unit coordinates the origin is the image centre, the image width is 1, and lens distortion is removed.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import cv2
import numpy as np

from misfit_ros.alignment.kernels import interpolate_displacement, invert_displacement
from misfit_ros.frames import Array, Size

DISPLACEMENT_NODES = (33, 25)
"""Columns and rows of the displacement field. Calibration files store a grid of this size."""
MAX_DISPLACEMENT_GRADIENT = 0.15
"""Maximum local stretch or shear that the displacement field may introduce."""
IDENTITY = np.eye(3)


def unit_to_pixels(size: Size) -> Array:
    """Return the 3 x 3 matrix from unit coordinates to the pixels of an image of `size`."""
    width, height = size
    return np.array([[width, 0, (width - 1) / 2], [0, width, (height - 1) / 2], [0, 0, 1]])


def pixels_to_unit(size: Size) -> Array:
    """Return the 3 x 3 matrix from the pixels of an image of `size` to unit coordinates."""
    width, height = size
    return np.array([[1, 0, (1 - width) / 2], [0, 1, (1 - height) / 2], [0, 0, width]]) / width


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Return whether two aspect ratios differ by less than 1%, which allows for rounding after a resize."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < 0.01


def compute_max_gradient(displacement: Array, height: float) -> float:
    """Return the largest finite-difference gradient of `displacement`, which spans width 1 and `height`."""
    max_dx, max_dy = np.abs(np.diff(displacement, axis=1)).max(), np.abs(np.diff(displacement, axis=0)).max()
    return float(max(max_dx * (displacement.shape[1] - 1), max_dy * (displacement.shape[0] - 1) / height))


def build_similarity(scale: float = 1, roll_rad: float = 0, x: float = 0, y: float = 0) -> Array:
    """Build the 3 x 3 matrix that scales and rotates about the origin, then translates by (`x`, `y`)."""
    cos, sin = scale * math.cos(roll_rad), scale * math.sin(roll_rad)
    return np.array([[cos, -sin, x], [sin, cos, y], [0, 0, 1]])


def invert_matrix(matrix: Array) -> Array:
    """Return the inverse of `matrix`, or all zeros if it is singular."""
    return cv2.invert(matrix)[1]


def transform_points(matrix: Array, points: Array) -> Array:
    """Apply the homography `matrix` to N x 2 float64 `points`."""
    return cv2.perspectiveTransform(points[None], matrix)[0] if len(points) else points


@dataclass(frozen=True)
class Box:
    """An axis-aligned rectangle, given by its centre and size."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def from_image_size(cls, size: Size) -> "Box":
        """Return the extent of an image of `size` in its own unit coordinates."""
        return cls(0, 0, 1, size[1] / size[0])

    @classmethod
    def from_points(cls, points: Array) -> "Box":
        """Return the bounding box of N x 2 `points`."""
        x, y = points.T.tolist()
        return cls.from_bounds(min(x), min(y), max(x), max(y))

    @classmethod
    def from_bounds(cls, left: float, top: float, right: float, bottom: float) -> "Box":
        return cls((left + right) / 2, (top + bottom) / 2, max(right - left, 0), max(bottom - top, 0))

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom."""
        return self.x - self.width / 2, self.y - self.height / 2, self.x + self.width / 2, self.y + self.height / 2

    @property
    def span(self) -> float:
        """The square root of the area."""
        return float((self.width * self.height) ** 0.5)

    def __and__(self, other: "Box") -> "Box":
        """Return the intersection, which has zero area if the boxes are disjoint."""
        bounds, other_bounds = self.bounds, other.bounds
        return Box.from_bounds(*map(max, bounds[:2], other_bounds[:2]), *map(min, bounds[2:], other_bounds[2:]))

    def add_margin(self, margin: float) -> "Box":
        """Return a copy extended by `margin` on every side. A negative margin gives a smaller box."""
        return Box(self.x, self.y, self.width + 2 * margin, self.height + 2 * margin)

    def sample_points(self, column_count: int, row_count: int) -> Array:
        """Return N x 2 points on a regular grid in row-major order. The outermost points lie on the box's edges."""
        return transform_points(
            np.array([[self.width, 0, self.x], [0, self.height, self.y], [0, 0, 1]]),
            _build_unit_grid(column_count, row_count),
        )


@cache
def _build_unit_grid(column_count: int, row_count: int) -> Array:
    """Build N x 2 points on a regular grid from -0.5 to 0.5 on both axes, in row-major order."""
    return np.dstack(np.meshgrid(np.linspace(-0.5, 0.5, column_count), np.linspace(-0.5, 0.5, row_count))).reshape(
        -1, 2
    )


@dataclass(frozen=True, eq=False)
class Warp:
    """A mapping from visible to thermal unit coordinates: a smooth displacement field, then a homography.

    `visible` and `thermal` are the extents of the two images, each in its own unit coordinates.
    """

    homography: Array
    visible: Box
    thermal: Box
    displacement: Array | None = None
    """Displacements as complex x + iy, on a grid of DISPLACEMENT_NODES that spans the visible image."""

    def to_thermal(self, points: Array) -> Array:
        """Map N x 2 `points` from visible to thermal unit coordinates."""
        return transform_points(
            self.homography, points if self.displacement is None else points + self.sample_displacement(points)
        )

    def to_visible(self, points: Array) -> Array:
        """Map N x 2 `points` from thermal to visible unit coordinates."""
        displaced = transform_points(invert_matrix(self.homography), points)
        if self.displacement is None:
            return displaced
        return invert_displacement(displaced, self.displacement, self.visible.height)

    def sample_displacement(self, points: Array) -> Array:
        """Interpolate the displacement field at N x 2 `points`, which are clamped to the visible image."""
        assert self.displacement is not None
        return interpolate_displacement(points, self.displacement, self.visible.height)

    def compose_with(self, motion: Array) -> "Warp":
        """Return the warp that applies the homography `motion` before this warp's homography."""
        if motion is IDENTITY:
            return self
        homography = self.homography @ motion
        return replace(self, homography=homography / homography[2, 2])

    def interpolate_to(self, other: "Warp", weight: float) -> "Warp":
        """Interpolate linearly from this warp (`weight` 0) to `other` (`weight` 1)."""
        homography = self.homography + weight * (other.homography - self.homography)
        if self.displacement is other.displacement:
            return replace(self, homography=homography)
        start, end = (0 if warp.displacement is None else warp.displacement for warp in (self, other))
        return replace(self, homography=homography, displacement=np.asarray(start + weight * (end - start)))

    def add_displacement(self, increment: Array) -> "Warp":
        """Return a copy with `increment` added to the displacement field, scaled down to MAX_DISPLACEMENT_GRADIENT."""
        displacement = increment if self.displacement is None else self.displacement + increment
        return replace(
            self,
            displacement=displacement
            * min(1, MAX_DISPLACEMENT_GRADIENT / (compute_max_gradient(displacement, self.visible.height) + 1e-9)),
        )

    def decay_displacement(self) -> "Warp":
        """Return a copy with 70% of the displacement, so that a deformation persists only while pairs support it."""
        return self if self.displacement is None else replace(self, displacement=0.7 * self.displacement)

    def apply_zoom(self, visible_zoom: float, thermal_zoom: float = 1.0) -> "Warp":
        """Return the warp for images magnified about their centres by these factors, without a displacement field."""
        return Warp(
            build_similarity(thermal_zoom) @ self.homography @ build_similarity(1 / visible_zoom),
            self.visible,
            self.thermal,
        )

    def transform_images(self, visible_transform: Array, thermal_transform: Array) -> "Warp":
        """Return the warp for images that were scaled and translated by these 3 x 3 transforms of unit coordinates."""
        to_original, displacement = invert_matrix(visible_transform), None
        if self.displacement is not None:
            nodes = transform_points(to_original, self.visible.sample_points(*DISPLACEMENT_NODES))
            shifts = self.sample_displacement(nodes) * visible_transform.diagonal()[:2]
            displacement = shifts.view(np.complex128).reshape(self.displacement.shape)
        return Warp(thermal_transform @ self.homography @ to_original, self.visible, self.thermal, displacement)

    def stretch_to_visible(self) -> "Warp":
        """Return a warp of the same orientation that stretches the thermal image to the visible image's edges."""
        footprint = self.footprint
        return self.compose_with(np.diag([footprint.width, footprint.height / self.visible.height, 1]))

    def letterbox_in_visible(self) -> "Warp":
        """Return a warp of the same orientation that fits the whole thermal image, unstretched, in the visible one."""
        scale = max(self.footprint.width, self.footprint.height / self.visible.height)
        return self.compose_with(np.diag([scale, scale, 1]))

    @property
    def scale(self) -> float:
        """Thermal units per visible unit, at the image centre."""
        (a, b), (c, d) = self.homography[:2, :2].tolist()
        return float(abs(a * d - b * c) ** 0.5)

    def is_valid(self) -> bool:
        """Return whether the images overlap and the homography's vanishing line is far outside both."""
        for matrix, box in ((self.homography, self.visible), (invert_matrix(self.homography), self.thermal)):
            x, y, depth = np.abs(matrix[2]).tolist()
            if not x * box.width + y * box.height < 1.2 * depth:
                return False
        return self.has_overlap()

    def has_overlap(self) -> bool:
        """Return whether the overlap is large enough to register. A zoom can move it out of the visible image."""
        return self.overlap.span > 0.05

    @cached_property
    def footprint(self) -> Box:
        """The bounding box of the thermal image in visible unit coordinates."""
        return Box.from_points(transform_points(invert_matrix(self.homography), self.thermal.sample_points(2, 2)))

    @cached_property
    def overlap(self) -> Box:
        """The part of the visible image that the thermal footprint covers, in visible unit coordinates."""
        return self.footprint & self.visible

    def compute_distance(self, other: "Warp") -> float:
        """Return the mean transfer error between two warps' homographies, as a fraction of the overlap's span."""
        overlap = self.overlap
        points = overlap.add_margin(-0.1 * overlap.span).sample_points(5, 4)
        offsets = transform_points(invert_matrix(self.homography) @ other.homography, points) - points
        return float(np.hypot(*offsets.T).mean() / max(overlap.span, 1e-9))
