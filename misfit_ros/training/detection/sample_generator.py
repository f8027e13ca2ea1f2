"""Generation of unlimited detector training samples from a small labelled dataset.

Augmentation varies the scale, the background, the people and the camera.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.datasets.labels import IMAGE_CACHE_SIZE, AnnotatedImage, LabelledImage
from misfit_ros.frames import Array, Camera, get_image_size
from misfit_ros.recordings.photos.image_file import ImageFile
from misfit_ros.training.detection.backgrounds import (
    add_adjacent_vehicle,
    add_boulders_and_logs,
    add_stones,
    add_sun_flecks,
    render_background,
)
from misfit_ros.training.detection.camera_simulation import draw_osd, simulate_camera
from misfit_ros.training.detection.copy_paste import CopyPasteAugmenter
from misfit_ros.training.detection.hard_negatives import HardNegativeMiner
from misfit_ros.training.detection.instance_crops import extract_instance_crops

SAMPLE_SIDE_PX = 160
MAX_POSITIVE_SIZE_PX = 115
"""Maximum box side of a positive. Larger people are ignored, since a coarser pyramid level detects them."""
MAX_IGNORED_SIZE_PX = 150
"""Box side from which a person is labelled as background, so that their head and hands are not detected as people."""
MIN_VISIBLE_FRACTION = 0.4
"""Minimum fraction of a person's box that must lie inside the crop. People with less become ignore boxes."""
HARD_NEGATIVE_PROBABILITY = 0.8
"""Probability that a crop that is not anchored on a person is anchored on a mined false positive."""
_NO_BOXES = np.empty((0, 4))


class SampleGenerator:
    """Generates augmented detector samples from crops of labelled images and from synthetic backgrounds.

    `synthetic_fraction` is the probability of a synthetic background. `hard_negative_miner`, if given, biases the crops
    towards an existing detector's false positives.
    """

    def __init__(
        self,
        datasets: Sequence[Sequence[LabelledImage]],
        hard_negative_miner: HardNegativeMiner | None,
        synthetic_fraction: float,
    ) -> None:
        self._hard_negative_miner = hard_negative_miner
        self._datasets, self._synthetic_fraction = datasets, synthetic_fraction
        images = [image for images in datasets for image in images]
        self._positive_datasets = [[image for image in images if len(image.load().person_boxes)] for images in datasets]
        self._negative_pairs = [image for image in images if image.visible_path and not len(image.load().person_boxes)]
        instance_crops = [sprite for image in images for sprite in extract_instance_crops(image.load())]
        self._copy_paste = CopyPasteAugmenter(instance_crops)

    def generate_sample(self, rng: Generator) -> AnnotatedImage:
        """Generate one uint8 image of SAMPLE_SIDE_PX x SAMPLE_SIDE_PX with its labels."""
        source_selector, use_real_image = rng.random(), rng.random() >= self._synthetic_fraction
        if not use_real_image:
            sample = AnnotatedImage(render_background(rng, SAMPLE_SIDE_PX), _NO_BOXES, _NO_BOXES)
        elif source_selector < 0.42 and any(self._positive_datasets):
            sample = _crop_with_random_affine(
                rng, _load_random_image(rng, self._positive_datasets), self._hard_negative_miner, on_person=True
            )
        elif source_selector < 0.8 or not self._negative_pairs:
            sample = _crop_with_random_affine(rng, _load_random_image(rng, self._datasets), self._hard_negative_miner)
        else:
            image = self._negative_pairs[rng.integers(len(self._negative_pairs))]
            sample = _crop_with_random_affine(
                rng,
                image.load() if rng.random() < 0.55 else _load_visible_as_thermal(image.visible_path),
                self._hard_negative_miner,
            )
        grey, person_boxes = sample.grey, sample.person_boxes
        if grey.mean() < 60 and rng.random() < 0.6:  # most cameras render cold backgrounds brighter than this
            grey = 255 * cv2.pow(grey.clip(0) / 255, rng.uniform(0.4, 1))
        is_empty = not len(person_boxes) + len(sample.ignore_boxes)
        if is_empty:
            for add_distractors, probability in (
                (add_boulders_and_logs, 0.3),
                (add_stones, 0.25),
                (add_sun_flecks, 0.25),
            ):
                if rng.random() < (probability / 1.5 if use_real_image else 1.5 * probability):
                    add_distractors(rng, grey)
        if rng.random() < (0.55 if is_empty else 0.08):
            person_boxes = self._copy_paste.paste_people(rng, grey, person_boxes)
        if len(person_boxes) and rng.random() < 0.08:
            add_adjacent_vehicle(rng, grey, person_boxes)
        camera_image = simulate_camera(rng, grey)
        black_hot = rng.random() < 0.08
        camera_image = ~camera_image if black_hot else camera_image
        if rng.random() < 0.12:
            draw_osd(rng, camera_image, person_boxes)
        return AnnotatedImage(camera_image, person_boxes, sample.ignore_boxes, black_hot)


def _load_random_image(rng: Generator, datasets: Sequence[Sequence[LabelledImage]]) -> AnnotatedImage:
    """Load a random image, weighting each dataset by its size to the power of 0.7."""
    weights = np.array([len(images) for images in datasets]) ** 0.7  # oversample small datasets for diversity
    images = datasets[rng.choice(len(datasets), p=weights / weights.sum())]
    return images[int(rng.integers(len(images)))].load()


def generate_synthetic_sample(rng: Generator) -> AnnotatedImage:
    """Generate a sample of synthetic people on a synthetic background.

    It is independent of the training images, so recall on such samples measures forgetting during fine-tuning.
    """
    grey = render_background(rng, SAMPLE_SIDE_PX)
    person_boxes = CopyPasteAugmenter([]).paste_people(rng, grey, _NO_BOXES)
    return AnnotatedImage(simulate_camera(rng, grey), person_boxes, _NO_BOXES)


@lru_cache(maxsize=IMAGE_CACHE_SIZE // 4)
def _load_visible_as_thermal(path: Path) -> AnnotatedImage:
    """Load a visible image without people as a pseudo-thermal negative, since sunlit surfaces are bright and warm."""
    luma = cv2.cvtColor(ImageFile(path, Camera.VISIBLE)(), cv2.COLOR_RGB2GRAY)
    resized = cv2.resize(luma, (800, 800 * len(luma) // luma.shape[1]), interpolation=cv2.INTER_AREA)
    return AnnotatedImage(cv2.GaussianBlur(cv2.convertScaleAbs(resized, alpha=0.8), (0, 0), 1), _NO_BOXES, _NO_BOXES)


def _crop_with_random_affine(
    rng: Generator, sample: AnnotatedImage, hard_negative_miner: HardNegativeMiner | None, on_person: bool = False
) -> AnnotatedImage:
    """Crop a randomly scaled, rotated and mirrored float32 square from `sample`, and transform its boxes to match.

    The crop is anchored on a labelled person if `on_person` is set, and otherwise on a mined false positive or a random
    position. People who become too small, too large or too truncated are removed from the positives.
    """
    scale = math.exp(np.clip(rng.normal(0.05, 0.35) if on_person else rng.normal(-0.2, 0.45), -1.2, 0.8))
    size = np.array(get_image_size(sample.grey))
    if on_person and len(sample.person_boxes):
        person = sample.person_boxes[rng.integers(len(sample.person_boxes))]
        if (length_px := person[2:].max()) > 45:
            scale = min(math.exp(rng.uniform(math.log(14), math.log(1.7 * MAX_IGNORED_SIZE_PX))) / length_px, 1.5)
        centre = person[:2] + rng.uniform(-0.47, 0.47, 2) * SAMPLE_SIDE_PX / scale
    elif (
        hard_negative_miner
        and rng.random() < HARD_NEGATIVE_PROBABILITY
        and len(negatives := hard_negative_miner(sample))
    ):
        centre = negatives[rng.integers(len(negatives))] + rng.uniform(-0.35, 0.35, 2) * SAMPLE_SIDE_PX / scale
    else:
        centre = rng.uniform(0, size)
    margin = np.minimum(0.42 * SAMPLE_SIDE_PX / scale, size / 2)
    angle = rng.normal(0, 0.08) if rng.random() < (0.82 if on_person else 0.5) else rng.uniform(-math.pi, math.pi)
    flip_and_stretch = np.diag([rng.choice([-1, 1]), 1] * np.exp(rng.normal(0, 0.08, 2)))
    linear = (
        scale * np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]) @ flip_and_stretch
    )
    shift = (SAMPLE_SIDE_PX - 1) / 2 - linear @ centre.clip(margin, size - margin)
    source = cv2.blur(sample.grey, (3, 3)) if scale < 0.5 else sample.grey
    grey = cv2.warpAffine(
        source, np.column_stack([linear, shift]), (SAMPLE_SIDE_PX, SAMPLE_SIDE_PX), borderMode=cv2.BORDER_REFLECT_101
    ).astype(np.float32)

    def transform_boxes(boxes: Array) -> Array:
        # The border mode reflects the image, so each box also has eight mirrored copies.
        centre_x, centre_y = boxes[:, 0], boxes[:, 1]
        reflected_centres = [
            (x, y)
            for x in (centre_x, -centre_x, 2 * size[0] - 2 - centre_x)
            for y in (centre_y, -centre_y, 2 * size[1] - 2 - centre_y)
        ]
        centres = np.concatenate(reflected_centres, axis=1).T @ linear.T + shift
        sizes = np.tile(np.sqrt(boxes[:, 2:] ** 2 @ linear.T**2), (9, 1))
        intersects_crop = (np.abs(centres - SAMPLE_SIDE_PX / 2) < (SAMPLE_SIDE_PX + sizes) / 2).all(axis=1)
        return np.hstack([centres, sizes])[intersects_crop]

    person_boxes = transform_boxes(sample.person_boxes)
    is_positive = (person_boxes[:, 2:].max(axis=1) <= MAX_POSITIVE_SIZE_PX) & (person_boxes[:, 2:].max(axis=1) >= 5)
    top_left, bottom_right = (
        (person_boxes[:, :2] + side * person_boxes[:, 2:] / 2).clip(-0.5, SAMPLE_SIDE_PX - 0.5) for side in (-1, 1)
    )
    is_positive &= (bottom_right - top_left).prod(axis=1) > MIN_VISIBLE_FRACTION * person_boxes[:, 2:].prod(axis=1)
    ignore_boxes = person_boxes[~is_positive & (person_boxes[:, 2:].max(axis=1) < MAX_IGNORED_SIZE_PX)]
    return AnnotatedImage(
        grey,
        np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])[is_positive],
        np.vstack([transform_boxes(sample.ignore_boxes), ignore_boxes]),
    )
