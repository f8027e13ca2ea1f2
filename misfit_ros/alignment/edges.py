"""Edge orientation fields: features that both cameras share, because they do not depend on contrast polarity."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.alignment.geometry import Box, Warp, build_similarity, transform_points, unit_to_pixels
from misfit_ros.alignment.kernels import compute_orientation_field, downsample_to_grey, normalize_edge_field
from misfit_ros.alignment.lens import Lens, Lenses
from misfit_ros.frames import Array, Size, get_image_size
from misfit_ros.imaging.warps import WarpMesh

_MESH_NODES = (17, 13)
"""Columns and rows of the mesh at which a warp is evaluated exactly; positions between nodes are interpolated."""


@dataclass(frozen=True)
class SamplingGrid:
    """A grid of square pixels over `box`, in visible unit coordinates, onto which both images are resampled."""

    box: Box
    size: Size

    @classmethod
    def from_box(cls, box: Box, pitch: float, size_multiple: int) -> "SamplingGrid":
        """Build a grid centred on `box` with pixel size `pitch` and sides that are multiples of `size_multiple`."""
        width, height = (
            max(round(side / pitch / size_multiple), 1) * size_multiple for side in (box.width, box.height)
        )
        return cls(Box(box.x, box.y, width * pitch, height * pitch), (width, height))

    @property
    def pitch(self) -> float:
        """The size of one grid pixel in unit coordinates."""
        return self.box.width / self.size[0]


class EdgePyramid:
    """A lazily built greyscale Gaussian pyramid of one image, from which edge fields are sampled."""

    def __init__(self, image: Array, lens: Lens, pitch: float, region: Box | None = None) -> None:
        """Downsample `image` to a pixel size near `pitch`, cropped to `region` if given (both in unit coordinates)."""
        size = get_image_size(image)
        self.lens, self.box = lens, Box.from_image_size(size)
        factor = min(max(math.floor(pitch * size[0] + 0.25), 1), *size)
        offset = (1 / factor - 1) / 2
        to_blocks = build_similarity(1 / factor, 0, offset, offset) @ unit_to_pixels(size)
        block_bounds = (0, 0, size[0] // factor, size[1] // factor)
        if region is not None:
            block_bounds = _clip_region(
                block_bounds,
                Box.from_points(transform_points(to_blocks, lens.distort(region.sample_points(3, 3)))).add_margin(3),
            )
        self._to_pixels = build_similarity(1, 0, -block_bounds[0], -block_bounds[1]) @ to_blocks
        rows = np.ascontiguousarray(image).reshape(size[1], -1)
        self._levels = [downsample_to_grey(rows, rows.shape[1] // size[0], factor, block_bounds)]

    def compute_texture_fraction(self) -> float:
        """Return the fraction of a 64 x 48 thumbnail whose morphological gradient exceeds a dark sensor's noise."""
        grey = cv2.resize(self._levels[0], (64, 48), interpolation=cv2.INTER_AREA)
        return float((cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 4).mean())

    def sample_edge_field(self, grid: SamplingGrid, warp: Warp | None = None) -> Array:
        """Return the 2 x H x W edge field on `grid`, which is 0 outside the image. Pass `warp` for the thermal image.

        The planes are the cosine and sine of twice the gradient angle, attenuated where the gradient is weak relative
        to its neighbourhood.
        """
        image, x, y, source_size = self._resample(grid, warp)
        field, magnitude = compute_orientation_field(image)
        normalize_edge_field(field, magnitude, cv2.blur(magnitude, (11, 11)), x, y, source_size)
        return field

    def sample_image(self, grid: SamplingGrid, warp: Warp | None = None) -> Array:
        """Return the float32 grey image on `grid`, with replicated borders. Pass `warp` for the thermal image."""
        return self._resample(grid, warp)[0]

    def _resample(self, grid: SamplingGrid, warp: Warp | None) -> tuple[Array, Array, Array, Size]:
        """Resample the best pyramid level on `grid`. Return the image, its source x and y, and the level's size."""
        points = grid.box.sample_points(*_MESH_NODES)
        nodes = transform_points(self._to_pixels, self.lens.distort(warp.to_thermal(points) if warp else points))
        centre_index = len(nodes) // 2
        stride = math.dist(nodes[centre_index], nodes[centre_index + 1]) * (_MESH_NODES[0] - 1) / grid.size[0]
        level = math.floor(math.log2(min(max(stride, 1), 64)) + 0.4)
        while len(self._levels) <= level:
            self._levels.append(cv2.pyrDown(self._levels[-1]))
        source = self._levels[level]
        mesh = WarpMesh((nodes / 2**level).astype(np.float32).reshape(*_MESH_NODES[::-1], 2), get_image_size(source))
        x, y = mesh.compute_remap_coordinates(grid.size)
        return cv2.remap(source, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), x, y, get_image_size(source)


def build_edge_pyramids(
    visible: Array, thermal: Array, lenses: Lenses, warp: Warp, grid: SamplingGrid
) -> tuple[EdgePyramid, EdgePyramid]:
    """Build the visible and thermal pyramids, cropped and downsampled to what `grid` needs."""
    thermal_region = Box.from_points(
        transform_points(warp.homography, grid.box.add_margin(0.03 * grid.box.span).sample_points(2, 2))
    )
    visible_pyramid = EdgePyramid(visible, lenses[0], grid.pitch, grid.box)
    return visible_pyramid, EdgePyramid(thermal, lenses[1], grid.pitch * warp.scale, thermal_region)


def _clip_region(bounds: tuple[int, int, int, int], region: Box) -> tuple[int, int, int, int]:
    """Round `region` to integer left, top, right and bottom, clipped to `bounds` and at least one pixel in size."""
    left, top, right, bottom = map(round, region.bounds)
    left, top = min(max(left, 0), bounds[2] - 1), min(max(top, 0), bounds[3] - 1)
    return left, top, min(max(right, left + 1), bounds[2]), min(max(bottom, top + 1), bounds[3])
