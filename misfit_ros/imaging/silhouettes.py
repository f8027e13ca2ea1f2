"""Segmentation of a person's silhouette inside a detection box, and warping of the resulting mask."""

import cv2
import numpy as np

from misfit_ros.frames import Array, Size, get_image_size

MARGIN_PX = 3
"""Width of the border around a box from which the background level is estimated."""
SILHOUETTE_THRESHOLD_FRACTION = 0.35
"""Segmentation threshold, as a fraction of the 95th percentile of the box's contrast with the background."""
SILHOUETTE_RAMP = 0.27, 0.75
"""The fractions of a body's typical contrast between which a soft silhouette rises from 0 to its peak."""
MIN_BODY_CONTRAST = 25.0
"""The lowest typical contrast, in grey levels, so that sensor noise in a faint box does not become a silhouette."""
NEAR_PERSON_STRENGTH_CURVE = (30, 100), (1.0, 0.7)
"""Interpolation points (box lengths, factors) of the peak, so that a near person keeps their visible detail."""
MIN_SAMPLES_PER_SIDE = 24
"""The box side, in pixels, from which its contrast is measured on a subsample."""
_BODY_QUANTILES = np.array([0.02, 0.2, 0.8, 0.98])
_UNIT_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)], float)


def segment_silhouette(grey: Array, centre: Array, size: Array) -> tuple[tuple[slice, slice], Array]:
    """Segment the object in a box of the thermal image `grey` by thresholding its contrast with the background.

    `centre` is (x, y) and `size` is (width, height), in thermal pixels. Returns the row and column slices of the box
    plus MARGIN_PX, and a mask of that window that is 1 on the object. The object may be warmer or cooler than the
    background.
    """
    top_left, bottom_right = np.rint(centre - size / 2 + 0.5).astype(int), np.rint(centre + size / 2 + 0.5).astype(int)
    (left, top), (right, bottom) = (top_left - MARGIN_PX).clip(0), (bottom_right + MARGIN_PX).clip(1)
    window = np.s_[top:bottom, left:right]
    patch, box_mask = grey[window], np.zeros_like(grey[window])
    cv2.rectangle(box_mask, (top_left - (left, top)).tolist(), (bottom_right - (left, top) - 1).tolist(), 1, -1)
    if not box_mask.any() or box_mask.all():
        return window, box_mask
    contrast = patch - np.median(patch[box_mask == 0])
    contrast *= 1 if contrast[box_mask == 1].mean() >= 0 else -1
    mask = box_mask & (contrast > SILHOUETTE_THRESHOLD_FRACTION * np.percentile(contrast[box_mask == 1], 95))
    kernel_px = max(round(size.max() / 8), 2) | 1  # closing fills cold areas such as a coat or backpack
    return window, cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((kernel_px, kernel_px)), borderValue=0)


def get_mask_corners(window: tuple[slice, slice], mask: Array) -> Array:
    """Return the 4 x 2 thermal (x, y) coordinates of the corners of a mask from `segment_silhouette`.

    The order is top left, top right, bottom left, bottom right.
    """
    return (window[1].start, window[0].start) + _UNIT_CORNERS * get_image_size(mask)


def warp_mask(mask: Array, corners: Array, size: Size) -> Array:
    """Warp `mask` into a float32 image of `size`, with values from 0 to 1, by an affine transform.

    `corners` is 4 x 2: the destination of the mask's corners, in the order of `get_mask_corners`.
    """
    linear_part = (corners[1:3] - corners[0]).T / get_image_size(mask)
    return cv2.warpAffine(mask.astype(np.float32), np.column_stack([linear_part, corners[0]]), size)


def render_silhouettes(grey: Array, centres: Array, sizes: Array, strengths: Array) -> Array:
    """Render a uint8 image, the size of the thermal image `grey`, of the soft silhouette inside each box.

    A silhouette follows the thermal contrast with the box's surroundings, and peaks at 255 times its strength.
    `centres` and `sizes` are N x 2, and `strengths` has N values from 0 to 1.
    """
    silhouettes = np.zeros_like(grey)
    for index in np.flatnonzero(strengths > 0):
        (x, y), (width, height) = centres[index].tolist(), sizes[index].tolist()
        length_px = max(width, height)
        margin_px, step = MARGIN_PX + length_px / 12, 1 + int(min(width, height) / MIN_SAMPLES_PER_SIDE)
        rows, row_weights = _get_soft_interval(y, height, margin_px, grey.shape[0])
        columns, column_weights = _get_soft_interval(x, width, margin_px, grey.shape[1])
        is_inside = (row_weights[::step, None] > 0.99) & (column_weights[::step] > 0.99)
        if is_inside.all() or not is_inside.any():
            continue
        patch: Array = cv2.GaussianBlur(grey[rows, columns].astype(np.float32), (5, 5), min(0.5 + length_px / 60, 1.5))
        background, contrast = _measure_body_contrast(patch[::step, ::step], is_inside)
        low, high = SILHOUETTE_RAMP
        patch -= background + low * contrast
        patch *= 1 / ((high - low) * contrast)
        alpha = np.minimum(np.maximum(patch, 0, out=patch), 1, out=patch)
        alpha *= row_weights[:, None] * column_weights
        peak = 255 * strengths[index] * np.interp(length_px, *NEAR_PERSON_STRENGTH_CURVE)
        np.maximum(silhouettes[rows, columns], cv2.convertScaleAbs(alpha, alpha=peak), out=silhouettes[rows, columns])
    return silhouettes


def _measure_body_contrast(patch: Array, is_inside: Array) -> tuple[float, float]:
    """Return the median of `patch` outside a box, and the signed typical contrast of the body inside it."""
    surroundings, inside = np.sort(patch[~is_inside]), np.sort(patch[is_inside])
    background = float(surroundings[len(surroundings) // 2])
    coolest, cool, warm, warmest = (inside[(len(inside) * _BODY_QUANTILES).astype(int)] - background).tolist()
    warm_contrast, cool_contrast = max(warm, 0.6 * warmest, MIN_BODY_CONTRAST), min(cool, 0.6 * coolest)
    is_on_hotter_ground = -cool_contrast > 2 * warm_contrast
    return background, cool_contrast if is_on_hotter_ground else warm_contrast


def _get_soft_interval(centre: float, length: float, margin_px: float, axis_length: int) -> tuple[slice, Array]:
    """Return the pixels of an interval plus its margins, and weights that fall from 1 to 0 across the margins."""
    reach_px = length / 2 + margin_px
    start, stop = (min(max(round(edge), 0), axis_length) for edge in (centre - reach_px, centre + reach_px + 1))
    distances_px = np.abs(np.arange(start, stop, dtype=np.float32) - np.float32(centre))
    return slice(start, stop), np.minimum(np.maximum(reach_px - distances_px, 0) / np.float32(margin_px), 1)
