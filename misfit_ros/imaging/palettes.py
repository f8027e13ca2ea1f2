"""Recognition of grey and false-colour thermal images, and recovery of thermal intensity from their three channels."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera

_PALETTE_KNOTS = {
    "iron": "000000 140050 500078 b40c70 e22e35 fe5a04 ff9c02 ffdc1e ffffff",
    "hot iron": "111111 1e4a4a 2a7878 4a9068 93b942 dce41a ecc012 ea8a0c e64008 e00808",
    "arctic": "0c0c8c 0c14e0 0c6cec 38e0e6 52a4a4 626464 a06630 e6680c e6b40c e6d050 ebe6c0",
    "lava": "0e0e0e 2a4a90 0e6ea0 0e8686 724080 aa2846 e63c28 e6640e e6c80e ebebeb",
    "FLIR rainbow": "00004a 0040a8 0070e0 10908c 70b80e d0d400 f4c80e fa8c18 fa2038 f62c5c fa8c86 ffecd0",
    "high-contrast rainbow": "000000 d20ad2 200496 0ed2d2 14500a dce012 7a0e0a d04040 fcf8f8",
    "blue-red": "1440d0 1c80f0 3cc8c8 78ee78 b4d844 ea8c1c e04010 801c12",
    "medical": "2424c6 4646ee 1cacc0 109e10 0e0e7a ec40c4 ee1c1c ec9860 e67c10 ecc426",
    "magenta rainbow": "b00060 ee06c0 c008fc 6009fe 1020fa 0abef9 04ffd0 02ff10 a8fe0a fcd000 ff6000 ff0000",
}
"""Evenly spaced RGB colours from cold to hot. Nearest-colour matching tolerates small differences between vendors."""
_OPENCV_COLOUR_MAPS = {
    "jet": (cv2.COLORMAP_JET, 1),
    "turbo": (cv2.COLORMAP_TURBO, 1),
    "rainbow": (cv2.COLORMAP_RAINBOW, -1),
}
"""OpenCV colour map and its direction: 1 if it runs from cold to hot, and -1 if reversed."""
MAX_GREY_CHROMA, MIN_COLOURED_CHROMA = 14, 40
"""Thresholds on chroma (maximum minus minimum channel). Compression adds up to MAX_GREY_CHROMA to a grey image."""
EXACT_PALETTE_DISTANCE, CONFIDENT_PALETTE_DISTANCE, MAX_PALETTE_DISTANCE = 9.0, 16.0, 30.0
"""Thresholds on the mean RGB distance from an image's colours to their nearest palette entries."""
MAX_NEUTRAL_CHROMA, MIN_PALETTE_CHROMA = 2, 60
"""Maximum chroma of a pixel that was grey before compression, and minimum mean chroma of a multi-hue palette."""
MIN_PALETTE_CURVATURE = 8.0
"""Minimum standard deviation of a multi-hue palette's colours along their second principal axis."""
MAX_RELATIVE_LUMA_RESIDUAL = 0.15
"""Ratio of luma residual to mean chroma below which colour is a function of luma. Natural scenes exceed it."""
QUANTISATION_RESIDUAL = 5.5
"""Luma residual that the colour histogram's quantisation alone can cause."""
_PALETTE_HINT = "Set the camera to white-hot grey or 16-bit output"


def remove_palette(rgb: Array, report: Callable[[str], None]) -> Array:
    """Convert an RGB uint8 thermal image to one uint8 channel of thermal intensity.

    Handles grey, grey with coloured highlights, known palettes, and palettes of monotonic luma. `report` receives a
    warning unless the image is grey. Raises ImageError for any other colours.
    """
    chroma, luma = compute_chroma(rgb), cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    if chroma.max() <= MIN_COLOURED_CHROMA * 0.75:
        return luma
    colours, weights = _compute_colour_histogram(rgb)
    distance, name = _find_nearest_palette(colours, weights)
    # Many palettes start at black and one passes through grey, so only greys outside the palette indicate a grey image.
    greys = colours[np.ptp(colours, axis=1) <= MAX_GREY_CHROMA]
    unmatched_greys = (
        greys[_find_nearest_entries(greys, _get_palette(name))[0] > CONFIDENT_PALETTE_DISTANCE] if len(greys) else greys
    )
    grey_fraction = float(np.mean(chroma[::4, ::4] <= MAX_GREY_CHROMA / 3))
    if grey_fraction > 0.25 and (len(unmatched_greys) > len(greys) / 3 or distance > CONFIDENT_PALETTE_DISTANCE):
        report(f"thermal is grey with coloured regions, which were treated as the warmest. {_PALETTE_HINT}")
        return _decode_highlight_palette(rgb, luma, chroma)
    luma_residual = _compute_luma_residual(colours, weights)
    if distance < CONFIDENT_PALETTE_DISTANCE or distance < min(MAX_PALETTE_DISTANCE, 1.5 * luma_residual):
        report(f"thermal is in false colour ({name} palette), which was converted to intensity. {_PALETTE_HINT}")
        return luma if name == "iron" else _get_inverse_lut(name).take(_quantise_colours(rgb, 2))
    if luma_residual < CONFIDENT_PALETTE_DISTANCE:
        report(f"thermal is in false colour with monotonic luma, so luma is used as intensity. {_PALETTE_HINT}")
        return luma
    raise ImageError(f"the image matches no known thermal palette, or the cameras are swapped. {_PALETTE_HINT}")


def identify_camera_by_colour(rgb: Array) -> Camera | None:
    """Return the camera that the colours of an RGB uint8 image indicate, or None if they fit both.

    A thermal image is exactly grey, or its colours lie on a known palette or another saturated curve in RGB space. The
    result is None for a flat image, and for shades of one hue, which may be a sepia palette, a desert or the sea.
    """
    step = max(max(rgb.shape[:2]) // 640, 1)
    rgb = np.ascontiguousarray(rgb[::step, ::step])
    sample = np.ascontiguousarray(rgb[::4, ::4])
    chroma = compute_chroma(sample)[(sample.max(axis=2) > 16) & (sample.min(axis=2) < 240)]  # clipping removes chroma
    if chroma.size < sample.size / 30 or np.ptp(sample, axis=(0, 1)).max() < 10:
        return None
    if np.mean(chroma == 0) > 0.4 or np.mean(chroma <= MAX_NEUTRAL_CHROMA) > 0.9:
        return Camera.THERMAL
    colours, weights = _compute_colour_histogram(rgb)
    distance, mean_chroma = _find_nearest_palette(colours, weights)[0], float(weights @ np.ptp(colours, axis=1))
    if distance < EXACT_PALETTE_DISTANCE:
        return Camera.THERMAL
    is_saturated = mean_chroma > MIN_PALETTE_CHROMA
    max_residual = max(MAX_RELATIVE_LUMA_RESIDUAL * mean_chroma, QUANTISATION_RESIDUAL)
    max_distance = MAX_PALETTE_DISTANCE if is_saturated else CONFIDENT_PALETTE_DISTANCE  # a palette's cold end is dull
    if _compute_luma_residual(colours, weights) > max_residual and distance >= max_distance:
        return Camera.VISIBLE
    variances = np.linalg.eigvalsh(np.cov(colours.T, aweights=weights, ddof=0))
    return Camera.THERMAL if is_saturated and variances[1] > MIN_PALETTE_CURVATURE**2 else None


def compute_chroma(rgb: Array) -> Array:
    """Return the maximum minus the minimum channel of each pixel of an RGB image."""
    red, green, blue = cv2.split(rgb)
    return cv2.subtract(cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue))


def _decode_highlight_palette(rgb: Array, luma: Array, chroma: Array) -> Array:
    """Return uint8 intensity for a grey image with coloured highlights (isotherm, red-hot and tint palettes).

    Blue is mapped to the coldest level, and any other colour to the warmest levels. If the grey part is black-hot then
    so is the result, for consistency with frames that have no highlights.
    """
    rows, columns = np.divmod(np.flatnonzero(chroma > MAX_GREY_CHROMA), luma.shape[1])
    pixels, pixel_chroma = rgb[rows, columns].astype(np.float32), chroma[rows, columns].astype(np.float32)
    cold_mask = (pixels[:, 2] > pixels[:, 0] + 0.8 * pixel_chroma) & (pixels[:, 2] > 150)
    level = np.where(cold_mask, 0, 200 + 55 * (pixels.max(axis=1) + pixel_chroma) / 510)
    coloured_mask = (chroma > MAX_GREY_CHROMA).view(np.uint8)
    inner_dilation, outer_dilation = (cv2.dilate(coloured_mask, np.ones((side, side))) for side in (3, 11))
    inner_ring_luma, outer_ring_luma = (
        cv2.mean(luma, inner_dilation - coloured_mask)[0],
        cv2.mean(luma, outer_dilation - inner_dilation)[0],
    )
    purple_mask = (
        (pixels[:, 2] > pixels[:, 1] + 0.7 * pixel_chroma) & (pixels[:, 0] > pixels[:, 1]) & (pixels[:, 2] < 170)
    )
    # The Lepton's usual palette runs from white to black, then continues like the iron palette.
    starts_at_black = np.mean(purple_mask) > 0.25
    is_black_hot = starts_at_black or (
        inner_ring_luma < min(outer_ring_luma - 8, 70) and np.median(luma[::8, ::8]) > inner_ring_luma + 60
    )
    colour_weight, intensity = (
        ((pixel_chroma - MAX_GREY_CHROMA) / (MIN_COLOURED_CHROMA - MAX_GREY_CHROMA)).clip(0, 1),
        luma.copy(),
    )
    intensity[rows, columns] = (
        luma[rows, columns] * (1 - colour_weight) + (255 - level if is_black_hot else level) * colour_weight
    )
    return intensity


def _compute_colour_histogram(rgb: Array) -> tuple[Array, Array]:
    """Return the image's colours, quantised to 5 bits a channel (N x 3), and their weights, which sum to 1.

    Edge pixels are excluded because compression blends their colours. Weights are sublinear in the pixel count, so that
    rare colours contribute.
    """
    downsampled = cv2.resize(rgb, (max(rgb.shape[1] // 4, 2), max(len(rgb) // 4, 2)), interpolation=cv2.INTER_LINEAR)
    gradient = cv2.cvtColor(cv2.morphologyEx(downsampled, cv2.MORPH_GRADIENT, np.ones((3, 3))), cv2.COLOR_RGB2GRAY)
    counts = np.bincount(_quantise_colours(downsampled, 3)[gradient <= max(np.percentile(gradient[::2, ::2], 60), 12)])
    occupied_bins = np.flatnonzero(counts >= min(2, int(counts.max())))
    colours = np.column_stack(np.unravel_index(occupied_bins, (32, 32, 32))) * 8 + 3.5
    weights = counts[occupied_bins] ** 0.7
    return colours.astype(np.float32), weights / weights.sum()


def _find_nearest_palette(colours: Array, weights: Array) -> tuple[float, str]:
    """Return the weighted mean RGB distance from `colours` to the best-matching palette, and that palette's name."""
    return min(
        (float(weights @ _find_nearest_entries(colours, _get_palette(name)[::3])[0]), name)
        for name in (*_PALETTE_KNOTS, *_OPENCV_COLOUR_MAPS)
    )


def _compute_luma_residual(colours: Array, weights: Array) -> float:
    """Return the weighted mean RGB distance from each colour to the mean colour of its luma bin.

    A small value means that colour is a function of luma, so luma preserves the order of intensities.
    """
    bins = (colours @ (0.299, 0.587, 0.114) // 8).astype(int)
    sums = np.column_stack([np.bincount(bins, weights * channel) for channel in colours.T])
    return float(weights @ np.linalg.norm(colours - sums[bins] / np.bincount(bins, weights)[bins, None], axis=1))


def _quantise_colours(rgb: Array, dropped_bits: int) -> Array:
    """Return each pixel's flat index in an RGB cube with 8 - `dropped_bits` bits a channel."""
    red, green, blue = (plane.astype(np.int32) for plane in cv2.split(rgb >> dropped_bits))
    return (red << 8 - dropped_bits | green) << 8 - dropped_bits | blue


def _find_nearest_entries(colours: Array, palette: Array) -> tuple[Array, Array]:
    """Return, for each of the N x 3 `colours`, the distance to the nearest `palette` entry and that entry's index."""
    distance, level = cv2.batchDistance(colours, palette.copy(), cv2.CV_32F, normType=cv2.NORM_L2, K=1)
    return distance.ravel(), level.ravel()


@cache
def _get_palette(name: str) -> Array:
    """Return the named palette as 256 x 3 float32 RGB, from cold to hot."""
    if name in _OPENCV_COLOUR_MAPS:
        colour_map, direction = _OPENCV_COLOUR_MAPS[name]
        return cv2.applyColorMap(np.arange(256, dtype=np.uint8)[None], colour_map)[0, ::direction, ::-1].astype("f4")
    knots = np.frombuffer(bytes.fromhex(_PALETTE_KNOTS[name]), np.uint8).reshape(-1, 3)
    knot_levels = np.linspace(0, 255, len(knots))
    return np.column_stack([np.interp(np.arange(256), knot_levels, channel) for channel in knots.T]).astype(np.float32)


@cache
def _get_inverse_lut(name: str) -> Array:
    """Return a flat lookup table from each cell of a 64 x 64 x 64 RGB cube to the palette's nearest level."""
    centres = np.indices((64, 64, 64), np.float32).reshape(3, -1).T * 4 + 1.5
    return _find_nearest_entries(centres, _get_palette(name))[1].astype(np.uint8)
