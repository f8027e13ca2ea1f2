"""Procedural thermal backgrounds, and warm distractor objects that are not people.

The `add_*` functions modify `grey`, a square float32 image in the range 0 to 255, in place.
"""

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array, Size


def render_background(rng: Generator, side_px: int) -> Array:
    """Render a square float32 thermal image of terrain from fractal noise, with patches of rock, scrub and shade."""
    background = rng.uniform(30, 150) + rng.uniform(1, 22) * generate_fractal_noise(
        rng, side_px, 96, rng.uniform(0.4, 0.9)
    )
    for _ in range(rng.integers(4)):
        field = generate_fractal_noise(rng, side_px, rng.uniform(14, 120), rng.uniform(0.3, 0.7))
        alpha = np.clip((field - rng.uniform(-0.3, 1.4)) * rng.uniform(1, 8), 0, 1)
        patch = rng.uniform(-45, 45) + rng.uniform(0, 14) * generate_fractal_noise(
            rng, side_px, 16, rng.uniform(0.4, 0.9)
        )
        background += alpha * patch
    return background


def add_boulders_and_logs(rng: Generator, grey: Array) -> None:
    """Add sun-warmed boulders and fallen trunks to `grey`. They are wider or longer than people, and cooler."""
    side_px = grey.shape[0]
    contrast = np.zeros_like(grey)
    for _ in range(rng.integers(1, 9)):
        centre, intensity = rng.uniform(0, side_px, 2), rng.uniform(0.4, 1)
        if rng.random() < 0.7:
            angles = np.sort(rng.uniform(0, 2 * np.pi, 14))
            radii = np.exp(rng.uniform(np.log(6), np.log(26))) * rng.uniform(0.8, 1.2, 14)
            outline = centre + np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None]
            cv2.fillPoly(contrast, [outline.astype(np.int32)], float(intensity))
        else:
            angle = rng.uniform(0, np.pi)
            steps = rng.uniform(14, 40) * np.array([np.cos(angle), np.sin(angle)]) + rng.normal(0, 3, (4, 2))
            path = (centre + np.cumsum(steps, axis=0) - 2 * steps[0]).astype(np.int32)
            cv2.polylines(contrast, [path], False, float(intensity), int(rng.integers(1, 5)))
    contrast = cv2.GaussianBlur(contrast, (0, 0), rng.uniform(0.6, 2))
    grey += (
        contrast
        * rng.uniform(0.15, 0.65)
        * (255 - grey).clip(0)
        * (1 + 0.12 * generate_fractal_noise(rng, side_px, 16, 0.6))
    )


def add_stones(rng: Generator, grey: Array) -> None:
    """Add scree or sunlit scrub to `grey`: person-sized blobs that are more numerous and cooler than people."""
    side_px = grey.shape[0]
    noise = generate_fractal_noise(rng, side_px, rng.uniform(4, 16), rng.uniform(0.3, 0.8))
    stones = np.clip((noise - rng.uniform(0.3, 1.6)) * rng.uniform(0.6, 2.5), 0, 1)
    stones *= np.clip(0.7 + 0.25 * generate_fractal_noise(rng, side_px, 40, 0.6), 0, 1)
    if rng.random() < 0.5:
        stones -= rng.uniform(0.2, 0.6) * np.roll(stones, rng.integers(-3, 4, 2), (0, 1))  # cast shadows
    grey += stones * rng.uniform(0.15, 0.7) * (255 - grey).clip(0)


def add_sun_flecks(rng: Generator, grey: Array) -> None:
    """Add patches of ground warmed through canopy gaps to `grey`: person-sized, but textured and with soft edges."""
    side_px = grey.shape[0]
    contrast = np.zeros_like(grey)
    coordinates = np.arange(side_px, dtype=np.float32)
    for _ in range(rng.integers(2, 10)):
        radii_px = rng.uniform(2, 9) * rng.uniform(0.7, 1.4, (2, 1))
        y_profile, x_profile = 1 / (1 + ((coordinates - rng.uniform(0, side_px, (2, 1))) / radii_px) ** 2)
        contrast += rng.uniform(0.3, 1) * np.outer(y_profile, x_profile)
    texture = 1 + rng.uniform(0.15, 0.45) * generate_fractal_noise(
        rng, side_px, rng.uniform(5, 12), rng.uniform(0.4, 0.9)
    )
    grey += (contrast * texture * rng.uniform(0.4, 1)).clip(0, 0.85) * (255 - grey).clip(0)


def add_hot_object(rng: Generator, grey: Array, person_px: float) -> Array:
    """Add a vehicle, roof or fire that is hotter than a person to `grey`.

    Returns an (x, y) position next to the object, at which to paste a person of length `person_px`.
    """
    side_px = grey.shape[0]
    centre, half_size = rng.uniform(0.2, 0.8, 2) * side_px, max(person_px, 12) * rng.uniform((0.6, 1.2), 3)
    angle = float(rng.choice([0, rng.uniform(0, 180)]))
    corners = cv2.boxPoints((tuple(centre), tuple(2 * half_size), angle))
    alpha = cv2.fillConvexPoly(np.zeros_like(grey), corners.astype(np.int32), 1)
    if rng.random() < 0.35:
        alpha = np.clip(
            6 * (cv2.blur(alpha, (15, 15)) * (1 + 0.3 * generate_fractal_noise(rng, side_px, 16, 0.6)) - 0.5), 0, 1
        )
    intensity = rng.uniform(200, 290) + rng.uniform(0, 25) * generate_smooth_noise(
        rng, (side_px, side_px), int(rng.integers(5, 20))
    )
    grey += cv2.GaussianBlur(alpha, (0, 0), rng.uniform(0.6, 1.5)) * (intensity - grey)
    edge_index = int(rng.integers(4))
    outward = (corners[edge_index] + corners[edge_index - 1]) / 2 - centre
    return centre + outward * (1 + (2 + person_px * rng.uniform(0.3, 1.2)) / np.linalg.norm(outward))


def add_adjacent_vehicle(rng: Generator, grey: Array, person_boxes: Array) -> None:
    """Add a hot rectangle to `grey` a few pixels from a random person, unless it would overlap any person's box."""
    person = person_boxes[rng.integers(len(person_boxes))]
    size = np.clip(person[2:].max(), 10, 40) * rng.uniform((1.5, 0.8), (4, 2))
    axis = int(rng.random() < 0.25)
    centre = person[:2] + rng.normal(0, 0.2, 2) * size * (axis, 1 - axis)
    centre[axis] += rng.choice([-1, 1]) * ((person[2 + axis] + size[axis]) / 2 + rng.uniform(0.5, 12))
    if not (np.abs(person_boxes[:, :2] - centre) < (person_boxes[:, 2:] + size) / 2).all(axis=1).any():
        alpha = cv2.rectangle(np.zeros_like(grey), np.rint([*(centre - size / 2), *size]).astype(int).tolist(), 1, -1)
        intensity = rng.uniform(200, 270) + rng.uniform(0, 20) * generate_smooth_noise(rng, grey.shape[::-1], 16)
        grey += cv2.GaussianBlur(alpha, (0, 0), rng.uniform(0.6, 1.3)) * (intensity - grey)


def generate_smooth_noise(rng: Generator, size: Size, grid_size: int) -> Array:
    """Generate noise of about unit variance by upsampling `grid_size` x `grid_size` Gaussian values to `size`."""
    return cv2.resize(rng.standard_normal((grid_size, grid_size), np.float32), size, interpolation=cv2.INTER_CUBIC)


def generate_fractal_noise(rng: Generator, side_px: int, wavelength_px: float, persistence: float) -> Array:
    """Generate a square of fractal value noise with about unit variance.

    The first octave has `wavelength_px`. Each further one has half the wavelength and `persistence` times the
    amplitude.
    """
    field: Array = np.zeros((2, 2), np.float32)
    amplitude, variance = 1.0, 0.0
    while wavelength_px >= 2.5:
        grid_size = round(side_px / wavelength_px) + 1
        coarse = cv2.resize(field, (grid_size, grid_size), interpolation=cv2.INTER_CUBIC)
        field = coarse + amplitude * rng.standard_normal(coarse.shape, np.float32)
        wavelength_px, amplitude, variance = wavelength_px / 2, amplitude * persistence, variance + amplitude**2
    return cv2.resize(field, (side_px, side_px), interpolation=cv2.INTER_CUBIC) / (0.85 * variance**0.5)
