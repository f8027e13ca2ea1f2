"""Connected regions of rare colour, and the measurements that distinguish clothing from clutter."""

from typing import NamedTuple

import cv2
import numpy as np

from misfit_ros.alignment.kernels import compile_kernel
from misfit_ros.detection.colour_rarity import CHROMA_BIN_COUNT, RARITY_SCALE
from misfit_ros.frames import Array

MIN_PEAK_RARITY = 24
"""The minimum rarity, times RARITY_SCALE and averaged over 3 x 3 pixels, from which a region is grown."""
MAX_REGIONS = 96
MAX_LENGTH_FRACTION = 0.3
"""The maximum length of a region, as a fraction of the image's shorter side. A longer one is sky, water or a roof."""
MIN_FILL_RATIO = 0.1
"""A region whose area is a smaller fraction of its squared length is a colour fringe, a branch or a wire."""
SURROUND_GAP_PX, SURROUND_RADIUS_PX = 2, 11
"""A region's surround is every other row of the frame between these two margins around its bounding box."""
SURROUND_QUANTILE = 0.05
INTENSITY_LEVELS_PER_BIN = 16
"""The difference in 8-bit intensity that counts as much as one chromaticity bin in a colour distance."""
SIMILARITY_MARGIN = 3
"""The distance in chromaticity bins, beyond a region's rarity, within which a colour is similar to the region's."""
MIN_RARITY_RATIO = 0.25
"""A region whose RMS rarity is a smaller fraction of its smoothed peak is background adjacent to a rare colour."""
MIN_AREA_PX = 4
_MAX_DISTANCE = 40
_GROWING, _FINISHED = 1, 2


class ColourRegions(NamedTuple):
    """The measurements of N regions. Rarities and contrasts are distances in chromaticity bins."""

    centres: Array
    sizes: Array
    """N x 2: the bounding box in pixels."""
    colours: Array
    """N x 3: the RGB colour from 0 to 255, in which the rarest pixels weigh most."""
    rarities: Array
    fill_ratios: Array
    """The area over the squared length, which is low for a fringe along an edge."""
    textures: Array
    """The coefficient of variation of the intensity, which is high for sunlit foliage."""
    contrasts: Array
    """The distance from the region's colour within which SURROUND_QUANTILE of its surround lies."""
    surround_rarities: Array
    """The surround's mean rarity, which is high where the region is only the extreme of a larger patch."""


def find_colour_regions(image: Array, bins: Array, rarities: Array) -> ColourRegions:
    """Grow a region from each peak of the H x W uint8 `rarities` to half its height, and measure the rarest ones.

    `image` is H x W x 3 RGB uint8, and `bins` is its `compute_colour_bins`.
    """
    smoothed = cv2.blur(rarities, (3, 3))
    points = _find_peaks(smoothed)
    order = np.argsort(~smoothed[points[:, 1], points[:, 0]], kind="stable")
    table = _measure_regions(image, bins, rarities, smoothed, points[order])
    return ColourRegions(table[:, :2], table[:, 2:4], table[:, 4:7], *table[:, 7:].T)


@compile_kernel("(u1[:, ::1],)")
def _find_peaks(values: Array) -> Array:
    """Return the N x 2 (x, y) of the local maxima that reach MIN_PEAK_RARITY. A plateau gives only its corners."""
    height, width = values.shape
    points, count = np.empty((values.size // 2 + 1, 2), np.int32), 0
    for y in range(1, height - 1):
        above, row, below = values[y - 1], values[y], values[y + 1]
        for x in range(1, width - 1):
            value = row[np.uint64(x)]
            if value >= MIN_PEAK_RARITY and max(above[x], row[x - 1]) < value >= max(below[x], row[x + 1]):
                points[count, 0], points[count, 1] = x, y
                count += 1
    return points[:count]


@compile_kernel("(i8, i8, f8)")
def _are_colours_similar(bin_index: int, seed_bin_index: int, seed_rarity: float) -> bool:
    """Return whether a chromaticity is about as near to a seed's as that is to the scene's common colours."""
    side = CHROMA_BIN_COUNT
    red_green = bin_index // side % side - seed_bin_index // side % side
    blue_yellow = bin_index % side - seed_bin_index % side
    return red_green**2 + blue_yellow**2 <= (seed_rarity + SIMILARITY_MARGIN) ** 2


@compile_kernel("(u2[:, ::1], u1[:, ::1], u1[:, ::1], i4[:, ::1], i8, i8)")
def _grow_region(bins: Array, smoothed: Array, states: Array, pixels: Array, seed_x: int, seed_y: int) -> int:
    """Flood-fill similar colours from the seed down to half its value, and store the region's (x, y) in `pixels`.

    Returns the number of pixels, or 0 if the region is the edge of an earlier one: if it touches that, and their
    colours are similar. Two people side by side in different colours thus stay two regions.
    """
    min_value, seed_rarity = (smoothed[seed_y, seed_x] + 1) // 2, smoothed[seed_y, seed_x] / RARITY_SCALE
    pixels[0, 0], pixels[0, 1], states[seed_y, seed_x] = seed_x, seed_y, _GROWING
    index, count, touches_earlier = 0, 1, False
    while index < count:
        for y in range(max(pixels[index, 1] - 1, 0), min(pixels[index, 1] + 2, smoothed.shape[0])):
            for x in range(max(pixels[index, 0] - 1, 0), min(pixels[index, 0] + 2, smoothed.shape[1])):
                if states[y, x] == _GROWING or smoothed[y, x] < min_value:
                    continue
                if _are_colours_similar(bins[y, x], bins[seed_y, seed_x], seed_rarity):
                    if states[y, x] == _FINISHED:
                        touches_earlier = True
                    else:
                        pixels[count, 0], pixels[count, 1], states[y, x] = x, y, _GROWING
                        count += 1
        index += 1
    for index in range(count):
        states[pixels[index, 1], pixels[index, 0]] = _FINISHED
    return 0 if touches_earlier else count


@compile_kernel("(u1[:, :, ::1], u2[:, ::1], i8, i8)")
def _get_colour_coordinates(image: Array, bins: Array, x: int, y: int) -> tuple[float, float, float]:
    """Return a pixel's red-green, blue-yellow and intensity coordinates, in chromaticity bins."""
    red_green, blue_yellow = bins[y, x] // CHROMA_BIN_COUNT % CHROMA_BIN_COUNT, bins[y, x] % CHROMA_BIN_COUNT
    intensity = max(image[y, x, 0], image[y, x, 1], image[y, x, 2]) / INTENSITY_LEVELS_PER_BIN
    return float(red_green), float(blue_yellow), intensity


@compile_kernel("(u1[:, :, ::1], u2[:, ::1], u1[:, ::1], UniTuple(i8, 4), f8[::1], f8)")
def _measure_surround(
    image: Array, bins: Array, rarities: Array, box: tuple[int, int, int, int], coordinates: Array, rarity: float
) -> tuple[float, float]:
    """Return the contrast of the colour at `coordinates` with the surround of `box`, and the surround's rarity.

    `rarity` is the region's. Only similar colours add to the surround's, so that a companion's jacket does not.
    """
    left, top, right, bottom = box
    histogram, rarity_sum = np.zeros(_MAX_DISTANCE + 1), 0.0
    for y in range(max(top - SURROUND_RADIUS_PX, 0), min(bottom + SURROUND_RADIUS_PX + 1, bins.shape[0]), 2):
        is_box_row = top - SURROUND_GAP_PX <= y <= bottom + SURROUND_GAP_PX
        for x in range(max(left - SURROUND_RADIUS_PX, 0), min(right + SURROUND_RADIUS_PX + 1, bins.shape[1])):
            if not (is_box_row and left - SURROUND_GAP_PX <= x <= right + SURROUND_GAP_PX):
                red_green, blue_yellow, intensity = _get_colour_coordinates(image, bins, x, y)
                squared = (red_green - coordinates[0]) ** 2 + (blue_yellow - coordinates[1]) ** 2
                histogram[min(int(np.sqrt(squared + (intensity - coordinates[2]) ** 2)), _MAX_DISTANCE)] += 1
                rarity_sum += rarities[y, x] * (squared <= (rarity + SIMILARITY_MARGIN) ** 2)
    pixel_count = histogram.sum()
    remaining = SURROUND_QUANTILE * pixel_count
    for distance in range(len(histogram)):
        if histogram[distance] > remaining:
            return distance + remaining / histogram[distance], rarity_sum / pixel_count / RARITY_SCALE
        remaining -= histogram[distance]
    return 0.0, 0.0


@compile_kernel("(u1[:, :, ::1], u2[:, ::1], u1[:, ::1], u1[:, ::1], i4[:, ::1])")
def _measure_regions(image: Array, bins: Array, rarities: Array, smoothed: Array, seeds: Array) -> Array:
    """Return N x 12 measurements, in the order of ColourRegions, for `seeds` (x, y) by descending `smoothed` rarity."""
    table, region_count = np.zeros((MAX_REGIONS, 12)), 0
    states, pixels = np.zeros(bins.shape, np.uint8), np.empty((bins.size, 2), np.int32)
    for seed in range(len(seeds)):
        left, top = np.int64(seeds[seed, 0]), np.int64(seeds[seed, 1])
        right, bottom, peak = left, top, smoothed[top, left]
        count = 0 if states[top, left] else _grow_region(bins, smoothed, states, pixels, left, top)
        if count < MIN_AREA_PX:
            continue
        sums, weight_sum, intensity_sum, squared_sum = np.zeros(6), 0.0, 0.0, 0.0
        for index in range(count):
            x, y = np.int64(pixels[index, 0]), np.int64(pixels[index, 1])
            left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
            coordinates, weight = _get_colour_coordinates(image, bins, x, y), float(rarities[y, x]) ** 2
            for axis in range(3):
                sums[axis] += weight * coordinates[axis]
                sums[3 + axis] += weight * image[y, x, axis]
            weight_sum += weight
            intensity_sum += coordinates[2]
            squared_sum += coordinates[2] ** 2
        if weight_sum < count * (MIN_RARITY_RATIO * peak) ** 2:
            continue
        width, height = right - left + 1, bottom - top + 1
        length = max(width, height)
        if length > MAX_LENGTH_FRACTION * min(bins.shape) or count < MIN_FILL_RATIO * length**2:
            continue
        for axis in range(6):
            sums[axis] /= weight_sum
        deviation = np.sqrt(max(squared_sum / count - (intensity_sum / count) ** 2, 0))
        row = table[region_count]
        row[0], row[1], row[2], row[3] = (left + right) / 2, (top + bottom) / 2, width, height
        row[4], row[5], row[6] = sums[3], sums[4], sums[5]
        row[7], row[8], row[9] = peak / RARITY_SCALE, count / length**2, deviation / (sums[2] + 1)
        row[10], row[11] = _measure_surround(image, bins, rarities, (left, top, right, bottom), sums, row[7])
        region_count += 1
        if region_count == MAX_REGIONS:
            break
    return table[:region_count]
