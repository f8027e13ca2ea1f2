"""Numba kernels for full-resolution composition on the CPU: warp, upsample, mix and emphasise in one pass.

Each row passes through a few short loops over buffers that stay in cache. Pixel values range from 0 to 255. A
`maps_row` is the result of `upsample_row`, and `networks.composition` describes the maps.
"""

import numpy as np
from numba import float32, int16, int32, uint8

from misfit_ros.frames import Array
from misfit_ros.fusion.sampling import (
    HALF,
    ONE,
    WHITE,
    ZERO,
    clamp_value,
    create_upsampler,
    find_covered_window,
    interpolate_linear,
    jit_inline,
    jit_kernel,
    locate_thermal_row,
    sample_row,
    upsample_row,
)
from misfit_ros.networks.constants import (
    CUE_EDGE_STEEPNESS,
    DETAIL_NODE_COUNT,
    HIGHLIGHT_KNEE,
    HUE_RESERVE,
    LUMA_WEIGHTS,
    MAX_TINT,
    SCENE_NODE_COUNT,
    THERMAL_ONLY_GAIN,
    TINT_BOOST_LUMA,
    TINT_RGB,
    TINT_SLOPE,
)

UNGATED_MAP_COUNT = 4
"""The number of maps that a version 1 network, which has no gate, outputs."""


@jit_inline
def _compute_luma(rgb: Array, x: int) -> float:
    red, green, blue = float32(rgb[3 * x]), float32(rgb[3 * x + 1]), float32(rgb[3 * x + 2])
    return float32(LUMA_WEIGHTS[0]) * red + float32(LUMA_WEIGHTS[1]) * green + float32(LUMA_WEIGHTS[2]) * blue


@jit_inline
def _compute_reduction(luma: float, compression: float) -> float:
    """Return the grey levels that highlight compression removes from `luma`."""
    return compression * max(luma - float32(255 * HIGHLIGHT_KNEE), float32(0))


@jit_kernel
def make_working_images(visible: Array, quads: Array, nodes: Array, compression: float) -> tuple[Array, Array]:
    """Return the network's visible input, and its warped inputs, as 1 x 3 x H x W and N x 1 x 1 x H x W, from 0 to 1.

    `visible` is the downsampled H x (W * 3) uint8 image, `quads` is N x h x w, with the output of `pack_quads` for each
    image on the thermal grid, and `nodes` is the 2 x rows x columns warp mesh.
    """
    height, width = visible.shape[0], visible.shape[1] // 3
    planes, warped = (
        np.empty((1, 3, height, width), np.float32),
        np.empty((len(quads), 1, 1, height, width), np.float32),
    )
    words, buffers = np.empty((2, width), np.uint32), np.empty((3, width), np.float32)
    mesh, no_feather = create_upsampler(nodes, width, 0, width, True), np.ones(4, np.float32)
    for y in range(height):
        locate_thermal_row(quads.shape[1:], upsample_row(nodes, mesh, y, height, True), no_feather, words[0], buffers)
        for index in range(len(quads)):
            values = warped[index, 0, 0, y]
            sample_row(quads[index].reshape(-1), words[0], buffers, words[1], values)
            for x in range(width):
                values[x] = np.floor(values[x] + float32(0.501)) / WHITE
        row, reductions = visible[y], buffers[0]
        for x in range(width):
            reductions[x] = _compute_reduction(_compute_luma(row, x), compression)
        for channel in range(3):
            values = planes[0, channel, y]
            for x in range(width):
                values[x] = (float32(row[3 * x + channel]) - reductions[x]) / WHITE
    return planes, warped


@jit_kernel
def _mix_affine_row(luma: Array, thermal: Array, maps_row: tuple[Array, Array, float], fused: Array) -> None:
    """Write one row of fused luma to `fused`: visible gain * `luma` + thermal gain * `thermal` + offset."""
    upper, lower, y_weight = maps_row
    for x in range(len(luma)):
        visible_gain, thermal_gain = (
            interpolate_linear(upper[0, x], lower[0, x], y_weight),
            interpolate_linear(upper[1, x], lower[1, x], y_weight),
        )
        fused[x] = (
            visible_gain * luma[x]
            + thermal_gain * thermal[x]
            + WHITE * interpolate_linear(upper[2, x], lower[2, x], y_weight)
        )


@jit_kernel
def _mix_table_row(
    luma: Array, thermal: Array, maps_row: tuple[Array, Array, float], table: Array, words: Array, buffers: Array
) -> None:
    """Write one row of fused luma to buffers[2], interpolated from the `table` that `pack_lookup_table` returns."""
    upper, lower, y_weight = maps_row
    scenes, details, fused, indices = buffers[0], buffers[1], buffers[2], words[0]
    for x in range(len(luma)):
        details[x] = interpolate_linear(upper[0, x], lower[0, x], y_weight) * float32(DETAIL_NODE_COUNT - 1)
    for x in range(len(luma)):
        scenes[x] = interpolate_linear(upper[1, x], lower[1, x], y_weight) * float32(SCENE_NODE_COUNT - 1)
    for x in range(len(luma)):
        detail = int32(clamp_value(details[x], ZERO, float32(DETAIL_NODE_COUNT - 2)))
        scene = int32(clamp_value(scenes[x], ZERO, float32(SCENE_NODE_COUNT - 2)))
        details[x] -= float32(detail)
        scenes[x] -= float32(scene)
        indices[x] = (
            (detail * (SCENE_NODE_COUNT - 1) + scene) << 16 | int32(luma[x] + HALF) << 8 | int32(thermal[x] + HALF)
        )
    sample_row(table, indices, buffers, words[1], fused)
    for x in range(len(luma)):
        fused[x] += WHITE * interpolate_linear(upper[2, x], lower[2, x], y_weight)


@jit_kernel
def _compress_row(rgb: Array, compression: float, luma: Array, luma_changes: Array) -> None:
    """Write one row's compressed `luma`, and its difference from the original luma."""
    for x in range(len(luma)):
        original = _compute_luma(rgb, x)
        reduction = _compute_reduction(original, compression)
        luma[x], luma_changes[x] = original - reduction, -reduction


@jit_kernel
def _gate_thermal_row(
    thermal: Array, maps_row: tuple[Array, Array, float], thermal_only: Array, contrast: Array
) -> None:
    """Write one row's `contrast` above the threshold, and move its gated part from `thermal` to `thermal_only`."""
    upper, lower, y_weight = maps_row
    for x in range(len(contrast)):
        contrast[x] = max(thermal[x] - WHITE * interpolate_linear(upper[3, x], lower[3, x], y_weight), ZERO)
    if len(upper) == UNGATED_MAP_COUNT:
        thermal_only[:] = ZERO
        return
    for x in range(len(contrast)):
        thermal_only[x] = contrast[x] * interpolate_linear(upper[4, x], lower[4, x], y_weight)
        thermal[x] -= thermal_only[x]


@jit_kernel
def _compute_older_tint_row(
    maps_row: tuple[Array, Array, float], fused: Array, thermal_only: Array, contrast: Array
) -> None:
    """Replace one row's `contrast` with the tint strength of a version 1 or 2 network."""
    upper, lower, y_weight = maps_row
    is_gated = len(upper) > UNGATED_MAP_COUNT
    for x in range(len(contrast)):
        gain = interpolate_linear(upper[5, x], lower[5, x], y_weight) if is_gated else float32(TINT_SLOPE)
        strength = min(gain * contrast[x], float32(255 * MAX_TINT))
        overflow = fused[x] + float32(THERMAL_ONLY_GAIN) * thermal_only[x] - float32(255 * TINT_BOOST_LUMA)
        contrast[x] = strength + clamp_value(overflow, ZERO, min(thermal_only[x], strength))


@jit_kernel
def _compute_overflow_tint_row(fused: Array, thermal_only: Array, tint_strengths: Array) -> None:
    """Write the part of one row's `thermal_only` contrast that would raise its luma above white."""
    for x in range(len(fused)):
        overflow = fused[x] + float32(THERMAL_ONLY_GAIN) * thermal_only[x] - WHITE
        tint_strengths[x] = clamp_value(overflow, ZERO, min(thermal_only[x], float32(255 * MAX_TINT)))


@jit_kernel
def _fade_row(luma: Array, thermal_only: Array, coverage: Array, fused: Array, tint_strengths: Array) -> float:
    """Add `thermal_only` to one row of `fused`, fade it and the tint by `coverage`, and return the total tint."""
    for x in range(len(luma)):
        value = clamp_value(fused[x] + float32(THERMAL_ONLY_GAIN) * thermal_only[x], ZERO, WHITE)
        fused[x] = interpolate_linear(luma[x], value, coverage[x])
    total = float32(0)
    for x in range(len(luma)):
        tint_strengths[x] *= min(float32(CUE_EDGE_STEEPNESS) * coverage[x], ONE)
        total += tint_strengths[x]
    return total


@jit_kernel
def _emphasise_row(
    rgb: Array,
    silhouettes: Array,
    coverage: Array,
    maps_row: tuple[Array, Array, float],
    parameters: Array,
    fused: Array,
    tint_strengths: Array,
) -> None:
    """Raise one row of `fused` towards the person level, and remove its tint, in proportion to `silhouettes`."""
    upper, lower, y_weight = maps_row
    for x in range(len(fused)):
        if silhouettes[x] > 0:
            body = silhouettes[x] / WHITE * interpolate_linear(upper[5, x], lower[5, x], y_weight)
            body *= min(float32(CUE_EDGE_STEEPNESS) * coverage[x], ONE)
            chroma = float32(max(rgb[3 * x], rgb[3 * x + 1], rgb[3 * x + 2])) - _compute_luma(rgb, x)
            fused[x] += body * max(min(WHITE * parameters[1], WHITE - float32(HUE_RESERVE) * chroma) - fused[x], ZERO)
            tint_strengths[x] *= ONE - body


@jit_kernel
def _touches_rows(indices: Array, first_index: int, last_index: int) -> bool:
    """Return whether any of the flat `indices` lies between `first_index` and `last_index`."""
    count = int32(0)
    for x in range(len(indices)):
        count |= int32(int32(indices[x]) >= int32(first_index)) & int32(int32(indices[x]) <= int32(last_index))
    return bool(count)


@jit_inline
def _round_change(change: float) -> int:
    return int16(int32(change + float32(512.5)) - 512)  # the conversion truncates, so its argument must be positive


@jit_kernel
def _write_grey_steps(luma_changes: Array, steps: Array) -> None:
    """Round one row's `luma_changes` into the int16 `steps` of its interleaved RGB values."""
    for x in range(len(luma_changes)):
        steps[3 * x] = steps[3 * x + 1] = steps[3 * x + 2] = _round_change(luma_changes[x])


@jit_kernel
def _write_tinted_steps(luma_changes: Array, tint_strengths: Array, steps: Array) -> None:
    """Like `_write_grey_steps`, but add the tint."""
    for x in range(len(luma_changes)):
        change, strength = luma_changes[x], tint_strengths[x]
        steps[3 * x] = _round_change(change + float32(TINT_RGB[0]) * strength)
        steps[3 * x + 1] = _round_change(change + float32(TINT_RGB[1]) * strength)
        steps[3 * x + 2] = _round_change(change + float32(TINT_RGB[2]) * strength)


@jit_kernel
def _add_saturating(rgb: Array, steps: Array, output: Array) -> None:
    for i in range(len(output)):
        output[i] = uint8(min(max(int16(int16(rgb[i]) + steps[i]), int16(0)), int16(255)))


@jit_kernel
def compose_rows(
    visible: Array,
    quads: Array,
    nodes: Array,
    feather_px: Array,
    maps: Array,
    table: Array,
    parameters: Array,
    silhouette_rows: tuple[int, int],
    tint: bool,
    output: Array,
    start_row: int,
) -> None:
    """Fill `output` with the fused rows from `start_row` on.

    `visible` is H x (W * 3) uint8, and `output` is as wide. `quads` holds the packed thermal image and, unless the
    network is an older one, the packed silhouettes, which are zero outside the range `silhouette_rows`. `parameters`
    comes from `Emphasis.get_parameters`. An empty `table` selects affine mixing instead of table look-up.
    """
    height, width, thermal_width = visible.shape[0], visible.shape[1] // 3, quads.shape[2]
    top, bottom, left, right = find_covered_window(nodes, quads.shape[1:], (height, width))
    row_luma, row_changes, steps = (
        np.empty(width, np.float32),
        np.empty(width, np.float32),
        np.empty(3 * width, np.int16),
    )
    luma, luma_changes = row_luma[left:right], row_changes[left:right]
    words, buffers = np.empty((3, right - left), np.uint32), np.empty((9, right - left), np.float32)
    coverage, fused, thermal, thermal_only, tint_strengths = buffers[2], buffers[5], buffers[6], buffers[7], buffers[8]
    mesh_upsampler = create_upsampler(nodes, width, left, right, True)
    map_upsampler = create_upsampler(maps, width, left, right, False)
    first_index, last_index = (silhouette_rows[0] - 1) * thermal_width, silhouette_rows[1] * thermal_width - 1
    for y in range(start_row, start_row + len(output)):
        _compress_row(visible[y], parameters[0], row_luma, row_changes)
        rgb, total_tint = visible[y, 3 * left : 3 * right], ZERO
        if top <= y < bottom:
            mesh_row = upsample_row(nodes, mesh_upsampler, y, height, True)
            maps_row = upsample_row(maps, map_upsampler, y, height, False)
            locate_thermal_row(quads.shape[1:], mesh_row, feather_px, words[0], buffers)
            sample_row(quads[0].reshape(-1), words[0], buffers, words[1], thermal)
            _gate_thermal_row(thermal, maps_row, thermal_only, tint_strengths)
            if len(table):
                _mix_table_row(luma, thermal, maps_row, table, words[1:], buffers[3:])
            else:
                _mix_affine_row(luma, thermal, maps_row, fused)
            if len(quads) > 1:
                _compute_overflow_tint_row(fused, thermal_only, tint_strengths)
            else:
                _compute_older_tint_row(maps_row, fused, thermal_only, tint_strengths)
            total_tint = _fade_row(luma, thermal_only, coverage, fused, tint_strengths)
            if len(quads) > 1 and _touches_rows(words[0], first_index, last_index):
                sample_row(quads[1].reshape(-1), words[0], buffers, words[1], thermal)
                _emphasise_row(rgb, thermal, coverage, maps_row, parameters, fused, tint_strengths)
            for x in range(len(fused)):
                luma_changes[x] += fused[x] - luma[x]
        _write_grey_steps(row_changes, steps)
        if tint and total_tint > 0:
            _write_tinted_steps(luma_changes, tint_strengths, steps[3 * left : 3 * right])
        _add_saturating(visible[y], steps, output[y - start_row])
