"""Resampling of the thermal image onto the visible camera's pixel grid.

Every warp here maps visible pixels to thermal pixels. Integer coordinates are pixel centres: the top left pixel is
centred on (0, 0) and covers -0.5 to 0.5.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from misfit_ros.frames import Array, Size

MESH_GRID_SIZE, FINE_MESH_GRID_SIZE = (33, 25), (129, 97)


@dataclass(frozen=True, eq=False)
class WarpMesh:
    """A visible-to-thermal warp, sampled on a regular grid of nodes and interpolated bilinearly between them.

    The outer nodes lie on the visible image's edges.
    """

    nodes: Array
    """Rows x columns x 2 float32: the thermal x and y of each node."""
    thermal_size: Size

    @classmethod
    def from_function(cls, to_thermal: Callable[[Array], Array], visible_size: Size, thermal_size: Size) -> "WarpMesh":
        """Sample `to_thermal`, which maps N x 2 visible pixels to thermal pixels, on a grid of MESH_GRID_SIZE."""
        nodes = to_thermal(_get_node_points(visible_size)).astype(np.float32)
        return cls(nodes.reshape(*MESH_GRID_SIZE[::-1], 2), thermal_size)

    def upsample_nodes(self) -> "WarpMesh":
        """Return the same warp, resampled on a grid of FINE_MESH_GRID_SIZE nodes."""
        columns, rows = FINE_MESH_GRID_SIZE
        if self.nodes.shape[:2] == (rows, columns):
            return self
        y_weights, x_weights = map(_get_node_weights, (rows, columns), self.nodes.shape[:2])
        return WarpMesh(
            np.dstack([y_weights @ self.nodes[..., axis] @ x_weights.T for axis in (0, 1)]), self.thermal_size
        )

    def compute_remap_coordinates(self, size: Size) -> tuple[Array, Array]:
        """Return H x W maps of thermal x and y for `cv2.remap`, for the visible grid scaled to `size`."""
        y_weights = _get_pixel_weights(size[1], self.nodes.shape[0])
        x_weights = _get_pixel_weights(size[0], self.nodes.shape[1]).T
        return y_weights @ self.nodes[..., 0] @ x_weights, y_weights @ self.nodes[..., 1] @ x_weights

    def warp_image(self, thermal: Array, size: Size, *, extend: bool = False) -> Array:
        """Resample `thermal` onto the visible grid scaled to `size`, preserving its dtype.

        Pixels outside the thermal image are 0, or with `extend` replicate its border.
        """
        x, y = self.compute_remap_coordinates(size)
        source = thermal.astype(np.float64) if thermal.dtype == np.int32 else thermal  # remap lacks int32
        warped = cv2.remap(source, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        if not extend:
            warped[self.compute_edge_distance_px(x, y) < 0] = 0
        return warped.astype(thermal.dtype, copy=False)

    def compute_edge_distance_px(self, x: Array, y: Array) -> Array:
        """Return the distance from each thermal position (`x`, `y`) to the nearest image edge; negative outside."""
        width, height = self.thermal_size
        return np.minimum(width / 2 - np.abs(x - (width - 1) / 2), height / 2 - np.abs(y - (height - 1) / 2))


@lru_cache(maxsize=8)
def _get_node_points(size: Size) -> Array:
    """Return the N x 2 (x, y) positions of the mesh nodes in an image of `size`, in row-major order."""
    x, y = (np.linspace(-0.5, length - 0.5, count) for length, count in zip(size, MESH_GRID_SIZE, strict=True))
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


@lru_cache(maxsize=16)
def _get_pixel_weights(pixel_count: int, node_count: int) -> Array:
    """Return the `pixel_count` x `node_count` matrix that interpolates nodes to pixel centres along one axis."""
    return _compute_linear_weights((np.arange(pixel_count) + 0.5) / pixel_count * (node_count - 1), node_count)


@lru_cache(maxsize=4)
def _get_node_weights(new_node_count: int, node_count: int) -> Array:
    """Return the `new_node_count` x `node_count` matrix that resamples nodes linearly along one axis."""
    return _compute_linear_weights(np.linspace(0, node_count - 1, new_node_count), node_count)


def _compute_linear_weights(positions: Array, node_count: int) -> Array:
    """Return N x `node_count` linear interpolation weights for `positions`, which are fractional node indices."""
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(node_count)), 0).astype(np.float32)
