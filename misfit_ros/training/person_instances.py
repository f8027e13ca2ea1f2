"""Person instances for training fusion models without labels: detector pseudo-labels and synthetic people."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.detection import get_score_threshold
from misfit_ros.detection.decoding import DetectorRunner
from misfit_ros.detection.multiscale import detect_multiscale
from misfit_ros.frames import Array, get_image_size
from misfit_ros.imaging.silhouettes import segment_silhouette
from misfit_ros.training.augmentation import sample_log_uniform
from misfit_ros.training.detection.backgrounds import generate_smooth_noise
from misfit_ros.training.detection.synthetic_people import render_articulated_person, render_compact_person

MIN_PSEUDO_LABEL_SCORE = 0.66
MIN_AREA_PX, MIN_THERMAL_CONTRAST = 20, 20
MARGIN_PX = 4


@dataclass(frozen=True, eq=False)
class PersonInstance:
    """A person cropped for copy-paste augmentation, as float32 images of equal size that include a margin."""

    alpha: Array
    """The fraction of each pixel that the person covers, 0 to 1."""
    contrast: Array
    """Thermal intensity above the background, normalised so that the person's maximum is 1."""
    colours: Array | None = None
    """The RGB crop of a real person from the visible image, 0 to 255. None for a synthetic person."""


def segment_people(run_detector: DetectorRunner, grey: Array) -> Array:
    """Return a uint8 mask that is 255 on the silhouettes of detections that score at least MIN_PSEUDO_LABEL_SCORE.

    `grey` is a uint8 white-hot thermal image.
    """
    detections = detect_multiscale(run_detector, grey, get_score_threshold(0.5), MIN_PSEUDO_LABEL_SCORE)
    person_mask = np.zeros_like(grey)
    for centre, size in zip(detections.centres, detections.sizes, strict=True):
        window, silhouette = segment_silhouette(grey, centre, size)
        person_mask[window] |= 255 * silhouette
    return person_mask


def split_person_mask(person_mask: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """Yield a (window, alpha) pair for each connected component of `person_mask` of at least MIN_AREA_PX.

    The window is the component's (rows, columns) slices with a margin, and alpha is its float32 mask in that window.
    """
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats((person_mask > 127).view(np.uint8))
    for index in range(1, label_count):
        left, top, width, height, area = stats[index]
        if area >= MIN_AREA_PX:
            rows, columns = (slice(max(a - MARGIN_PX, 0), a + b + MARGIN_PX) for a, b in ((top, height), (left, width)))
            yield (rows, columns), (labels[rows, columns] == index).astype(np.float32)


def compute_thermal_contrast(thermal: Array, alpha: Array) -> Array:
    """Compute a person's contrast in grey levels: `thermal` minus the median background, and 0 off the person.

    `alpha` is the person's mask, which is dilated by one pixel. Negative contrast is clipped to 0.
    """
    dilated_alpha = cv2.dilate(alpha, np.ones((3, 3)))
    return (thermal - np.float32(np.median(thermal[dilated_alpha == 0]) if (dilated_alpha == 0).any() else 0)).clip(
        0
    ) * dilated_alpha


def extract_instances(frame: Array) -> Iterator[PersonInstance]:
    """Yield the people in a cached frame's person mask whose peak contrast reaches MIN_THERMAL_CONTRAST."""
    for window, alpha in split_person_mask(frame[..., 4]):
        contrast = compute_thermal_contrast(frame[window][..., 3].astype(np.float32), alpha)
        if contrast.max() >= MIN_THERMAL_CONTRAST:
            yield PersonInstance(
                cv2.blur(alpha, (3, 3)), contrast / contrast.max(), frame[window][..., :3].astype(np.float32)
            )


def sample_instance(rng: Generator, real_instances: list[PersonInstance], max_length_px: int) -> PersonInstance:
    """Return a randomly scaled, rotated and mirrored item of `real_instances`, or render a synthetic person.

    Most are 8 to 45 px long, as seen from the air. The others are close-ups, limited to about `max_length_px`.
    """
    length_px = min(
        sample_log_uniform(rng, 8, 45) if rng.random() < 0.7 else sample_log_uniform(rng, 35, 170), max_length_px
    )
    if real_instances and rng.random() < 0.45:
        instance = real_instances[rng.integers(len(real_instances))]
        scale = min((length_px + MARGIN_PX) / max(instance.alpha.shape), 1.6)
        size = [max(round(scale * length), 4) for length in get_image_size(instance.alpha)]
        quarter_turns, flip_step = int(rng.integers(4)) * (length_px < 45), rng.choice([-1, 1])
        resized = (cv2.resize(layer, size, interpolation=cv2.INTER_AREA) for layer in vars(instance).values())
        return PersonInstance(*(np.rot90(layer, quarter_turns)[:, ::flip_step].copy() for layer in resized))
    render_person = render_compact_person if length_px < 45 and rng.random() < 0.4 else render_articulated_person
    sprite = render_person(rng, length_px)
    sprite = cv2.GaussianBlur(
        cv2.copyMakeBorder(sprite, 2, 2, 2, 2, cv2.BORDER_CONSTANT), (5, 5), rng.uniform(0.4, 1.3)
    )
    return PersonInstance(sprite[..., 0].copy(), sprite[..., 1] / max(sprite[..., 1].max(), 0.05))


def generate_clothing_colours(rng: Generator, instance: PersonInstance, ambient_level: float) -> Array:
    """Generate an RGB texture of the instance's size: its real colours, or a random coat and trousers.

    The brightness is matched to `ambient_level`, the mean visible level (0 to 255) around the paste position.
    """
    if instance.colours is not None and rng.random() < 0.7:
        return instance.colours * np.float32(rng.uniform(0.7, 1.3) * (ambient_level / 110) ** 0.5)
    reflectances = np.exp(
        rng.normal(-0.4, 0.75, (2, 1)) + rng.choice([0.06, 0.25, 0.6], (2, 1)) * rng.normal(size=(2, 3))
    )
    coat_rgb, trousers_rgb = (ambient_level * reflectances).astype(np.float32)
    size = get_image_size(instance.alpha)
    vertical_ramp = np.linspace(-6, 6, size[1], dtype=np.float32)[:, None]
    trousers_weight = (vertical_ramp + generate_smooth_noise(rng, size, 3)).clip(0, 1)[..., None]
    return (coat_rgb + trousers_weight * (trousers_rgb - coat_rgb)) * (
        1 + np.float32(rng.uniform(0, 0.3)) * generate_smooth_noise(rng, size, 7)[..., None]
    )
