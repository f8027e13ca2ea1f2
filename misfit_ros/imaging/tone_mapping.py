"""Temporally smoothed tone mapping of high-bit-depth thermal images to uint8, with headroom for small hot objects."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.frames import SECOND_NS, Array

QUANTILES = np.linspace(0.02, 0.98, 25)
TARGET_SAMPLE_COUNT = 5000
SMOOTHING_TIME_CONSTANT_S = 2.0
MAX_LAG_LEVELS = 30.0
"""Maximum median difference, in grey levels, by which the smoothed curve may lag the current frame's curve."""

HEADROOM, FOOTROOM = 0.55, 0.06
"""How far contrast extends above and below each frequent intensity, in units of the scene's core intensity range."""
_KNOT_OFFSETS = np.array([-1, -0.4, -0.2, -0.1, 0, 0.15, 0.3, 0.5, 0.75, 1, 1.4, 2, 3, 5, 10])
"""Offsets of additional curve knots around each histogram gap, in units of the scene's core intensity range."""
MIN_SCENE_QUANTILE_COUNT = 8
"""Number of low quantiles (the coldest third of a frame) that the curve fit never classifies as fire."""
FIRE_CONTRAST_RATIO = 0.1
"""Slope of the tone curve inside a fire, relative to its slope in the rest of the scene."""


@dataclass(frozen=True, eq=False)
class ToneCurve:
    """A monotonic, piecewise linear mapping from the thermal `values` at its knots to grey `levels` of 0 to 255."""

    values: Array
    levels: Array

    def __call__(self, values: Array) -> Array:
        return np.interp(values, self.values, self.levels)

    def map_image(self, image: Array) -> Array:
        """Map `image` to uint8 through a lookup table. NaN pixels get the level of the first knot."""
        if image.dtype == np.uint16:
            min_value, max_value = (int(value) for value in cv2.minMaxLoc(image)[:2])
            table = np.empty(max_value + 1, np.uint8)
            table[min_value:] = self(np.arange(min_value, max_value + 1)) + 0.5
            return table.take(image, mode="wrap")
        step_count = np.iinfo(np.uint16).max
        start, step = self.values[0], (self.values[-1] - self.values[0]) / step_count
        with np.errstate(over="ignore"):
            counts = np.subtract(image, start, dtype=np.float32) * np.float32(1 / step)
        cv2.patchNaNs(counts, 0)
        return ToneCurve((self.values - start) / step, self.levels).map_image(
            np.clip(counts, 0, step_count).astype(np.uint16)
        )


class ToneMapper:
    """Adaptive tone mapper that fits a curve to each frame's histogram and smooths it exponentially over time."""

    def __init__(self) -> None:
        self._curve: ToneCurve | None = None
        self._stamp_ns = 0

    def map_image(self, image: Array, stamp_ns: int, *, hold: bool = False) -> Array:
        """Update the tone curve from the white-hot `image`, and return that image as uint8.

        With `hold`, an existing curve is not updated.
        """
        if (self._curve is None or not hold) and (statistics := _measure_quantiles_and_noise(image)):
            curve = _compensate_for_dominant_fire(_fit_tone_curve(*statistics), *statistics)
            if self._curve is not None:
                lag_levels = np.median(np.abs(curve(statistics[0]) - self._curve(statistics[0])))
                old_weight = math.exp(-abs(stamp_ns - self._stamp_ns) / SECOND_NS / SMOOTHING_TIME_CONSTANT_S)
                curve = _blend_curves(curve, self._curve, min(old_weight, MAX_LAG_LEVELS / max(lag_levels, 1)))
            self._curve = curve
        self._stamp_ns = stamp_ns
        return self._curve.map_image(image) if self._curve else np.zeros(image.shape, np.uint8)


def _measure_quantiles_and_noise(image: Array) -> tuple[Array, float] | None:
    """Return the image's values at QUANTILES and the standard deviation of its noise, or None if no pixel is finite.

    Both are estimated from about TARGET_SAMPLE_COUNT blocks of 2 x 2 pixels.
    """
    stride = int(math.sqrt(image.size / TARGET_SAMPLE_COUNT)) | 1
    height, width = image.shape
    dy, dx = min(height - 1, 1), min(width - 1, 1)
    top_left, top_right, bottom_left, bottom_right = (
        image[y : height - dy + y : stride, x : width - dx + x : stride].astype(np.float32)
        for y in (0, dy)
        for x in (0, dx)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        residuals = np.abs((top_left - top_right) - (bottom_left - bottom_right))
    values, residuals = (np.sort(samples[np.isfinite(samples)]) for samples in (top_left, residuals))
    if not values.size:
        return None
    quantiles = values[(QUANTILES * values.size).astype(int)].astype(np.float64)
    # For Gaussian noise, the lower half of the residuals averages 0.65 sigma. The upper half may be edges or flames.
    noise = float(residuals[: residuals.size // 2 + 1].mean()) / 0.65 if residuals.size else 0.0
    quantisation_noise = 0.3 if image.dtype.kind != "f" else max(1e-5 * abs(float(values[values.size // 2])), 1e-9)
    return quantiles, max(noise, quantisation_noise)


def _fit_tone_curve(quantiles: Array, noise: float) -> ToneCurve:
    """Fit a tone curve that is linear over frequent intensities and slightly above, and flat over histogram gaps.

    `quantiles` and the standard deviation `noise` are in image units. A cold sky or a fire therefore uses few grey
    levels, and a person keeps their contrast with any background.
    """
    widths = np.diff(quantiles)
    # Values above a gap many times wider than the range below it are treated as fire, and excluded from the scale.
    gap_ratios = widths / (quantiles[:-1] - quantiles[0] + 64 * noise)
    gap_ratios[:MIN_SCENE_QUANTILE_COUNT] = 0
    scene_weights = np.cumprod(1 / (1 + (gap_ratios / 2.5) ** 4))
    interval_count = scene_weights.sum()
    dense_range = float(np.sort(widths)[: round(0.4 * interval_count)].mean()) * interval_count
    upper_range = float(
        (scene_weights * np.minimum(widths, dense_range + 64 * noise))[round(interval_count / 2) :].sum()
    )
    core_range = max(dense_range, 0.75 * upper_range)  # intensity range of the ordinary background
    # Limit the gain, so that noise has a standard deviation of 1.6 to 4 grey levels.
    min_span = noise * float(np.interp(core_range / noise, (4, 18), (160, 64)))
    core_range = max(core_range, min_span - 1.5 * core_range)
    interval_slopes = core_range / np.maximum(4 * widths, core_range) * np.maximum(scene_weights, FIRE_CONTRAST_RATIO)

    # Each interval between quantiles contributes a slope that decays with distance; each segment takes the maximum.
    wide_mask = np.concatenate([[True], widths > core_range / 4, [True]])
    gap_edges = quantiles[wide_mask[:-1] | wide_mask[1:]]
    values = np.unique(np.concatenate([quantiles, (gap_edges[:, None] + core_range * _KNOT_OFFSETS).ravel()]))
    midpoints = (values[1:, None] + values[:-1, None]) / 2
    distances = (
        np.maximum((midpoints - quantiles[1:]) / HEADROOM, (quantiles[:-1] - midpoints) / FOOTROOM).clip(0) / core_range
    )
    slopes = (interval_slopes / (1 + distances * distances)).max(axis=1)
    levels = np.concatenate([[0], np.cumsum(slopes * np.diff(values))])
    return ToneCurve(values, levels * 255 / max(levels[-1], min_span))


def _compensate_for_dominant_fire(frame_curve: ToneCurve, quantiles: Array, noise: float) -> ToneCurve:
    """Blend `frame_curve` with a curve fitted to the coldest quantiles if a fire appears to fill most of the frame.

    Such a fire sets the scale of `frame_curve`, so the ground is given about half of the grey levels. The warm part
    keeps the rest, because a uniform sky above high-contrast ground has the same histogram.
    """
    gap_index = 1 + int(np.diff(quantiles)[1:MIN_SCENE_QUANTILE_COUNT].argmax())
    ground_range = quantiles[gap_index] - quantiles[0] + 64 * noise
    if (
        quantiles[gap_index + 1] - quantiles[gap_index] < 2.5 * ground_range
        or quantiles[-1] - quantiles[gap_index + 1] < 6 * ground_range
    ):
        return frame_curve
    ground_curve = _fit_tone_curve(
        np.interp(np.linspace(0, gap_index, len(quantiles)), np.arange(gap_index + 1), quantiles[: gap_index + 1]),
        noise,
    )
    return _blend_curves(frame_curve, ground_curve, 0.55)


def _blend_curves(new: ToneCurve, old: ToneCurve, old_weight: float) -> ToneCurve:
    """Return the weighted mean of two tone curves, in which `old` has the weight `old_weight` (0 to 1).

    Knots are decimated to steps of half a grey level, which preserves the shape and bounds their number.
    """
    if old_weight == 1:
        return old
    values = np.unique(np.concatenate([new.values, old.values]))
    levels = (1 - old_weight) * new(values) + old_weight * old(values)
    keep_mask = np.concatenate([[True], np.diff(np.floor(2 * levels)) > 0])
    keep_mask[:-1] |= keep_mask[1:]
    return ToneCurve(values[keep_mask], levels[keep_mask]) if keep_mask.sum() > 1 else new
