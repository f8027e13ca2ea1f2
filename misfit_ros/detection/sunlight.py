"""Reducing the scores of detections that the visible image shows to be sunlit ground or foliage."""

from collections.abc import Callable

import cv2
import numpy as np

from misfit_ros.detection.boxes import Detections
from misfit_ros.frames import Array, get_image_size

PATCH_PX = 24
CONTEXT_FACTOR = 6
"""The width of a patch, in multiples of its detection's length."""
MIN_SUNLIT_LUMA = 50
MIN_CORRELATION, FULL_CORRELATION = 0.3, 0.6
MAX_PENALTY = 0.15
"""The largest fraction of its score that a detection can lose, so that a clear person in white is still reported."""
MAX_EVALUATED_DETECTIONS = 32
_SAMPLE_OFFSETS = np.float32(np.indices((2 * PATCH_PX, 2 * PATCH_PX))[::-1].reshape(2, -1) - (PATCH_PX - 0.5)) / 2
"""2 x N offsets from a patch's centre in patch pixels, with 2 x 2 samples for each pixel."""
_RADII = np.hypot(*(np.indices((PATCH_PX, PATCH_PX)) - (PATCH_PX - 1) / 2)).ravel()
_TARGET_MASK, _CONTEXT_MASK = _RADII < 0.45 * PATCH_PX / CONTEXT_FACTOR, _RADII > 0.9 * PATCH_PX / CONTEXT_FACTOR


def penalize_sunlit_detections(
    detections: Detections, grey: Array, visible: Array, to_visible: Callable[[Array], Array]
) -> Detections:
    """Reduce each score by up to MAX_PENALTY, in proportion to how well sunlight explains its thermal contrast."""
    if not (count := min(len(detections.scores), MAX_EVALUATED_DETECTIONS)):
        return detections
    scales = detections.sizes[:count].max(axis=1).clip(8) * CONTEXT_FACTOR / PATCH_PX
    thermal_axes = detections.centres[:count, None] + scales[:, None, None] * np.array([(0, 0), (1, 0), (0, 1)])
    visible_axes = to_visible(thermal_axes.reshape(-1, 2)).reshape(-1, 3, 2)
    is_in_view = ((visible_axes[:, 0] >= 0) & (visible_axes[:, 0] < get_image_size(visible))).all(axis=1)
    likelihoods = _compute_sunlit_likelihoods(
        _sample_patches(grey, thermal_axes), _sample_patches(visible, visible_axes)
    )
    scores = detections.scores.copy()
    scores[:count] *= 1 - MAX_PENALTY * is_in_view * likelihoods
    return Detections.concatenate(Detections(detections.centres, detections.sizes, scores))


def _sample_patches(image: Array, axes: Array) -> Array:
    """Sample N flattened grey patches of PATCH_PX x PATCH_PX from `image`.

    `axes` is N x 3 x 2: each patch's centre, and the points one patch pixel to its right and below it.
    """
    axes = axes.astype(np.float32)
    points = (axes[:, 1:] - axes[:, :1]).transpose(0, 2, 1) @ _SAMPLE_OFFSETS + axes[:, 0, :, None]
    x, y = (points[:, axis].reshape(-1, 2 * PATCH_PX) for axis in (0, 1))
    samples = cv2.remap(image, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    samples = cv2.cvtColor(samples, cv2.COLOR_RGB2GRAY) if samples.ndim == 3 else samples
    return cv2.pyrDown(samples).reshape(len(axes), -1).astype(np.float32)


def _compute_sunlit_likelihoods(thermal_patches: Array, visible_patches: Array) -> Array:
    """Rate from 0 to 1 how well each patch's visible brightness accounts for the thermal contrast at its centre.

    The rating needs thermal and visible to correlate around the detection, which they do not in darkness or smoke, and
    the detection itself to be bright, which it is not under canopy.
    """
    patches = np.stack([thermal_patches, visible_patches])
    context, target_means = patches[..., _CONTEXT_MASK], patches[..., _TARGET_MASK].mean(axis=2)
    means, deviations = context.mean(axis=2), context.std(axis=2) + 1e-3
    correlation = (context - means[..., None]).prod(axis=0).mean(axis=1) / deviations.prod(axis=0)
    thermal_z_score, visible_z_score = (target_means - means) / deviations
    confidence = np.interp(correlation, (MIN_CORRELATION, FULL_CORRELATION), (0, 1))
    is_lit = (target_means[1] >= MIN_SUNLIT_LUMA) & (deviations.min(axis=0) >= 3) & (thermal_z_score > 0)
    # Sunlight warms nearby objects as much as the detection, whereas a body is warmer than all of them.
    target_peaks, context_peaks = thermal_patches[:, _TARGET_MASK].max(axis=1), context[0].max(axis=1)
    peak_ratio = (target_peaks - means[0]) / (context_peaks - means[0] + 1e-3)
    return (
        is_lit
        * confidence
        * np.interp(peak_ratio, (1, 1.3), (1, 0))
        * np.interp(visible_z_score / np.maximum(thermal_z_score, 1e-3), (0.25, 0.7), (0, 1))
    )
