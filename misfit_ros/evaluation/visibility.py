"""Metrics of person visibility in a fused image: retention of synthetic thermal targets, and false colour."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.frames import Array, get_image_size
from misfit_ros.preprocessing.aligned_pair import AlignedPair

TARGET_CONTRAST_LEVELS = 80
"""Peak intensity that a small Gaussian target adds to the uint8 thermal image."""
TARGET_FWHM_PX = 3.5
"""Full width at half maximum of a small target in thermal pixels, matching a person at about 80 m."""
TARGET_RADIUS_PX = 5
TARGET_SPACING_PX = 64
BACKGROUND_RADIUS_PX = 15
MIN_VISIBLE_DELTA_E = 10.0
"""Smallest CIELAB distance that counts as a visible change."""
NOISE_SIGMA_LEVELS = 3
SILHOUETTE_CONTRAST_LEVELS, SILHOUETTE_SPACING_PX, MAX_SHADE_LEVEL = 120, 100, 90

_SILHOUETTE_SEGMENTS = ((0, -11), (0, -10), 5), ((0, -5), (0, 1), 7), ((-2, 2), (-3, 11), 3), ((2, 2), (4, 11), 3)
"""Head, torso and legs of a synthetic person as (start, end, thickness), in thermal pixels from its centre."""
_TARGET_PROFILE = 0.5 ** ((2 * np.arange(-TARGET_RADIUS_PX, TARGET_RADIUS_PX + 1) / TARGET_FWHM_PX) ** 2)
_TARGET_PATCH = (TARGET_CONTRAST_LEVELS * np.outer(_TARGET_PROFILE, _TARGET_PROFILE)).astype(np.uint8)


def compute_target_retention_percent(
    prepared: AlignedPair, fused: Array, fuse: Callable[[Array], Array], seed: int
) -> float:
    """Add small Gaussian targets to the thermal image, and return the percentage that are visible after fusion.

    `fuse` maps a uint8 thermal image to a fused image, and `fused` is its output for the unmodified one. A target is
    visible if its central 3 x 3 pixels change by MIN_VISIBLE_DELTA_E more than the median of its surroundings. `seed`
    selects the positions. Returns NaN if no target fits.
    """
    augmented, centres = _insert_targets(prepared.thermal_grey, np.random.default_rng(seed))
    if not len(centres):
        return float("nan")
    positions, offset_positions = (
        prepared.alignment.to_visible(centres + np.array([offset_px, 0])) for offset_px in (0, BACKGROUND_RADIUS_PX)
    )
    radius_px = max(round(np.linalg.norm(offset_positions - positions, axis=1).mean()), BACKGROUND_RADIUS_PX)
    positions = np.rint(positions).astype(int)
    positions = positions[
        ((positions >= radius_px) & (positions < np.subtract(get_image_size(fused), radius_px))).all(axis=1)
    ]
    if not len(positions):
        return float("nan")
    augmented_fused, visible_count = fuse(augmented), 0
    for position in positions:
        before, after = (convert_to_lab(_get_window(image, position, radius_px)) for image in (fused, augmented_fused))
        delta_e = np.linalg.norm(after - before, axis=2)
        visible_count += (
            _get_window(delta_e, (radius_px, radius_px), 1).mean() - np.median(delta_e) >= MIN_VISIBLE_DELTA_E
        )
    return 100 * float(visible_count) / len(positions)


@dataclass(frozen=True)
class HiddenPeople:
    """Synthetic people that are drawn into the thermal image alone."""

    thermal_grey: Array
    """The thermal image with the people."""
    thermal_contrast: Array
    """The intensity that they add, on the visible grid."""
    labels: Array
    """On the visible grid, the number of the person at each pixel, from 1; 0 elsewhere."""

    def compute_retention_percents(self, fused: Array, augmented_fused: Array) -> Array:
        """Return the percentage of each person's thermal contrast that they add to the fused image, capped at 100."""
        before, after = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(float) for image in (fused, augmented_fused))
        return 100 * (self._compute_means(after - before) / self._compute_means(self.thermal_contrast)).clip(max=1)

    def compute_attended_percent(self, thermal_attention: Array) -> float:
        """Return the percentage of people on whom the mean of `thermal_attention` is in that map's top tenth."""
        attention = cv2.resize(thermal_attention, get_image_size(self.labels))
        return 100 * float(np.mean(self._compute_means(attention) > np.percentile(attention, 90)))

    def _compute_means(self, image: Array) -> Array:
        person_mask = self.labels > 0
        indices = self.labels[person_mask].astype(int) - 1
        return np.bincount(indices, image[person_mask]) / np.bincount(indices)


def insert_hidden_people(prepared: AlignedPair) -> HiddenPeople | None:
    """Draw silhouettes into thermal where both images are darker than MAX_SHADE_LEVEL; None if that is nowhere."""
    grey, size = prepared.thermal_grey, get_image_size(prepared.visible)
    luma, silhouettes = cv2.cvtColor(prepared.visible, cv2.COLOR_RGB2GRAY), np.zeros_like(grey)
    for cell in np.ndindex(*(length // SILHOUETTE_SPACING_PX for length in get_image_size(grey))):
        centre = SILHOUETTE_SPACING_PX * np.array(cell) + SILHOUETTE_SPACING_PX // 2
        position = np.rint(np.nan_to_num(prepared.alignment.to_visible(centre)[0])).astype(int)
        is_inside = (position >= BACKGROUND_RADIUS_PX).all() and (
            position < np.subtract(size, BACKGROUND_RADIUS_PX)
        ).all()
        if (
            is_inside
            and max(
                _get_window(luma, position, BACKGROUND_RADIUS_PX).mean(),
                _get_window(grey, centre, BACKGROUND_RADIUS_PX).mean(),
            )
            < MAX_SHADE_LEVEL
        ):
            for start, end, thickness in _SILHOUETTE_SEGMENTS:
                cv2.line(
                    silhouettes,
                    (centre + start).tolist(),
                    (centre + end).tolist(),
                    (SILHOUETTE_CONTRAST_LEVELS,),
                    thickness,
                )
    silhouettes = cv2.GaussianBlur(silhouettes, (0, 0), 1)
    augmented = cv2.add(grey, silhouettes)
    thermal_contrast = prepared.mesh.warp_image(augmented - grey, size)
    label_count, labels = cv2.connectedComponents((thermal_contrast > 0.6 * SILHOUETTE_CONTRAST_LEVELS).view(np.uint8))
    return HiddenPeople(augmented, thermal_contrast, labels) if label_count > 1 else None


def compute_hidden_contrast_percent(prepared: AlignedPair, fused: Array, fuse: Callable[[Array], Array]) -> float:
    """Return the median percentage of the contrast of `insert_hidden_people` that fusion retains, or NaN without any.

    `fuse` maps a uint8 thermal image to a fused image, and `fused` is its output for the unmodified one.
    """
    if not (people := insert_hidden_people(prepared)):
        return float("nan")
    return float(np.median(people.compute_retention_percents(fused, fuse(people.thermal_grey))))


def compute_noise_speck_percent(
    prepared: AlignedPair, fused: Array, fuse: Callable[[Array], Array], seed: int
) -> float:
    """Return the percentage of pixels of `fused` that change visibly when thermal gets noise of NOISE_SIGMA_LEVELS."""
    noise = np.random.default_rng(seed).normal(0, NOISE_SIGMA_LEVELS, prepared.thermal_grey.shape)
    noisy_fused = fuse(np.rint(prepared.thermal_grey + noise).clip(0, 255).astype(np.uint8))
    return 100 * float(
        np.mean(np.linalg.norm(_compute_lab_difference(fused, noisy_fused), axis=2) >= MIN_VISIBLE_DELTA_E)
    )


def compute_false_colour_percent(visible: Array, fused: Array) -> float:
    """Return the percentage of pixels whose CIELAB (a, b) changes by MIN_VISIBLE_DELTA_E or more."""
    chroma_difference = _compute_lab_difference(visible, fused)[..., 1:]
    return 100 * float(np.mean(np.linalg.norm(chroma_difference, axis=2) >= MIN_VISIBLE_DELTA_E))


def _compute_lab_difference(image: Array, other: Array) -> Array:
    """Return the CIELAB difference of two RGB images, subsampled to at most 1,000 pixels a side."""
    stride = -(-max(get_image_size(image)) // 1000)
    return convert_to_lab(other[::stride, ::stride]) - convert_to_lab(image[::stride, ::stride])


def _insert_targets(grey: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Add one Gaussian target at a random position in each grid cell, unless it could saturate the image there.

    Returns the modified copy of `grey` and the N x 2 target centres.
    """
    augmented, centres = grey.copy(), []
    for cell in np.ndindex(*(length // TARGET_SPACING_PX for length in get_image_size(grey))):
        centre = TARGET_SPACING_PX * np.array(cell) + rng.integers(
            BACKGROUND_RADIUS_PX, TARGET_SPACING_PX - BACKGROUND_RADIUS_PX, 2
        )
        window = _get_window(augmented, centre, TARGET_RADIUS_PX)
        if window.max() <= 255 - TARGET_CONTRAST_LEVELS:
            window += _TARGET_PATCH
            centres.append(centre)
    return augmented, np.array(centres, float).reshape(-1, 2)


def _get_window(image: Array, centre: Array | tuple[int, int], radius: int) -> Array:
    """Return a view of the square of side 2 * `radius` + 1 around the (x, y) `centre` of `image`."""
    x, y = centre
    return image[y - radius : y + radius + 1, x - radius : x + radius + 1]


def convert_to_lab(rgb: Array) -> Array:
    """Convert an RGB uint8 image to float32 CIELAB, with L from 0 to 100."""
    return cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
