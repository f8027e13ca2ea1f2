"""Numba kernels that resample images and maps row by row: mesh warps and bilinear upsampling.

Table reads have separate loops so that the compiler can vectorise all the arithmetic. A `mesh_row` is the result of
`upsample_row`.
"""

import numpy as np
from numba import float32, int32, njit, uint32

from misfit_ros.frames import Array

jit_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
jit_inline = njit(inline="always")
ZERO, HALF, ONE, WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)


@jit_inline
def clamp_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@jit_inline
def interpolate_linear(first: float, second: float, weight: float) -> float:
    return first + weight * (second - first)


@jit_inline
def _interpolate_quad(quad: int, x_weight: float, y_weight: float) -> float:
    """Interpolate bilinearly between the four bytes of `quad`: upper left, upper right, lower left, lower right."""
    word = int32(quad)
    upper = interpolate_linear(float32(int32(word & 255)), float32(int32(word >> 8 & 255)), x_weight)
    lower = interpolate_linear(float32(int32(word >> 16 & 255)), float32(int32(word >> 24 & 255)), x_weight)
    return interpolate_linear(upper, lower, y_weight)


@jit_kernel
def pack_quads(image: Array, quads: Array) -> None:
    """Pack each uint8 pixel with its right, lower and lower right neighbours into one uint32 of `quads`.

    A bilinear sample then needs a single memory read.
    """
    height, width = image.shape
    for y in range(height):
        upper, lower, row = image[y], image[min(y + 1, height - 1)], quads[y]
        for x in range(width - 1):
            row[x] = uint32(upper[x]) | uint32(upper[x + 1]) << 8 | uint32(lower[x]) << 16 | uint32(lower[x + 1]) << 24
        row[-1] = uint32(upper[-1]) * 0x101 | uint32(lower[-1]) * 0x1010000


@jit_inline
def _locate_cell(pixel_index: int, pixel_count: int, cell_count: int, on_edges: bool) -> tuple[int, float]:
    """Return the index of the grid cell before a pixel's centre, and the interpolation weight of the next cell.

    If `on_edges`, the outermost grid points lie on the image's edges; otherwise they lie half a cell inside them.
    """
    fraction = (pixel_index + 0.5) / pixel_count
    position = clamp_value(
        fraction * (cell_count - 1) if on_edges else fraction * cell_count - 0.5, 0.0, cell_count - 1.0
    )
    cell = min(int(position), cell_count - 2)
    return cell, float32(position - cell)


@jit_kernel
def create_upsampler(
    maps: Array, width: int, start: int, stop: int, on_edges: bool
) -> tuple[Array, Array, Array, Array]:
    """Allocate the state that `upsample_row` needs to upsample C x h x w `maps` to columns `start:stop` of `width`.

    Returns each output column's cell index and weight, a cache of two horizontally upsampled rows per map, and the
    source row indices of those cached rows.
    """
    columns, weights = np.empty(stop - start, np.uint32), np.empty(stop - start, np.float32)
    for x in range(stop - start):
        columns[x], weights[x] = _locate_cell(start + x, width, maps.shape[2], on_edges)
    return columns, weights, np.empty((2, len(maps), stop - start), np.float32), np.full(2, -1)


@jit_kernel
def upsample_row(
    maps: Array, upsampler: tuple[Array, Array, Array, Array], y: int, height: int, on_edges: bool
) -> tuple[Array, Array, float]:
    """Return the horizontally upsampled rows of `maps` above and below output row `y`, and the lower row's weight."""
    columns, weights, cached_rows, cached_indices = upsampler
    upper_index, y_weight = _locate_cell(y, height, maps.shape[1], on_edges)
    for source_index in (upper_index, upper_index + 1):
        if cached_indices[source_index % 2] != source_index:
            cached_indices[source_index % 2] = source_index
            for channel in range(len(maps)):
                cells, row = maps[channel, source_index], cached_rows[source_index % 2, channel]
                for x in range(len(row)):
                    row[x] = interpolate_linear(cells[columns[x]], cells[columns[x] + uint32(1)], weights[x])
    return cached_rows[upper_index % 2], cached_rows[1 - upper_index % 2], y_weight


@jit_kernel
def locate_thermal_row(
    shape: tuple[int, int], mesh_row: tuple[Array, Array, float], feather_px: Array, indices: Array, buffers: Array
) -> None:
    """Find where one row of visible pixels lies in a thermal image of `shape`.

    Writes each pixel's flat thermal index to `indices`, its x and y interpolation weights to buffers[0] and buffers[1],
    and its coverage, 0 to 1, to buffers[2].
    """
    upper, lower, row_weight = mesh_row
    height, width = shape
    last_x, last_y = float32(width - 1), float32(height - 1)
    left, top, right, bottom = ONE / feather_px[0], ONE / feather_px[1], ONE / feather_px[2], ONE / feather_px[3]
    x_values, y_values, coverage = buffers[0], buffers[1], buffers[2]
    for i in range(len(indices)):
        x_values[i] = interpolate_linear(upper[0, i], lower[0, i], row_weight)
    for i in range(len(indices)):
        y_values[i] = interpolate_linear(upper[1, i], lower[1, i], row_weight)
    for i in range(len(indices)):
        x, y = x_values[i], y_values[i]
        inside_x = min((x + HALF) * left, (last_x + HALF - x) * right)
        inside_y = min((y + HALF) * top, (last_y + HALF - y) * bottom)
        coverage[i] = clamp_value(min(inside_x, inside_y), ZERO, ONE)
        x, y = clamp_value(x, ZERO, last_x), clamp_value(y, ZERO, last_y)
        column, row = int32(x), int32(y)
        x_values[i], y_values[i] = x - float32(column), y - float32(row)
        indices[i] = int32(row * int32(width)) + column


@jit_kernel
def sample_row(quads: Array, indices: Array, weights: Array, words: Array, output: Array) -> None:
    """Interpolate the flat array `quads` at `indices`, with the x and y weights in `weights`. `words` is scratch."""
    x_weights, y_weights = weights[0], weights[1]
    for i in range(len(indices)):
        words[i] = quads[indices[i]]
    for i in range(len(indices)):
        output[i] = _interpolate_quad(words[i], x_weights[i], y_weights[i])


@jit_kernel
def find_covered_window(
    nodes: Array, thermal_shape: tuple[int, int], shape: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the pixels, in an image of `shape`, that thermal may cover."""
    row_count, column_count = nodes.shape[1] - 1, nodes.shape[2] - 1
    top, bottom, left, right = row_count, 0, column_count, 0
    for row in range(row_count):
        for column in range(column_count):
            overlaps = True
            for axis in range(2):
                upper, lower = nodes[axis, row], nodes[axis, row + 1]
                corners = upper[column], upper[column + 1], lower[column], lower[column + 1]
                overlaps &= max(corners) > -0.5 and min(corners) < thermal_shape[1 - axis] - 0.5
            if overlaps:
                top, bottom, left, right = min(top, row), row + 1, min(left, column), max(right, column + 1)
    if not bottom:
        return 0, 0, 0, 0
    height, width = shape
    return (
        top * height // row_count,
        -(-bottom * height // row_count),
        left * width // column_count,
        -(-right * width // column_count),
    )
