"""Extraction and augmentation of real person crops from labelled images, for copy-paste augmentation."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.datasets.labels import AnnotatedImage
from misfit_ros.frames import Array, get_image_size
from misfit_ros.training.detection.backgrounds import generate_smooth_noise

MIN_CONTRAST = 45
"""Minimum peak contrast with the background, in grey levels, for a person to be extracted."""
MAX_CLUTTER_RATIO = 0.33
"""Maximum intensity spread of the background around a person, as a fraction of the person's peak contrast."""
MAX_LENGTH_PX = 128


def extract_instance_crops(sample: AnnotatedImage) -> Iterator[Array]:
    """Yield a sprite for each labelled person who overlaps no other and has a uniform background.

    A sprite is H x W x 2 float32 (alpha, and alpha times relative contrast) and covers the person's whole box,
    downsampled to at most MAX_LENGTH_PX.
    """
    all_boxes = sample.person_boxes
    for box in sample.person_boxes:
        overlaps_another = (np.abs(all_boxes[:, :2] - box[:2]) < 0.4 * (all_boxes[:, 2:] + box[2:])).all(
            axis=1
        ).sum() > 1
        left, top, right, bottom = np.rint(np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2] + 0.5).astype(int)
        if (
            overlaps_another
            or min(left, top) < 2
            or right + 2 > sample.grey.shape[1]
            or bottom + 2 > sample.grey.shape[0]
        ):
            continue
        patch = sample.grey[top - 2 : bottom + 2, left - 2 : right + 2].astype(np.float32)
        border = np.concatenate([patch[:2], patch[-2:], patch[:, :2], patch[:, -2:]], axis=None)
        low, background, high = np.percentile(border, (10, 50, 85))
        contrast = patch[2:-2, 2:-2] - background
        if min(contrast.shape) < 4 or (peak := np.percentile(contrast, 98)) < MIN_CONTRAST:
            continue
        if high - low > MAX_CLUTTER_RATIO * peak:
            continue
        alpha = ((contrast - (high - background)) / (peak * (0.06 if max(contrast.shape) > 45 else 0.3))).clip(0, 1)
        kernel_px = max(max(contrast.shape) // 16, 1) | 1  # closing fills the holes that cold clothing leaves
        alpha = cv2.morphologyEx(alpha, cv2.MORPH_CLOSE, np.ones((kernel_px, kernel_px))).astype(np.float32)
        sprite = np.dstack([alpha, alpha * (contrast / peak).clip(0, 1.1)]).astype(np.float32)
        yield _resize_sprite(sprite, min(MAX_LENGTH_PX, max(contrast.shape)))


def augment_instance_crop(rng: Generator, sprite: Array, length_px: float) -> Array:
    """Resize `sprite` to about `length_px`, with random mirroring, rotation, truncation and foliage occlusion."""
    sprite = sprite[:, :: rng.choice([-1, 1])]
    if len(sprite) > 30 and rng.random() < 0.2:
        sprite = sprite[: round(len(sprite) * rng.uniform(0.4, 0.75))]
    sprite = sprite.copy()
    if len(sprite) > 40:  # simulate thinner clothing, which has a higher thermal contrast
        sprite[..., 1] = sprite[..., 0] * sprite[..., 1] ** rng.uniform(0.2, 0.9)
    if rng.random() < 0.3:
        side_px = round(np.hypot(*sprite.shape[:2]))
        rotation = cv2.getRotationMatrix2D((sprite.shape[1] / 2, sprite.shape[0] / 2), rng.uniform(-180, 180), 1)
        rotation[:, 2] += (side_px - np.array(get_image_size(sprite))) / 2
        sprite = cv2.warpAffine(sprite, rotation, (side_px, side_px))
        left, top, width, height = cv2.boundingRect((sprite[..., 0] > 0.15).astype(np.uint8))
        sprite = sprite[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
    sprite = _resize_sprite(sprite, length_px, np.exp(rng.normal(0, 0.15)))
    if length_px > 14 and rng.random() < 0.2:
        visibility = np.clip(3 * (generate_smooth_noise(rng, get_image_size(sprite), 8) + rng.uniform(0.3, 1)), 0, 1)
        sprite = sprite * visibility[..., None]
    return sprite


def _resize_sprite(sprite: Array, length_px: float, width_scale: float = 1.0) -> Array:
    """Stretch `sprite` horizontally by `width_scale` and resize it so that its longer side is `length_px`."""
    size = np.array(get_image_size(sprite)) * (width_scale, 1)
    width, height = np.rint(size * length_px / size.max()).clip(2).astype(int).tolist()
    return cv2.resize(
        sprite, (width, height), interpolation=cv2.INTER_AREA if height < len(sprite) else cv2.INTER_LINEAR
    )
