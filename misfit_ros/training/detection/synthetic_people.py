"""Procedural thermal sprites of people, with random pose, clothing and occlusion."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array
from misfit_ros.training.detection.backgrounds import generate_smooth_noise

CANVAS_PX = 96
_BODY_LENGTH_PX = 72


def render_articulated_person(rng: Generator, length_px: float) -> Array:
    """Render a standing, sitting or lying person with limbs, as a sprite whose longer side is about `length_px`.

    Returns H x W x 2 float32: alpha, and alpha times the relative thermal contrast, which is 1 for bare skin and lower
    for clothing.
    """
    upright = rng.random() < 0.55
    body_angle = rng.normal(0, 0.15) if upright else rng.uniform(-math.pi, math.pi)
    foreshortening = rng.uniform(0.25, 1) if rng.random() < 0.4 else 1.0
    joint_sigma = rng.choice([0.12, 0.3, 0.9])
    sitting = rng.random() < 0.25
    width_scale = rng.uniform(0.85, 1.35) * (1.2 if sitting else 1)
    thigh_angle = rng.choice([-1, 1]) * rng.uniform(1.2, 2.6) * sitting
    coat_contrast, trousers_contrast = rng.uniform(0.45, 1, 2) if rng.random() < 0.6 else rng.uniform(0.85, 1, 2)
    if length_px > 35 and rng.random() < 0.4:  # at close range, a winter coat has very low thermal contrast
        coat_contrast = rng.uniform(0.15, 0.45)
    to_canvas = _BODY_LENGTH_PX * np.array(
        [[math.cos(body_angle), math.sin(body_angle)], [-math.sin(body_angle), math.cos(body_angle)]]
    )
    canvas = np.zeros((CANVAS_PX, CANVAS_PX, 2), np.float32)

    def draw_limb(start: Array, angle: float, length: float, width: float, contrast: float) -> Array:
        end = start + length * np.array([math.sin(angle), math.cos(angle) * foreshortening])
        start_px, end_px = (tuple(int(v) for v in point @ to_canvas + CANVAS_PX / 2) for point in (start, end))
        cv2.line(canvas, start_px, end_px, (1, float(contrast)), round(width * width_scale * _BODY_LENGTH_PX))
        return end

    lateral_scale = rng.uniform(0.3, 1)
    for side in (-1, 1):
        knee = draw_limb(
            np.array([0.055 * side * lateral_scale, 0]),
            rng.normal(thigh_angle + 0.05 * side, joint_sigma),
            0.24,
            0.085,
            trousers_contrast,
        )
        draw_limb(knee, rng.normal(0, 1.3 * joint_sigma), 0.24, 0.065, trousers_contrast * rng.uniform(0.7, 1))
        shoulder = draw_limb(np.array([0.045 * side * lateral_scale, 0]), math.pi, 0.28, 0.125, coat_contrast)
        shoulder[0] += 0.06 * side * lateral_scale
        elbow = draw_limb(
            shoulder, rng.normal(0.2 * side, joint_sigma), 0.16, 0.055, coat_contrast * rng.uniform(0.8, 1.05)
        )
        draw_limb(elbow, rng.normal(0, 2 * joint_sigma), 0.15, 0.045, rng.uniform(coat_contrast, 1))
    draw_limb(np.array([0, -0.42 * foreshortening]), 0, 0.01, 0.13 / width_scale**0.5, rng.uniform(0.75, 1))

    return _finalize_sprite(rng, canvas, length_px)


def render_compact_person(rng: Generator, length_px: float) -> Array:
    """Render a person without distinct limbs (curled up, crouching or seen from above) from overlapping ellipses.

    Returns a sprite in the format of `render_articulated_person`, whose longer side is about `length_px`.
    """
    canvas = np.zeros((CANVAS_PX, CANVAS_PX, 2), np.float32)
    body_angle = rng.normal(0, 0.35) if rng.random() < 0.6 else rng.uniform(-math.pi, math.pi)
    up = np.array([math.sin(body_angle), -math.cos(body_angle)])
    coat_contrast = rng.uniform(0.5, 1)

    def draw_ellipse(position: Array, axes: Array, contrast: float, angle: float) -> None:
        centre, (half_width, half_length) = tuple(int(v) for v in position + CANVAS_PX / 2), axes.astype(int).tolist()
        cv2.ellipse(canvas, centre, (half_width, half_length), math.degrees(angle), 0, 360, (1, float(contrast)), -1)

    torso_radii = rng.uniform((10, 14), (17, 24))
    draw_ellipse(np.zeros(2), torso_radii, coat_contrast, body_angle)
    for _ in range(rng.integers(1, 5)):
        position = -up * torso_radii[1] * rng.uniform(-0.3, 1) + rng.normal(0, 8, 2)
        draw_ellipse(position, rng.uniform((4, 8), (8, 20)), rng.uniform(0.6, 1), rng.uniform(0, math.pi))
    if rng.random() < 0.3:  # backpack
        draw_ellipse(rng.normal(0, 6, 2), rng.uniform(5, 11, 2), rng.uniform(0.05, 0.5), body_angle)
    head_position, head_radii = up * torso_radii[1] * rng.uniform(0, 1.25) + rng.normal(0, 2, 2), rng.uniform(5.5, 8, 2)
    draw_ellipse(head_position, head_radii, rng.uniform(0.8, 1), 0)
    if rng.random() < 0.4:  # hair or a hat
        draw_ellipse(head_position + rng.normal(0, 1, 2), head_radii - 1.5, rng.uniform(0.3, 0.7), 0)
    return _finalize_sprite(rng, canvas, length_px)


def _finalize_sprite(rng: Generator, canvas: Array, length_px: float) -> Array:
    """Crop `canvas` to the person, add clothing texture and occlusion, and resize its longer side to `length_px`."""
    left, top, width, height = cv2.boundingRect(canvas[..., 0].astype(np.uint8))
    sprite = canvas[top : top + height, left : left + width]
    sprite[..., 1] *= 1 + rng.uniform(0, 0.15) * generate_smooth_noise(rng, (width, height), 6)
    if length_px > 12 and rng.random() < 0.3:  # insulated regions: a backpack, a hood or folds of cloth
        sprite[..., 1] *= 1 - rng.uniform(0.3, 0.8) * np.clip(
            3 * generate_smooth_noise(rng, (width, height), 7) - 1, 0, 1
        )
    if length_px > 16 and rng.random() < 0.5:  # creases, straps and the edges of layers
        creases = np.clip(
            1 - np.abs(generate_smooth_noise(rng, (width, height), int(rng.integers(4, 9)))) / rng.uniform(0.2, 0.6),
            0,
            1,
        )
        sprite[..., 1] *= 1 - rng.uniform(0.25, 0.8) * creases
    if length_px > 12 and rng.random() < 0.2:  # occlusion by foliage
        sprite *= np.clip(3 * (generate_smooth_noise(rng, (width, height), 9) + rng.uniform(0.2, 1)), 0, 1)[..., None]
    scale = length_px / max(width, height)
    size = max(round(width * scale), 2), max(round(height * scale), 2)
    return cv2.resize(sprite, size, interpolation=cv2.INTER_AREA)
