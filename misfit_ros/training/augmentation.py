"""Data augmentation for fusion training: random crops, misalignment, weather and thermal gain.

Unless stated otherwise, images are square float32 arrays in the range 0 to 255.
"""

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array

MAX_MISALIGNMENT_PX = 6
"""Maximum thermal shift per axis that simulates residual registration error."""
MAX_PARALLAX_PX = 25
"""Maximum thermal shift per axis that simulates parallax of nearby branches, which no global warp can correct."""


def crop_frame(
    frame: Array,
    side_px: int,
    rng: Generator,
    zoom: float = 1.0,
    max_shift_px: float = 0.0,
    anchor: Array | None = None,
) -> tuple[Array, Array]:
    """Crop a random square from a cached H x W x 5 frame, resize it to `side_px` and mirror half of the crops.

    The source square has a side of `side_px / zoom` and contains the (row, column) `anchor`, if given. Its thermal
    channels are shifted by up to `max_shift_px` per axis to simulate misalignment. Returns two uint8 arrays: the RGB
    image, and the thermal image stacked with the person mask.
    """
    source_side_px = round(side_px / zoom)
    top, left = (int(rng.integers(max(1, length - source_side_px + 1))) for length in frame.shape[:2])
    if anchor is not None:
        top, left = np.rint(anchor - source_side_px * rng.uniform(0.15, 0.85, 2)).astype(int)
    top, left = np.clip((top, left), 0, max_offset := np.maximum(np.subtract(frame.shape[:2], source_side_px), 0))
    dy, dx = np.rint(rng.uniform(-max_shift_px, max_shift_px, 2)).astype(int)
    mirrored = rng.random() < 0.5

    def extract_patch(top: int, left: int, channels: list[int]) -> Array:
        top, left = np.clip((top, left), 0, max_offset)
        patch = cv2.merge(
            [cv2.extractChannel(frame[top : top + source_side_px, left : left + source_side_px], i) for i in channels]
        )
        patch = cv2.copyMakeBorder(
            patch, 0, source_side_px - patch.shape[0], 0, source_side_px - patch.shape[1], cv2.BORDER_REFLECT
        )
        patch = cv2.resize(patch, (side_px, side_px))
        return cv2.flip(patch, 1) if mirrored else patch

    return extract_patch(top, left, [0, 1, 2]), extract_patch(top + dy, left + dx, [3, 4])


def crop_at_random_scale(frame: Array, side_px: int, rng: Generator) -> tuple[Array, Array]:
    """Call `crop_frame` with a random zoom and thermal shift, and transpose a quarter of the crops.

    If the frame's person mask is not empty, 30% of the crops are anchored on a person.
    """
    zoom = 1.0 if rng.random() < 0.3 else sample_log_uniform(rng, 0.55, 1.5)
    person_pixels = 4 * np.argwhere(frame[::4, ::4, 4]) if rng.random() < 0.3 else ()
    anchor = person_pixels[rng.integers(len(person_pixels))] if len(person_pixels) else None
    max_shift_px = (
        MAX_PARALLAX_PX if anchor is None and rng.random() < 0.12 else MAX_MISALIGNMENT_PX * rng.random() ** 2
    )
    visible, thermal = crop_frame(frame, side_px, rng, zoom, max_shift_px, anchor)
    return (cv2.transpose(visible), cv2.transpose(thermal)) if rng.random() < 0.25 else (visible, thermal)


def augment_visible(visible: Array, rng: Generator) -> Array:
    """Apply random blur, gamma, lighting (night, overexposure, haze or blackout), glare and noise to an RGB image."""
    if rng.random() < 0.3:
        visible = cv2.GaussianBlur(visible, (0, 0), rng.uniform(0.5, 1.4))
    visible = _apply_gamma(visible, sample_log_uniform(rng, 0.65, 1.6))
    condition = rng.choice(["clear", "night", "overexposed", "haze", "black"], p=[0.58, 0.18, 0.13, 0.09, 0.02])
    if condition == "night":
        visible = _apply_gamma(visible, rng.uniform(1, 2)) * sample_log_uniform(rng, 0.1, 0.9)
    elif condition == "overexposed":
        visible = visible * rng.uniform(1, 1.7) + rng.uniform(0, 70)
    elif condition == "haze":
        density = np.clip(rng.uniform(0.3, 0.9) + 0.4 * generate_haze_field(rng, len(visible), 4), 0, 1)
        visible = visible + cv2.merge([density] * 3) * (rng.uniform(100, 240) - visible)
    elif condition == "black":
        visible = visible * 0
    if rng.random() < 0.15:
        glare = rng.uniform(100, 400) * render_gaussian(
            len(visible), rng.uniform(0, len(visible), 2), sample_log_uniform(rng, 6, 60)
        )
        visible = visible + cv2.merge([glare] * 3)
    if rng.random() < 0.3:
        visible = visible + cv2.merge([generate_gaussian_noise(rng, len(visible), rng.uniform(0.5, 4))] * 3)
    return visible.clip(0, 255)


def augment_thermal(thermal: Array, rng: Generator) -> Array:
    """Apply a random tone curve, blur or sharpening, and noise to a thermal image.

    Automatic gain control differs widely between cameras, from dim and linear to equalised and sharpened.
    """
    gain_style = rng.choice(["unchanged", "dim", "equalised", "stretched"], p=[0.4, 0.25, 0.15, 0.2])
    if gain_style == "dim":
        thermal = _apply_gamma(thermal - rng.uniform(0, 1) * thermal.min(), rng.uniform(1, 2.2)) * sample_log_uniform(
            rng, 0.25, 1
        )
        thermal = thermal + rng.uniform(0, 25)
    elif gain_style == "equalised":
        equaliser = cv2.createCLAHE(rng.uniform(1, 4), (2, 2))
        thermal = equaliser.apply(thermal.astype(np.uint8)).astype(np.float32)
    elif gain_style == "stretched":
        thermal = (thermal - thermal.mean()) * sample_log_uniform(rng, 0.6, 2.2) + rng.uniform(60, 170)
    if rng.random() < 0.5:
        blurred = cv2.GaussianBlur(thermal, (0, 0), rng.uniform(0.7, 2))
        thermal = thermal + rng.uniform(-1, 1.5) * (thermal - blurred)
    if rng.random() < 0.4:
        thermal = thermal + generate_gaussian_noise(rng, len(thermal), rng.uniform(0.5, 3.5))
    return thermal.clip(0, 255)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def generate_gaussian_noise(rng: Generator, side_px: int, sigma: float) -> Array:
    return sigma * rng.standard_normal((side_px, side_px), np.float32)


def generate_haze_field(rng: Generator, side_px: int, grid_size: int) -> Array:
    """Generate a square of smooth noise, roughly -1 to 1, by upsampling `grid_size` x `grid_size` random values."""
    return cv2.resize(generate_gaussian_noise(rng, grid_size, 0.6), (side_px, side_px), interpolation=cv2.INTER_CUBIC)


def render_gaussian(side_px: int, centre: Array, sigma_px: float) -> Array:
    """Render a square image of a 2-D Gaussian with a peak of 1 at the (row, column) `centre`."""
    y_profile, x_profile = np.exp(-((np.arange(side_px) - centre[:, None]) ** 2) / (2 * sigma_px**2)).astype(np.float32)
    return np.outer(y_profile, x_profile)


def _apply_gamma(image: Array, gamma: float) -> Array:
    """Quantise `image` to 8 bits and apply a gamma curve through a lookup table. The result is float32, 0 to 255."""
    table = 255 * (np.arange(256, dtype=np.float32) / 255) ** gamma
    return cv2.LUT(cv2.convertScaleAbs(image).reshape(len(image), -1), table).reshape(image.shape)
