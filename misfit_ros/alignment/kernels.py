"""Numba kernels for the inner loops. Tracking uses thumbnails, where numpy's per-call overhead would dominate.

Each kernel has one explicit signature and is compiled or loaded from the cache on import, never during a stream.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numba import njit

from misfit_ros.frames import Array

PATCH_SIZE_PX = 16
MAX_TAPS = 4
"""Maximum rows and columns that `downsample_to_grey` reads per block, which bounds its cost on large images."""
NOISE_GRADIENT = 0.3
"""Noise floor in grey levels per pixel. Weaker gradients are attenuated even in otherwise flat regions."""

compile_kernel: Callable[..., Callable] = partial(njit, cache=True, nogil=True, fastmath=True, error_model="numpy")


@compile_kernel("(Array(u1, 2, 'C', readonly=True), i8, i8, UniTuple(i8, 4))")
def downsample_to_grey(rows: Array, channel_count: int, factor: int, block_bounds: tuple[int, int, int, int]) -> Array:
    """Return the float32 mean luma of `factor` x `factor` pixel blocks, from at most MAX_TAPS rows and columns each.

    `rows` is the uint8 image as H x (W * `channel_count`). `block_bounds` is left, top, right and bottom, in blocks.
    """
    left, top, right, bottom = block_bounds
    tap_count = min(factor, MAX_TAPS)
    # Taps are evenly spaced and rounded away from the centre. Integer arithmetic, as fastmath may round 0 to below 0.
    odd_numbers = 2 * np.arange(tap_count) + 1
    offsets = (odd_numbers * factor - tap_count + (odd_numbers >= tap_count) * (2 * tap_count - 1)) // (2 * tap_count)
    stride, start = factor * channel_count, left * factor * channel_count
    grey = np.zeros((bottom - top, right - left), np.float32)
    sums = np.empty(grey.shape[1] * stride, np.uint16)
    for y in range(len(grey)):
        sums[:] = 0
        for offset in offsets:
            row = rows[(top + y) * factor + offset, start:]
            for x in range(len(sums)):
                sums[x] += row[x]
        output_row = grey[y]
        for offset in offsets:
            tap_sums = sums[offset * channel_count :]
            if channel_count == 1:
                for x in range(len(output_row)):
                    output_row[x] += np.float32(tap_sums[np.uint64(x * stride)])
            else:
                for x in range(len(output_row)):
                    pixel = tap_sums[np.uint64(x * stride) :]
                    output_row[x] += np.float32(np.int32(77 * pixel[0] + 150 * pixel[1] + 29 * pixel[2]))
    grey *= np.float32(1 / tap_count**2 / (1 if channel_count == 1 else 256))
    return grey


@compile_kernel("(f4[:, ::1],)")
def compute_orientation_field(grey: Array) -> tuple[Array, Array]:
    """Return the double-angle field (2 x H x W) and the magnitude (H x W) of the Scharr gradients of `grey`.

    The field's planes are dx * dx - dy * dy and 2 * dx * dy, with dx and dy in grey levels per pixel.
    """
    height, width = grey.shape
    field, magnitude = np.zeros((2, height, width), np.float32), np.zeros((height, width), np.float32)
    edge_tap, mid_tap = np.float32(3 / 32), np.float32(10 / 32)
    for y in range(1, height - 1):
        above, row, below = grey[y - 1], grey[y], grey[y + 1]
        cos, sin, magnitude_row = field[0, y, 1:], field[1, y, 1:], magnitude[y, 1:]
        for x in range(width - 2):
            dx = edge_tap * (above[x + 2] - above[x] + below[x + 2] - below[x]) + mid_tap * (row[x + 2] - row[x])
            dy = edge_tap * (below[x] - above[x] + below[x + 2] - above[x + 2]) + mid_tap * (
                below[x + 1] - above[x + 1]
            )
            cos[x], sin[x] = dx * dx - dy * dy, (dx + dx) * dy
            magnitude_row[x] = np.sqrt(dx * dx + dy * dy)
    return field, magnitude


@compile_kernel("(f4[:, :, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], UniTuple(i8, 2))")
def normalize_edge_field(
    field: Array, magnitude: Array, mean_magnitude: Array, x: Array, y: Array, source_size: tuple[int, int]
) -> None:
    """Divide `field` in place by the gradient energy from `magnitude`, its local `mean_magnitude` and the noise floor.

    Pixels whose source coordinates (`x`, `y`) are outside `source_size` or on its border are set to 0.
    """
    cos, sin, magnitudes, mean_magnitudes, xs, ys = (
        field[0].ravel(),
        field[1].ravel(),
        magnitude.ravel(),
        mean_magnitude.ravel(),
        x.ravel(),
        y.ravel(),
    )
    right, bottom = np.float32(source_size[0] - 2), np.float32(source_size[1] - 2)
    for i in range(len(magnitudes)):
        is_inside = (xs[i] > 1) & (xs[i] < right) & (ys[i] > 1) & (ys[i] < bottom)
        energy = (
            magnitudes[i] * magnitudes[i]
            + np.float32(0.8) * mean_magnitudes[i] * mean_magnitudes[i]
            + np.float32(NOISE_GRADIENT**2)
        )
        scale = np.float32(is_inside) / energy
        cos[i] *= scale
        sin[i] *= scale


@compile_kernel("(Array(f8, 2, 'C', readonly=True), c16[:, ::1], f8)", fastmath=False)
def interpolate_displacement(points: Array, displacement: Array, height: float) -> Array:
    """Interpolate the complex `displacement` grid bilinearly at N x 2 `points`, and return N x 2 shifts.

    The grid spans width 1 and `height`, centred on the origin. Points outside it are clamped to its edge.
    """
    row_count, column_count = displacement.shape
    shifts = np.empty_like(points)
    for i in range(len(points)):
        x = np.fmin(np.fmax(points[i, 0] + 0.5, 0.0), 1 - 1e-9) * (column_count - 1)
        y = np.fmin(np.fmax(points[i, 1] / height + 0.5, 0.0), 1 - 1e-9) * (row_count - 1)
        column, row = int(x), int(y)
        upper = displacement[row, column] + (displacement[row, column + 1] - displacement[row, column]) * (x - column)
        lower = displacement[row + 1, column] + (displacement[row + 1, column + 1] - displacement[row + 1, column]) * (
            x - column
        )
        shift = upper + (lower - upper) * (y - row)
        shifts[i, 0], shifts[i, 1] = shift.real, shift.imag
    return shifts


@compile_kernel("(Array(f8, 2, 'C', readonly=True), c16[:, ::1], f8)", fastmath=False)
def invert_displacement(points: Array, displacement: Array, height: float) -> Array:
    """Return the points that `interpolate_displacement` shifts onto `points`, by fixed-point iteration."""
    estimate = points.copy()
    for _ in range(8):  # converges, as the gradient is bounded
        estimate = points - interpolate_displacement(estimate, displacement, height)
    return estimate


@compile_kernel("(f4[:, :, ::1], f4[:, :, ::1], i8)")
def correlate_patches(visible: Array, thermal: Array, radius_px: int) -> Array:
    """Return the normalised cross-correlation of each patch of two edge fields at each shift within `radius_px`.

    `thermal` is padded by `radius_px` on every side. The result is indexed by [row-major patch, dy, dx].
    """
    row_count, column_count, shift_count = (
        visible.shape[1] // PATCH_SIZE_PX,
        visible.shape[2] // PATCH_SIZE_PX,
        2 * radius_px + 1,
    )
    width = column_count * PATCH_SIZE_PX
    scores = np.empty((row_count * column_count, shift_count, shift_count), np.float32)
    sums = np.empty(width, np.float32)
    scale = np.empty(column_count, np.float32)
    for row in range(row_count):
        top = row * PATCH_SIZE_PX
        for column in range(column_count):
            # The initial energy keeps the scores of nearly flat patches low.
            visible_energy = thermal_energy = np.float32(0.02 * PATCH_SIZE_PX * PATCH_SIZE_PX)
            for plane in range(2):
                for y in range(top, top + PATCH_SIZE_PX):
                    a, b = (
                        visible[plane, y, column * PATCH_SIZE_PX :],
                        thermal[plane, y + radius_px, column * PATCH_SIZE_PX + radius_px :],
                    )
                    for x in range(PATCH_SIZE_PX):
                        visible_energy += a[x] * a[x]
                        thermal_energy += b[x] * b[x]
            scale[column] = 1 / np.sqrt(visible_energy * thermal_energy)
        for dy in range(shift_count):
            for dx in range(shift_count):
                sums[:] = 0
                for y in range(top, top + PATCH_SIZE_PX, 2):
                    a0, a1, a2, a3 = visible[0, y], visible[1, y], visible[0, y + 1], visible[1, y + 1]
                    b0, b1 = thermal[0, y + dy, dx:], thermal[1, y + dy, dx:]
                    b2, b3 = thermal[0, y + dy + 1, dx:], thermal[1, y + dy + 1, dx:]
                    for x in range(width):
                        sums[x] += a0[x] * b0[x] + a1[x] * b1[x] + a2[x] * b2[x] + a3[x] * b3[x]
                for column in range(column_count):
                    total = np.float32(0)
                    patch_sums = sums[column * PATCH_SIZE_PX :]
                    for x in range(PATCH_SIZE_PX):
                        total += patch_sums[x]
                    scores[row * column_count + column, dy, dx] = total * scale[column]
    return scores


@compile_kernel("(f4[:, :, ::1], f8[:, ::1], f8)")
def compute_score_derivatives(log_likelihoods: Array, shifts: Array, sigma_px: float) -> tuple[Array, Array]:
    """Return the gradient (N x 2) and curvature (N x 2 x 2) of each patch's Gaussian-smoothed score at its shift.

    `log_likelihoods` is N x S x S, centred on zero shift, and `shifts` is N x 2 pixels. The curvature is a positive
    definite approximation of the negative Hessian, for a Newton step.
    """
    patch_count, side = log_likelihoods.shape[:2]
    gradients, curvatures = np.empty((patch_count, 2)), np.empty((patch_count, 2, 2))
    x_weights = np.empty(side)
    for patch in range(patch_count):
        x0, y0 = shifts[patch, 0] + side // 2, shifts[patch, 1] + side // 2
        for column in range(side):
            x_weights[column] = np.exp(-0.5 * ((column - x0) / sigma_px) ** 2)
        total = sx = sy = sxx = sxy = syy = 0.0
        for row in range(side):
            y = (row - y0) / sigma_px
            y_weight = np.exp(-0.5 * y * y) / (2 * np.pi * sigma_px * sigma_px)
            for column in range(side):
                x = (column - x0) / sigma_px
                weight = log_likelihoods[patch, row, column] * x_weights[column] * y_weight
                total += weight
                sx += weight * x
                sy += weight * y
                sxx += weight * x * x
                sxy += weight * x * y
                syy += weight * y * y
        gradients[patch, 0], gradients[patch, 1] = sx / sigma_px, sy / sigma_px
        # Curvature about the peak, so that an edge constrains the shift along its normal but not along its tangent.
        total += 1e-9
        a, b, c = total - sxx + sx * sx / total, sx * sy / total - sxy, total - syy + sy * sy / total
        damping = max(0.1 * total - (a + c) / 2 + np.hypot((a - c) / 2, b), 0.0)
        curvatures[patch, 0, 0], curvatures[patch, 1, 1] = (a + damping) / sigma_px**2, (c + damping) / sigma_px**2
        curvatures[patch, 0, 1] = curvatures[patch, 1, 0] = b / sigma_px**2
    return gradients, curvatures


@compile_kernel("(Array(f8, 2, 'C', readonly=True), f8[:, ::1])")
def compute_anchor_shifts(points: Array, anchors: Array) -> Array:
    """Interpolate the shifts of `anchors` at N x 2 `points` by inverse distance weighting.

    Each row of `anchors` is a box's centre x and y, half width, half height, and shift x and y, in pixels. A box moves
    rigidly, and outside it the shift falls off gradually enough that the mapping stays invertible.
    """
    sums = np.zeros((len(points), 3))
    for anchor in anchors:
        x, y, half_width, half_height, dx, dy = anchor[0], anchor[1], anchor[2] + 2, anchor[3] + 2, anchor[4], anchor[5]
        falloff_px = 2 * np.hypot(dx, dy) + 6
        for i in range(len(points)):
            x_distance, y_distance = (
                max(abs(points[i, 0] - x) - half_width, 0.0),
                max(abs(points[i, 1] - y) - half_height, 0.0),
            )
            if x_distance < falloff_px and y_distance < falloff_px:
                relative_distance = min(np.hypot(x_distance, y_distance) / falloff_px, 1.0)
                weight = (1 - relative_distance) / (relative_distance + 1e-4)
                sums[i, 0] += weight * dx
                sums[i, 1] += weight * dy
                sums[i, 2] += weight
    return sums[:, :2] / (1 + sums[:, 2:])


@compile_kernel("(Array(f8, 2, 'C', readonly=True), f8[:, ::1])")
def invert_anchor_shifts(points: Array, anchors: Array) -> Array:
    """Return the points that `compute_anchor_shifts` shifts onto `points`, by damped fixed-point iteration."""
    shifted_anchors = anchors.copy()
    for anchor in shifted_anchors:
        anchor[0], anchor[1] = anchor[0] + anchor[4], anchor[1] + anchor[5]
    estimate = points - compute_anchor_shifts(points, shifted_anchors)  # exact inside the anchor boxes
    for _ in range(6):
        estimate = (estimate + points - compute_anchor_shifts(estimate, anchors)) / 2
    return estimate


@compile_kernel("(Array(u1, 2, 'A', readonly=True), u1[:, ::1])")
def update_samples(image: Array, samples: Array) -> float:
    """Overwrite `samples` with a regular grid of pixels from `image`, and return their mean absolute change."""
    row_count, column_count = samples.shape
    row_step, column_step = image.shape[0] // row_count, image.shape[1] // column_count
    total = 0.0
    for row in range(row_count):
        for column in range(column_count):
            value = image[row * row_step + row_step // 2, column * column_step + column_step // 2]
            total += abs(float(value) - float(samples[row, column]))
            samples[row, column] = value
    return total / samples.size
