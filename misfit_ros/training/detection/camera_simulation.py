"""Augmentations that simulate other thermal cameras: lens, sensor, tone curve, codec and on-screen display."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.detection.highlights import linearize_highlights
from misfit_ros.frames import Array, get_image_size
from misfit_ros.imaging.tone_mapping import ToneMapper

_OSD_CHARACTERS = list("ABCDEFGHKMNPRSTVWXZabdeghkmnpsx" + 3 * "0234567891")


def simulate_camera(rng: Generator, grey: Array) -> Array:
    """Apply random blur, sharpening, tone mapping, noise and JPEG artefacts to a square float32 image, 0 to 255.

    Returns a uint8 image. `grey` may be modified.
    """
    if rng.random() < 0.2:  # a low-resolution sensor, upsampled
        scale = 1 / rng.uniform(1.2, 2.2)
        downsampled = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        downsampled = downsampled + rng.uniform(0, 3) * rng.standard_normal(downsampled.shape, np.float32)
        grey = cv2.resize(downsampled, get_image_size(grey), interpolation=cv2.INTER_CUBIC)
    elif rng.random() < 0.25:
        grey = cv2.GaussianBlur(grey, (5, 5), rng.uniform(0.4, 1.2), sigmaY=rng.uniform(0.4, 1.2))
    if rng.random() < 0.35:  # unsharp mask: the detail enhancement of most 8-bit cameras, which causes dark halos
        grey = grey + rng.uniform(0.2, 1.6) * (grey - cv2.GaussianBlur(grey, (0, 0), rng.uniform(1, 2.5)))
    if rng.random() < 0.12:  # a 16-bit camera, tone-mapped as in the pipeline
        raw = (16 * (grey + rng.uniform(0.3, 2) * rng.standard_normal(grey.shape, np.float32)) + 8192).astype(np.uint16)
        grey = linearize_highlights(ToneMapper().map_image(raw, 0), raw).astype(np.float32)
    elif rng.random() < 0.8:
        grey = 255 * cv2.pow(grey.clip(0, 255) / 255, math.exp(rng.normal(0, 0.25)))
        grey = _adjust_contrast(grey, math.exp(rng.normal(-0.03, 0.27)), rng.normal(-10, 22))
    if rng.random() < 0.4:
        grey += rng.uniform(0, 5) * rng.standard_normal(grey.shape, np.float32)
        grey += rng.uniform(0, 1.5) * rng.standard_normal(grey.shape[1], np.float32)
    if rng.random() < 0.08:  # stuck pixels
        grey[tuple(rng.integers(len(grey), size=(2, 3)))] = rng.choice([0, 255, 255], 3)
    image = grey.clip(0, 255).round().astype(np.uint8)
    if rng.random() < 0.15:  # CLAHE: the local tone mapping of many 8-bit cameras
        image = np.asarray(cv2.createCLAHE(rng.uniform(0.7, 2), (2, 2)).apply(image), np.uint8)
    if rng.random() < 0.25:
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))])[1]
        image = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    return image


def draw_osd(rng: Generator, image: Array, person_boxes: Array) -> None:
    """Draw random on-screen display (OSD) text and a crosshair on `image` in place, except inside `person_boxes`."""
    original = image.copy()
    level, thickness = int(rng.integers(200, 256)), int(rng.integers(1, 3))
    for _ in range(rng.integers(1, 4)):
        text, (x, y) = (
            "".join(rng.choice(_OSD_CHARACTERS, rng.choice([1, 1, 2, 3, 6, 12]))),
            rng.integers(-20, len(image), 2).tolist(),
        )
        cv2.putText(image, text, (x, y), int(rng.integers(3)), rng.uniform(0.35, 1), level, thickness, cv2.LINE_AA)
    if rng.random() < 0.5:
        centre = rng.integers(len(image), size=2).tolist()
        cv2.drawMarker(image, centre, level, cv2.MARKER_CROSS, int(rng.integers(10, 50)), thickness)
    for x, y, width, height in person_boxes:
        box = np.s_[
            max(round(y - height / 2), 0) : max(round(y + height / 2), 0),
            max(round(x - width / 2), 0) : max(round(x + width / 2), 0),
        ]
        image[box] = original[box]


def _adjust_contrast(grey: Array, gain: float, offset: float) -> Array:
    """Scale `grey` about its mean by `gain` and shift it by `offset`, limited so that the mean does not saturate."""
    mean_level = float(grey.mean())
    return (grey - mean_level) * gain + min(max(mean_level + offset, 15), max(mean_level, 200))
