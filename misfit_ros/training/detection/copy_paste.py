"""Copy-paste augmentation: pastes people singly or in crowds, warmer or cooler than the background."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array, get_image_size
from misfit_ros.training.detection.backgrounds import add_hot_object
from misfit_ros.training.detection.instance_crops import augment_instance_crop
from misfit_ros.training.detection.synthetic_people import render_articulated_person, render_compact_person

MIN_LARGE_CROP_PX = 40
"""Minimum length of a crop that may be pasted at a large size. Shorter, aerial crops lack the detail to upsample."""
HOT_BACKGROUND_LEVEL = 150
"""Median background grey level above which a pasted person may be cooler than the background."""


class CopyPasteAugmenter:
    """Pastes real person sprites from `instance_crops`, which may be empty, and synthetic ones into thermal images."""

    def __init__(self, instance_crops: Sequence[Array]) -> None:
        self._small_crops = [sprite for sprite in instance_crops if max(sprite.shape) < MIN_LARGE_CROP_PX]
        self._large_crops = [sprite for sprite in instance_crops if max(sprite.shape) >= MIN_LARGE_CROP_PX]

    def paste_people(self, rng: Generator, grey: Array, person_boxes: Array) -> Array:
        """Paste people of similar size into the square float32 image `grey` in place, sometimes next to a hot object.

        Returns `person_boxes` with the boxes of the pasted people appended.
        """
        max_background = rng.uniform(150, 255)
        # Simulate automatic gain control, which darkens the background when a warmer object enters the image.
        if (peak := grey.max()) > max_background and not len(person_boxes):
            grey *= max_background / peak
        is_close_up = rng.random() < 0.33
        length_px = rng.uniform(35, 105) if is_close_up else math.exp(np.clip(rng.normal(3.05, 0.5), 1.5, 3.9))
        is_crowd = length_px < 30 and rng.random() < 0.07
        if not len(person_boxes) and rng.random() < 0.15:
            centre = add_hot_object(rng, grey, length_px)
        else:
            centre = rng.uniform(0, len(grey), 2)
        spacing_px, origin, is_group = length_px * rng.uniform(0.8, 2), centre, rng.random() < 0.45
        sprite, relative_contrast = self._sample_sprite(rng, length_px), rng.random()
        for index in range(rng.integers(8, 36) if is_crowd else rng.integers(1, 5)):
            if is_crowd:
                centre = origin + spacing_px * (np.subtract(divmod(index, 6), 2) + rng.normal(0, 0.13, 2))
            if index and (not is_crowd or rng.random() < 0.2):
                sprite, relative_contrast = (
                    self._sample_sprite(rng, length_px),
                    np.clip(relative_contrast + rng.normal(0, 0.2), 0, 1),
                )
            person_boxes = _paste_sprite(rng, grey, person_boxes, sprite, centre, relative_contrast)
            neighbour_offset = (
                rng.choice([-1, 1]) * sprite.shape[1] * rng.uniform(0.55, 1.4),
                rng.normal(0, 0.3 * length_px),
            )
            centre = centre + neighbour_offset if is_group else rng.uniform(0, len(grey), 2)
        return person_boxes

    def _sample_sprite(self, rng: Generator, length_px: float) -> Array:
        """Return an augmented real crop or a synthetic person, about `length_px` long."""
        length_px *= rng.uniform(0.8, 1.15)
        crops = self._small_crops if length_px < 45 and rng.random() < 0.65 else self._large_crops
        if crops and rng.random() < 0.36:
            return augment_instance_crop(rng, crops[rng.integers(len(crops))], length_px)
        margin_px = int(rng.integers(1, 3))  # labelled boxes usually include a small margin
        render_person = (
            render_compact_person if 8 < length_px < 65 and rng.random() < 0.55 else render_articulated_person
        )
        return np.pad(render_person(rng, length_px), ((margin_px, margin_px), (margin_px, margin_px), (0, 0)))


def _paste_sprite(
    rng: Generator, grey: Array, person_boxes: Array, sprite: Array, centre: Array, relative_contrast: float
) -> Array:
    """Blend `sprite` into `grey` at the (x, y) `centre`, and return `person_boxes` with its box appended.

    Nothing is pasted if the sprite would overlap another person or lack contrast with its surroundings.
    `relative_contrast`, 0 to 1, selects between the lowest distinguishable contrast and the highest.
    """
    if min(sprite.shape[:2]) >= 10:  # the image border may truncate up to half of the sprite
        size = np.array(get_image_size(sprite))
        leading_trim, trailing_trim = (
            np.rint(np.clip(size / 2 - edge_distance, 0, size / 2)).astype(int)
            for edge_distance in (centre, len(grey) - centre)
        )
        axis = int((leading_trim + trailing_trim).argmax())
        sprite = sprite.take(range(leading_trim[axis], size[axis] - trailing_trim[axis]), axis=1 - axis)
    size = np.array(get_image_size(sprite))
    left, top = (centre - size / 2).clip(0, len(grey) - size).astype(int)
    box = np.concatenate([(left, top) + (size - 1) / 2, size])
    if (np.abs(person_boxes[:, :2] - box[:2]) < 0.27 * (person_boxes[:, 2:] + box[2:])).all(axis=1).any():
        return person_boxes
    window = grey[top : top + size[1], left : left + size[0]]
    radius_px = 12 if rng.random() < 0.75 else 2
    neighbourhood = grey[
        max(top - radius_px, 0) : top + size[1] + radius_px, max(left - radius_px, 0) : left + size[0] + radius_px
    ]
    sorted_levels = np.sort(neighbourhood[::2, ::2], axis=None)
    low_level, median_level, high_level = sorted_levels[
        (len(sorted_levels) * np.array([0.05, 0.5, 0.93 if size.max() > 24 else 0.98])).astype(int)
    ]
    min_contrast = 24 + 170 / size.max()
    min_skin_level = high_level + min_contrast + 0.4 * (high_level - median_level)
    if median_level > HOT_BACKGROUND_LEVEL and high_level - low_level < 40 and size.max() > 13 and rng.random() < 0.15:
        skin_level = low_level - min_contrast - 20 - 60 * relative_contrast
    elif min_skin_level < 275:
        skin_level = min_skin_level + relative_contrast * max(20, 310 - min_skin_level)
    else:
        return person_boxes
    sprite = cv2.GaussianBlur(sprite, (3, 3), rng.uniform(0.3, 0.8))
    clothing_level = median_level + (high_level - median_level) * rng.uniform(0.3, 1)
    window += sprite[..., 0] * (clothing_level - window) + sprite[..., 1] * (skin_level - clothing_level)
    return np.vstack([person_boxes, box])
