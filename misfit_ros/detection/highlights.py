"""Reversing the tone curve's highlight compression, which makes a warm boulder nearly as bright as a person."""

import cv2
import numpy as np

from misfit_ros.frames import Array

MIN_GAIN = 2 / 3
"""The fraction of its contrast that the rest of the scene keeps, however hot the hottest object is."""
_QUANTILES = np.linspace(0.1, 0.9, 9)


def linearize_highlights(grey: Array, thermal: Array) -> Array:
    """Extend the tone curve's median slope linearly over the warmest 10% of pixels, and rescale to uint8.

    `grey` is the tone-mapped form of the raw image `thermal`. It is returned unchanged if `thermal` is uint8, because
    the camera's own tone curve is unknown.
    """
    if thermal.dtype == np.uint8:
        return grey
    levels, values = grey[::8, ::8].ravel(), thermal[::8, ::8].ravel()
    finite_indices = np.flatnonzero(np.isfinite(values))
    if not finite_indices.size:
        return grey
    order = np.argsort(levels[finite_indices], kind="stable")
    quantile_indices = finite_indices[order[(_QUANTILES * finite_indices.size).astype(int)]]
    levels, values = levels[quantile_indices].astype(float), values[quantile_indices].astype(float)
    level_steps, value_steps = np.diff(levels), np.diff(values)
    if not (valid_mask := (level_steps > 0) & (value_steps != 0)).any():
        return grey
    slope = MIN_GAIN * float(np.median(level_steps[valid_mask] / value_steps[valid_mask]))  # negative if black-hot
    dimmed = cv2.convertScaleAbs(grey, alpha=MIN_GAIN)
    linear = cv2.addWeighted(thermal, slope, thermal, 0, MIN_GAIN * levels[-1] - slope * values[-1], dtype=cv2.CV_8U)
    extended = np.maximum(dimmed, linear * (grey >= int(levels[-1])))
    return cv2.convertScaleAbs(extended, alpha=255 / max(float(extended.max()), 255 * MIN_GAIN))
