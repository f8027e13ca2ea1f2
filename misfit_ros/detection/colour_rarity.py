"""The rarity of each colour in an image: its distance from the colours that occur all over that image.

Colours are binned by intensity and by two log-chromaticities, which change little between sunlight and shade. A colour
is common if it occurs in many tiles, however few pixels it has. Scattered flowers, sun flecks, sky gaps and colour
fringes are therefore common, and one jacket is rare, however many pixels it has.
"""

import numpy as np

from misfit_ros.alignment.kernels import compile_kernel
from misfit_ros.frames import Array

BLACK_OFFSET = 32
"""Added to each 8-bit channel before the logarithm, so that noise in dark pixels gives little chromaticity."""
CHROMA_STEP, CHROMA_KNEE = 0.02, 0.3
"""The bin width in log-chromaticity near grey, and the magnitude beyond which the width grows in proportion."""
INTENSITY_BIN_COUNT, CHROMA_BIN_COUNT = 8, 64
BIN_COUNT = INTENSITY_BIN_COUNT * CHROMA_BIN_COUNT**2
"""A bin's index is (intensity * CHROMA_BIN_COUNT + red-green) * CHROMA_BIN_COUNT + blue-yellow."""
TILE_GRID_SIZE = 8
"""The number of tiles along each axis. The set of tiles in which a colour occurs is then one uint64."""
MIN_TILE_COUNT, MAX_TILE_COUNT = 6, 14
"""Rarity is the mean of the distances within which a colour occurs in each of these numbers of tiles."""
RARITY_SCALE = 12
"""Stored uint8 rarities are this many times the distance in chromaticity bins, which is at most 20."""

_DILATION_STEPS = np.array(
    [(1, 0, 1), (1, 1, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1), (1, 1, 0), (2, 0, 1), (3, 1, 1), (4, 0, 1), (5, 0, 0)]
)
"""Each step's radius in chromaticity bins, whether it is square instead of a cross, and whether it spans intensity."""
_LOG_SCALE = 256
_LOG_TABLE = np.rint(_LOG_SCALE * np.log1p(np.arange(256) / BLACK_OFFSET)).astype(np.int32)
_MAX_LOG = int(_LOG_TABLE[-1])
_CHROMAS = np.arcsinh(np.arange(-2 * _MAX_LOG, 2 * _MAX_LOG + 1) / (2 * _LOG_SCALE * CHROMA_KNEE)) * CHROMA_KNEE
_CHROMA_TABLE = np.rint(_CHROMAS / CHROMA_STEP + CHROMA_BIN_COUNT // 2).clip(0, CHROMA_BIN_COUNT - 1).astype(np.uint16)
"""The bin of each log-chromaticity, indexed by twice its value in the units of _LOG_TABLE plus 2 * _MAX_LOG."""


def compute_colour_bins(image: Array) -> Array:
    """Return the H x W uint16 bin indices of an H x W x 3 RGB uint8 `image`."""
    pixels = np.ascontiguousarray(image).reshape(-1)
    return _quantise_pixels(pixels, _LOG_TABLE, _CHROMA_TABLE).reshape(image.shape[:2])


def compute_rarity_table(bins: Array) -> Array:
    """Return the uint8 rarity, times RARITY_SCALE, of each of the BIN_COUNT bins in the image of H x W `bins`."""
    return _compute_tile_distances(_collect_tile_sets(bins), _DILATION_STEPS)


@compile_kernel("(u1[::1], u2[:, ::1])")
def look_up_rarities(rarity_table: Array, bins: Array) -> Array:
    """Return `rarity_table[bins]`, without numpy's conversion of the indices to 64 bits."""
    rarities = np.empty(bins.shape, np.uint8)
    for y in range(bins.shape[0]):
        for x in range(bins.shape[1]):
            rarities[y, x] = rarity_table[bins[y, x]]
    return rarities


@compile_kernel("(Array(u1, 1, 'C', readonly=True), i4[::1], u2[::1])")
def _quantise_pixels(pixels: Array, log_table: Array, chroma_table: Array) -> Array:
    bins = np.empty(len(pixels) // 3, np.uint16)
    for index in range(len(bins)):
        start = np.uint64(3 * index)
        red, green, blue = pixels[start], pixels[start + np.uint64(1)], pixels[start + np.uint64(2)]
        log_red, log_green = log_table[red], log_table[green]
        red_green = chroma_table[np.uint64(2 * (log_red - log_green + _MAX_LOG))]
        blue_yellow = chroma_table[np.uint64(2 * (log_table[blue] + _MAX_LOG) - log_red - log_green)]
        intensity = np.int64(max(red, green, blue)) * INTENSITY_BIN_COUNT >> 8
        bins[index] = (intensity * CHROMA_BIN_COUNT + red_green) * CHROMA_BIN_COUNT + blue_yellow
    return bins


@compile_kernel("(u2[:, ::1],)")
def _collect_tile_sets(bins: Array) -> Array:
    """Return, for each bin, the bit set of the tiles of the image `bins` in which it occurs."""
    height, width = bins.shape
    tile_sets = np.zeros(BIN_COUNT, np.uint64)
    for y in range(height):
        for column in range(TILE_GRID_SIZE):
            tile_bit = np.uint64(1) << np.uint64(y * TILE_GRID_SIZE // height * TILE_GRID_SIZE + column)
            for bin_index in bins[y, column * width // TILE_GRID_SIZE : (column + 1) * width // TILE_GRID_SIZE]:
                tile_sets[bin_index] |= tile_bit
    return tile_sets


@compile_kernel("(u8[::1], u8[::1], i8, i8)")
def _merge_shifted_sets(source: Array, target: Array, shift: int, row_length: int) -> None:
    """Add to each set of `target` those of `source` that lie `shift` before and after it in a row of `row_length`."""
    for start in range(0, len(source), row_length):
        source_row, target_row = source[start : start + row_length], target[start : start + row_length]
        later_sources, later_targets = source_row[shift:], target_row[shift:]
        for index in range(row_length - shift):
            target_row[index] |= later_sources[index]
        for index in range(row_length - shift):
            later_targets[index] |= source_row[index]


@compile_kernel("(u8[::1], i8[:, ::1])")
def _compute_tile_distances(tile_sets: Array, steps: Array) -> Array:
    """Dilate `tile_sets` in place by `steps`, and sum the radii during which each bin has too few tiles."""
    distances = np.zeros(BIN_COUNT, np.uint8)
    for step in range(len(steps)):
        radius, is_square, spans_intensity = steps[step]
        weight = radius * RARITY_SCALE // 2
        for index in range(BIN_COUNT):  # a population count, which LLVM recognises and vectorises
            bits = tile_sets[index]
            bits -= (bits >> np.uint64(1)) & np.uint64(0x5555555555555555)
            bits = (bits & np.uint64(0x3333333333333333)) + ((bits >> np.uint64(2)) & np.uint64(0x3333333333333333))
            bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
            count = np.int64((bits * np.uint64(0x0101010101010101)) >> np.uint64(56))
            distances[index] += (weight if count < MIN_TILE_COUNT else 0) + (weight if count < MAX_TILE_COUNT else 0)
        if step == len(steps) - 1:
            break
        previous = tile_sets.copy()
        _merge_shifted_sets(previous, tile_sets, radius * CHROMA_BIN_COUNT, CHROMA_BIN_COUNT**2)
        _merge_shifted_sets(tile_sets.copy() if is_square else previous, tile_sets, radius, CHROMA_BIN_COUNT)
        if spans_intensity:
            _merge_shifted_sets(tile_sets.copy(), tile_sets, CHROMA_BIN_COUNT**2, BIN_COUNT)
    return distances
