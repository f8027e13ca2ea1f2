"""Exhaustive search over translation, scale and roll, by FFT cross-correlation of edge field thumbnails."""

import math
from collections.abc import Iterator
from functools import cache

import cv2
import numpy as np

from misfit_ros.alignment.edges import EdgePyramid, SamplingGrid
from misfit_ros.alignment.geometry import Box, Warp, build_similarity, invert_matrix
from misfit_ros.frames import Array, Size

THUMBNAIL_SPAN_PX = 48
"""Thumbnail size, as the square root of the pixel count."""
POOL_FACTOR = 4
"""Edges are computed at this multiple of the thumbnail's resolution and average-pooled, to retain thin lines."""
ROLLS_DEG = (-9, -6, -3, 0, 3, 6, 9)
MAX_SHIFT_FRACTION = 0.23
"""Maximum offset between the two image centres, as a fraction of the wider view's width and height."""
SIDELOBE_RADIUS_PX, MAIN_LOBE_RADIUS_PX = 32, 3.5
"""Outer and inner radius of the region that is searched for sidelobes, on a thumbnail with a span of 96 px."""

WarpHypothesis = tuple[float, Warp]
"""A correlation z-score and the warp that has it."""


def search_scales_and_rolls(
    visible: EdgePyramid, thermal: EdgePyramid, orientation: Warp, ratios: Array
) -> list[WarpHypothesis]:
    """Return the best translation for each roll in ROLLS_DEG and each thermal-to-visible width ratio in `ratios`.

    `orientation` rotates and mirrors the thermal image to the visible image's orientation, without scaling it.
    """
    visible_cache, thermal_cache = (
        _ThumbnailCache(visible, visible.box, None),
        _ThumbnailCache(thermal, orientation.footprint, orientation),
    )
    scales = ratios / thermal_cache.box.width
    is_thermal_narrower = scales <= visible_cache.box.span / thermal_cache.box.span
    matches = [
        (z_score, invert_matrix(similarity))
        for z_score, similarity in _match_thumbnails(thermal_cache, visible_cache, scales[is_thermal_narrower])
    ]
    matches += _match_thumbnails(visible_cache, thermal_cache, 1 / scales[~is_thermal_narrower])
    return [(z_score, orientation.compose_with(similarity)) for z_score, similarity in matches]


def search_translation(visible: EdgePyramid, thermal: EdgePyramid, warp: Warp, radius: float) -> WarpHypothesis:
    """Return the z-score and warp of the best translation of `warp` within `radius` times the overlap's span."""
    grid, fields = _sample_edge_fields(visible, thermal, warp, THUMBNAIL_SPAN_PX * POOL_FACTOR)
    z_score, x, y = _correlate_fields(fields, POOL_FACTOR, math.ceil(radius * THUMBNAIL_SPAN_PX))
    return z_score, warp.compose_with(
        build_similarity(1, 0, -x * grid.pitch * POOL_FACTOR, -y * grid.pitch * POOL_FACTOR)
    )


def compute_z_score(visible: EdgePyramid, thermal: EdgePyramid, warp: Warp, span_px: int, pool_factor: int) -> float:
    """Return the correlation of `warp` in standard deviations over all translations, from edges at `span_px`."""
    return _correlate_fields(_sample_edge_fields(visible, thermal, warp, span_px)[1], pool_factor, 0)[0]


def compute_peak_and_sidelobe(visible: EdgePyramid, thermal: EdgePyramid, warp: Warp) -> tuple[float, float]:
    """Return the correlation z-score of `warp`, and the highest z-score of its translations outside the main lobe."""
    fixed, moving = _compute_padded_spectra(_sample_edge_fields(visible, thermal, warp, 192)[1], 2, SIDELOBE_RADIUS_PX)
    surface = _compute_correlation_surface(fixed * moving.conj(), (SIDELOBE_RADIUS_PX, SIDELOBE_RADIUS_PX))
    distances_px = np.hypot(*(np.indices(surface.shape) - SIDELOBE_RADIUS_PX))
    return float(surface[distances_px <= 1.5].max()), float(surface[distances_px > MAIN_LOBE_RADIUS_PX].max())


class _ThumbnailCache:
    """One image's edge field thumbnails, cached at half-octave scales and resampled to any pitch."""

    def __init__(self, pyramid: EdgePyramid, box: Box, warp: Warp | None) -> None:
        self.pyramid, self.box, self.warp = pyramid, box, warp
        self._fields: dict[int, tuple[Array, Array]] = {}

    def compute_spectrum(self, pitch: float, roll_rad: float, size: Size) -> Array:
        """Return the whitened spectrum of the field at `pitch`, rotated by `roll_rad` and centred in `size` pixels."""
        level = math.floor(2 * math.log2(pitch * THUMBNAIL_SPAN_PX / self.box.span) + 1e-6)
        if level not in self._fields:
            grid = SamplingGrid.from_box(
                self.box, 2 ** (level / 2) * self.box.span / THUMBNAIL_SPAN_PX / POOL_FACTOR, POOL_FACTOR
            )
            field = _pool_field(self.pyramid.sample_edge_field(grid, self.warp), POOL_FACTOR)
            to_centre = build_similarity(1, 0, (1 - field.shape[1]) / 2, (1 - field.shape[0]) / 2)
            self._fields[level] = field, build_similarity(grid.pitch * POOL_FACTOR) @ to_centre
        field, to_unit = self._fields[level]
        to_frame = build_similarity(1 / pitch, roll_rad, (size[0] - 1) / 2, (size[1] - 1) / 2) @ to_unit
        return _compute_whitened_spectrum(cv2.warpAffine(field, to_frame[:2], size)) * np.complex64(
            np.exp(2j * roll_rad)
        )


def _match_thumbnails(narrow: _ThumbnailCache, wide: _ThumbnailCache, scales: Array) -> Iterator[tuple[float, Array]]:
    """Yield the best translation's z-score and similarity from `narrow` to `wide`, for each scale and roll."""
    narrow_pitch = narrow.box.span / THUMBNAIL_SPAN_PX
    get_rotated_spectrum = cache(lambda roll_rad, size: narrow.compute_spectrum(narrow_pitch, roll_rad, size))
    for scale in scales.tolist():
        pitch = narrow_pitch * scale
        radius_px = (
            math.ceil(MAX_SHIFT_FRACTION * wide.box.width / pitch),
            math.ceil(MAX_SHIFT_FRACTION * wide.box.height / pitch),
        )
        size = (
            _get_fft_length(narrow.box.width / narrow_pitch + 2 * radius_px[0]),
            _get_fft_length(narrow.box.height / narrow_pitch + 2 * radius_px[1]),
        )
        spectrum = wide.compute_spectrum(pitch, 0, size)
        for roll_rad in map(math.radians, ROLLS_DEG):
            z_score, x, y = _find_correlation_peak(spectrum, get_rotated_spectrum(roll_rad, size), radius_px)
            yield z_score, build_similarity(scale, roll_rad, x * pitch, y * pitch)


def _sample_edge_fields(
    visible: EdgePyramid, thermal: EdgePyramid, warp: Warp, span_px: int
) -> tuple[SamplingGrid, list[Array]]:
    """Return a grid over the overlap at `span_px`, and the visible and thermal edge fields sampled on it."""
    overlap = warp.overlap
    grid = SamplingGrid.from_box(overlap, overlap.span / span_px, 12)
    return grid, [visible.sample_edge_field(grid), thermal.sample_edge_field(grid, warp)]


def _correlate_fields(fields: list[Array], pool_factor: int, radius_px: int) -> tuple[float, int, int]:
    """Pool and cross-correlate two edge fields. Return the peak's z-score and its x and y within `radius_px`."""
    fixed, moving = _compute_padded_spectra(fields, pool_factor, radius_px)
    return _find_correlation_peak(fixed, moving, (radius_px, radius_px))


def _compute_padded_spectra(fields: list[Array], pool_factor: int, radius_px: int) -> list[Array]:
    """Return the whitened spectrum of each pooled field, zero-padded so that shifts of `radius_px` do not wrap."""
    right_padding, bottom_padding = (
        _get_fft_length(side // pool_factor + max(radius_px, 8)) - side // pool_factor
        for side in fields[0].shape[:0:-1]
    )
    padded = (
        cv2.copyMakeBorder(_pool_field(field, pool_factor), 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT)
        for field in fields
    )
    return [_compute_whitened_spectrum(field) for field in padded]


def _get_fft_length(length: float) -> int:
    """Round `length` up to an efficient FFT size that is a multiple of 8, so that cached spectra are reused often."""
    return 8 * cv2.getOptimalDFTSize(math.ceil(length / 8))


def _pool_field(field: Array, factor: int) -> Array:
    """Average-pool a 2 x H x W edge field by `factor`, and return it with the channel axis last."""
    size = field.shape[2] // factor, field.shape[1] // factor
    return cv2.merge([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in field])


def _compute_whitened_spectrum(field: Array) -> Array:
    """Return the whitened complex DFT of `field`, so that long lines or a periodic pattern do not dominate it."""
    spectrum = cv2.dft(field).view(np.complex64)[..., 0]
    power = cv2.blur(spectrum.real**2 + spectrum.imag**2, (3, 3), borderType=cv2.BORDER_REFLECT)
    return spectrum * (1 / np.sqrt(power + np.float32(power.mean() + 1e-6)))


def _find_correlation_peak(fixed: Array, moving: Array, radius_px: Size) -> tuple[float, int, int]:
    """Return the z-score of two spectra's correlation peak, and the x and y shift of `moving` that attains it."""
    _, z_score, _, (x, y) = cv2.minMaxLoc(_compute_correlation_surface(fixed * moving.conj(), radius_px))
    return z_score, x - radius_px[0], y - radius_px[1]


def _compute_correlation_surface(cross_spectrum: Array, radius_px: Size) -> Array:
    """Return the correlation z-score at each shift within `radius_px` (x, y), from a cross-power spectrum."""
    planes = cross_spectrum.view(np.float32).reshape(*cross_spectrum.shape, 2)
    columns, rows = (np.arange(-radius, radius + 1) for radius in radius_px)
    return cv2.idft(planes)[..., 0].take(rows, 0).take(columns, 1) * (math.sqrt(2) / (cv2.norm(planes) + 1e-6))
