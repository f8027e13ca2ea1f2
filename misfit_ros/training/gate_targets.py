"""Self-supervised training targets for the gate, which decides which thermal contrast reaches the fused image.

Recordings have no labels, so the targets come from copy-paste augmentation and from image statistics. The same
instances are pasted either into the thermal image alone or into both images, so the gate can distinguish the two cases
only by comparing the cameras.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array, get_image_size
from misfit_ros.fusion.emphasis import compute_compression
from misfit_ros.imaging.silhouettes import render_silhouettes
from misfit_ros.networks.constants import HIGHLIGHT_KNEE
from misfit_ros.training.augmentation import augment_thermal, augment_visible, sample_log_uniform
from misfit_ros.training.person_instances import (
    MIN_THERMAL_CONTRAST,
    PersonInstance,
    compute_thermal_contrast,
    generate_clothing_colours,
    sample_instance,
    split_person_mask,
)

Window = tuple[slice, slice]
CAMOUFLAGED_DELTA_E, CONSPICUOUS_DELTA_E = 4.0, 17.0
"""Thresholds on the CIELAB difference between a person and their surroundings in the visible image.

Up to the first, the person counts as thermal-only. Between the two, they keep their visible brightness and get a faint
tint. Above the second, they get no tint.
"""
DETECTED_DELTA_E_FACTOR = 1.3
"""Multiplier on a detected person's CIELAB difference, since their thermal silhouette includes some background."""
MAX_FAINT_TINT, MAX_TINT = 18.0, 50.0
"""Maximum required tint, in grey levels, for a visible person and for a thermal-only person."""
DARK_LEVEL, LIT_LEVEL = 35.0, 60.0
"""Local mean visible levels below which a region counts as dark, and above which it counts as fully lit."""
POINT_TARGET_CONTRAST_CURVE = (50, 100), (100, 0)
"""Interpolation points (visible levels, contrasts) for the maximum contrast required of a point target.

In sunlight a point target may be a warm stone, so it only has to be perceptible.
"""
VISIBLE_OFFSET_PX = 3
"""Twice the standard deviation of the offset between a pasted person's visible and thermal positions."""
DETECTION_PROBABILITY, MAX_FALSE_DETECTIONS = 0.55, 2
EMPHASIS_PROBABILITY = 0.85
"""The fraction of samples whose highlights are compressed, as they are unless `person_emphasis` is 0."""
CELL_PX = 8
"""Downsampling factor of the local brightness and detail statistics."""


@dataclass(frozen=True, eq=False)
class GateTargets:
    """The gate's training targets for one sample, as H x W float32 maps. The field order matches `FusionBatch`."""

    required_contrast: Array
    """Thermal contrast, in grey levels, that must be added to the fused image."""
    required_tint: Array
    """Strength of the orange tint, in grey levels, that each person's pixels require."""
    hidden_weights: Array
    """Loss weights that sum to 1 over each target that appears only in the thermal image."""
    visible_weights: Array
    """Loss weights that sum to 1 over each person who also appears in the visible image."""
    background_weights: Array
    """Loss weights, 0 to 1: the confidence that the visible image explains any thermal contrast. 0 on targets."""
    passthrough: Array
    """Target weight, 0 to 1, with which the unmodified visible image replaces the mix of both cameras."""
    neighbourhood_mask: Array
    """1 near any person or point target, where the fused image must not be darker than the visible image."""
    body_mask: Array
    """1 on every person and point target."""
    silhouettes: Array
    """The gate's input, 0 to 1: the silhouettes of a simulated detector, which misses people and reports ground."""


@dataclass(frozen=True, eq=False)
class _ThermalObject:
    """A detected person, pasted person or pasted point target. `alpha` and `contrast` cover its `window`."""

    window: Window
    alpha: Array
    contrast: Array
    visible_window: Window | None
    """The object's window in the visible image, or None if it appears only in the thermal image."""
    delta_e_factor: float = 1.0
    is_point_target: bool = False


def synthesize_sample(
    visible: Array, thermal_and_mask: Array, real_instances: list[PersonInstance], rng: Generator
) -> tuple[Array, Array, GateTargets]:
    """Augment a crop, paste people and point targets into it, and compute the gate's training targets.

    `visible` is H x W x 3 uint8, and `thermal_and_mask` is the H x W x 2 uint8 thermal image and person mask. Returns
    the augmented uint8 visible and thermal images and their `GateTargets`.
    """
    visible, thermal = visible.astype(np.float32), augment_thermal(thermal_and_mask[..., 0].astype(np.float32), rng)
    objects = [
        _ThermalObject(window, alpha, compute_thermal_contrast(thermal[window], alpha), window, DETECTED_DELTA_E_FACTOR)
        for window, alpha in split_person_mask(thermal_and_mask[..., 1])
    ]
    occupied_mask = thermal_and_mask[..., 1] > 0
    for _ in range(rng.integers(1, 6)):
        instance = sample_instance(rng, real_instances, len(thermal) - 16)
        if window := _reserve_random_window(rng, occupied_mask, instance.alpha):
            visible_window = _paste_into_visible(rng, visible, window, instance) if rng.random() < 0.42 else None
            objects.append(
                _ThermalObject(
                    window, instance.alpha, _paste_into_thermal(rng, thermal[window], instance), visible_window
                )
            )
    for _ in range(rng.integers(5)):
        profile = np.exp(
            -0.5 * ((np.arange(-5, 6) + rng.uniform(-0.5, 0.5, (2, 1))) / sample_log_uniform(rng, 1.1, 2.2)) ** 2
        )
        blob = np.outer(*profile).astype(np.float32)
        if window := _reserve_random_window(rng, occupied_mask, blob):
            contrast = np.minimum(rng.uniform(60, 110) * blob, 255 - thermal[window])
            thermal[window] += contrast
            objects.append(_ThermalObject(window, blob, contrast, None, is_point_target=True))
    visible = cv2.convertScaleAbs(augment_visible(visible.clip(0, 255), rng))
    grey = cv2.convertScaleAbs(thermal.clip(0, 255))
    if rng.random() < EMPHASIS_PROBABILITY:
        luma = cv2.cvtColor(visible, cv2.COLOR_RGB2GRAY)
        compression = compute_compression(cv2.mean(luma)[0])
        reduction = cv2.convertScaleAbs(cv2.subtract(luma, 255 * HIGHLIGHT_KNEE), alpha=compression)  # type: ignore[call-overload]
        visible = cv2.subtract(visible, cv2.merge([reduction] * 3))
    silhouettes = _simulate_detector(rng, grey, objects, occupied_mask)
    return visible, grey, _build_gate_targets(visible, grey, objects, silhouettes)


def _simulate_detector(rng: Generator, grey: Array, objects: list[_ThermalObject], occupied_mask: Array) -> Array:
    """Return the float32 silhouettes, 0 to 1, of noisy boxes on some of the people and on some warm ground."""
    boxes = []
    for target in objects:
        left, top, width, height = cv2.boundingRect((target.alpha > 0.3).view(np.uint8))
        if width and not target.is_point_target and rng.random() < DETECTION_PROBABILITY:
            x, y = target.window[1].start + left + (width - 1) / 2, target.window[0].start + top + (height - 1) / 2
            boxes.append((x, y, width + 3, height + 3, rng.uniform(0.2, 1.6)))
    for _ in range(rng.integers(MAX_FALSE_DETECTIONS + 1)):
        size_px = round(sample_log_uniform(rng, 8, 30))
        warmth = cv2.subtract(cv2.blur(grey, (size_px // 2,) * 2), cv2.blur(grey, (2 * size_px,) * 2))
        x, y = cv2.minMaxLoc(warmth * ~cv2.dilate(occupied_mask.view(np.uint8), np.ones((size_px,) * 2)).view(bool))[3]
        boxes.append((x, y, size_px, size_px, rng.uniform(0.1, 1.1) * rng.uniform(0.4, 1)))
    centres, sizes, strengths = np.hsplit(np.reshape(boxes, (-1, 5)).astype(float), [2, 4])
    centres += 0.05 * sizes * rng.normal(size=sizes.shape)
    sizes *= np.exp(rng.normal(0.05, 0.12, sizes.shape))
    return render_silhouettes(grey, centres, sizes, strengths[:, 0].clip(max=1)) / np.float32(255)


def _reserve_random_window(rng: Generator, occupied_mask: Array, alpha: Array) -> Window | None:
    """Pick a random window for `alpha` and mark it in `occupied_mask`. Returns None if it overlaps an object."""
    top, left = (int(rng.integers(max_offset + 1)) for max_offset in np.subtract(occupied_mask.shape, alpha.shape))
    window = np.s_[top : top + alpha.shape[0], left : left + alpha.shape[1]]
    if occupied_mask[window][alpha > 0.05].any():
        return None
    occupied_mask[window] |= alpha > 0.05
    return window


def _paste_into_visible(rng: Generator, visible: Array, window: Window, instance: PersonInstance) -> Window:
    """Blend `instance` into `visible` in place, at a small random offset from `window`. Returns the window used."""
    corner = np.array([window[0].start, window[1].start]) + np.rint(VISIBLE_OFFSET_PX / 2 * rng.normal(size=2))
    top, left = corner.clip(0, np.subtract(visible.shape[:2], instance.alpha.shape)).astype(int)
    visible_window = np.s_[top : top + instance.alpha.shape[0], left : left + instance.alpha.shape[1]]
    ambient_level = float(np.mean(cv2.mean(visible[_expand_window(visible_window, 16)])[:3])) + 10
    visible[visible_window] += (1.5 * instance.alpha).clip(0, 1)[..., None] * (
        generate_clothing_colours(rng, instance, ambient_level) - visible[visible_window]
    )
    return visible_window


def _paste_into_thermal(rng: Generator, thermal_patch: Array, instance: PersonInstance) -> Array:
    """Add `instance` to `thermal_patch` in place, and return the added contrast in grey levels.

    Some instances get an unsharp mask, to simulate the dark halo of a camera that sharpens its images.
    """
    original = thermal_patch.copy()
    if rng.random() < 0.6:  # the person occludes the background texture
        thermal_patch += instance.alpha * (np.median(thermal_patch) - thermal_patch)
    contrast = sample_log_uniform(rng, 45, 190) * instance.contrast
    if rng.random() < 0.35:
        contrast += rng.uniform(0.3, 1.2) * (contrast - cv2.GaussianBlur(contrast, (0, 0), rng.uniform(1, 2)))
    thermal_patch[:] = (thermal_patch + contrast).clip(0, 255)
    return (thermal_patch - np.maximum(original, np.median(original))).clip(0)


def _build_gate_targets(
    visible: Array, thermal: Array, objects: list[_ThermalObject], silhouettes: Array
) -> GateTargets:
    """Compute the `GateTargets` of an augmented uint8 image pair that contains `objects`.

    An object counts as thermal-only if it is absent from the visible image, in a dark region, or camouflaged.
    """
    luma = cv2.cvtColor(visible, cv2.COLOR_RGB2GRAY)
    grid_size = [length // CELL_PX for length in get_image_size(luma)]
    coarse_luma = cv2.resize(luma, grid_size, interpolation=cv2.INTER_AREA).astype(np.float32)
    illumination = _apply_linear_ramp(cv2.blur(coarse_luma, (13, 13)), DARK_LEVEL, LIT_LEVEL)
    visible_detail, thermal_detail = (
        cv2.blur(
            cv2.resize(_compute_morphological_gradient(image), grid_size, interpolation=cv2.INTER_AREA).astype(
                np.float32
            ),
            (5, 5),
        )
        for image in (luma, thermal)
    )
    visible_detail_ratio = cv2.blur(visible_detail, (5, 5)) / cv2.blur(visible_detail + thermal_detail + 1e-3, (5, 5))
    passthrough = _apply_linear_ramp(cv2.blur(coarse_luma, (5, 5)), DARK_LEVEL, LIT_LEVEL) * _apply_linear_ramp(
        visible_detail_ratio, 0.45, 0.6
    )
    background_weights: Array = 0.15 + 0.85 * illumination * _apply_linear_ramp(visible_detail, 3, 8)
    background_weights, passthrough, illumination = (
        cv2.resize(coarse_map, get_image_size(luma)) for coarse_map in (background_weights, passthrough, illumination)
    )
    required_contrast, required_tint, hidden_weights, visible_weights, neighbourhood_mask, object_mask = np.zeros(
        (6, *luma.shape), np.float32
    )
    for target in objects:
        window, alpha = target.window, target.alpha
        object_mask[window] = np.maximum(object_mask[window], alpha > 0.03)
        neighbourhood_mask[_expand_window(window, 10)] = 1
        core_mask = (target.contrast >= max(0.4 * target.contrast.max(), MIN_THERMAL_CONTRAST)) & (alpha > 0.3)
        if not core_mask.any():
            continue
        delta_e = 0.0
        if target.visible_window and illumination[window].mean() > 0.6:
            delta_e = target.delta_e_factor * _compute_delta_e(visible, target.visible_window, alpha > 0.5)
        if delta_e <= CAMOUFLAGED_DELTA_E:
            max_contrast = (
                np.interp(luma[window][core_mask].mean(), *POINT_TARGET_CONTRAST_CURVE)
                if target.is_point_target
                else 255
            )
            required_contrast[window] = np.maximum(
                required_contrast[window], np.minimum(target.contrast, max_contrast) * core_mask
            )
            required_tint[window] = np.maximum(
                required_tint[window],
                np.minimum(0.6 * target.contrast + 10, MAX_TINT) * core_mask * (not target.is_point_target),
            )
            hidden_weights[window] += core_mask / core_mask.sum()
        else:
            visible_weights[window] += core_mask / core_mask.sum()
            required_tint[window] = np.maximum(
                required_tint[window], np.clip(2.2 * (CONSPICUOUS_DELTA_E - delta_e), 0, MAX_FAINT_TINT) * core_mask
            )
            passthrough[_expand_window(window, 8)] = 1
    return GateTargets(
        required_contrast,
        required_tint,
        hidden_weights,
        visible_weights,
        background_weights * (1 - cv2.dilate(object_mask, np.ones((5, 5)))),
        passthrough,
        neighbourhood_mask,
        object_mask,
        silhouettes,
    )


def _compute_delta_e(visible: Array, window: Window, person_mask: Array) -> float:
    """Compute the CIELAB distance between the mean colours of a person and of their surroundings in `visible`."""
    outer_window = _expand_window(window, 8)
    lab = cv2.cvtColor(visible[outer_window] / np.float32(255), cv2.COLOR_RGB2Lab)
    mask = np.zeros(lab.shape[:2], np.uint8)
    top, left = window[0].start - outer_window[0].start, window[1].start - outer_window[1].start
    mask[top : top + person_mask.shape[0], left : left + person_mask.shape[1]] = person_mask
    return float(np.linalg.norm(np.subtract(cv2.mean(lab, mask), cv2.mean(lab, 1 - mask))))


def _compute_morphological_gradient(image: Array) -> Array:
    return cv2.morphologyEx(cv2.blur(image, (2, 2)), cv2.MORPH_GRADIENT, np.ones((3, 3)))


def _apply_linear_ramp(values: Array, low: float, high: float) -> Array:
    return ((values - low) / (high - low)).clip(0, 1)


def _expand_window(window: Window, margin_px: int) -> Window:
    rows, columns = (slice(max(part.start - margin_px, 0), part.stop + margin_px) for part in window)
    return rows, columns
