"""Synthetic aerial scenes for the clothing classifier: drawn people and decoys on real, empty ground."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from misfit_ros.frames import Array

SCENE_SIZE = 1280, 720
PERSON_COUNT, DECOY_COUNT = 8, 10
MIN_LENGTH_PX, MAX_LENGTH_PX = 16, 90
SUPERSAMPLING = 2
TOP_COLOURS = (
    *((190, 30, 40), (130, 35, 45), (240, 110, 30), (230, 200, 40), (190, 230, 50), (40, 120, 70), (30, 140, 150)),
    *((40, 80, 180), (110, 160, 210), (35, 45, 85), (110, 60, 140), (230, 110, 150), (170, 90, 80), (70, 95, 135)),
    *((235, 170, 190), (190, 215, 240), (200, 180, 225), (160, 215, 205), (225, 205, 185), (85, 90, 60)),
    *((245, 245, 245), (235, 238, 250), (250, 248, 240), (120, 120, 125), (30, 30, 32), (55, 55, 70)),
)
TROUSER_COLOURS = ((55, 75, 110), (100, 125, 160), (30, 30, 32), (150, 130, 100), (90, 90, 95), (35, 45, 75))
SKIN_COLOURS = ((235, 190, 165), (205, 150, 120), (150, 100, 75), (95, 65, 50))
HAIR_COLOURS = ((25, 22, 22), (60, 45, 35), (120, 90, 60), (190, 165, 120))
DECOY_GAINS = ((1, 1, 1), (0.92, 1, 1.16), (0.96, 1, 1.08), (1.12, 1, 0.8), (1.05, 1.08, 0.7), (1.2, 0.97, 0.75))
"""The colour casts of grey rock, rock under a blue sky, sun flecks, lit foliage and dry grass."""


def render_scene(rng: Generator, backgrounds: Sequence[Array]) -> tuple[Array, Array]:
    """Return an RGB uint8 image made from the RGB `backgrounds`, and the mask of its people, numbered from 1."""
    blend = np.clip(4 * _generate_noise(rng, int(rng.integers(4, 20)), SCENE_SIZE) + rng.uniform(0, 12), 0, 1)
    image = cv2.blendLinear(_vary_ground(rng, backgrounds), _vary_ground(rng, backgrounds), blend, 1 - blend)
    labels = np.zeros(image.shape[:2], np.uint8)
    for label in [0] * DECOY_COUNT + list(range(1, PERSON_COUNT + 1)):
        length_px = np.exp(rng.uniform(np.log(MIN_LENGTH_PX), np.log(MAX_LENGTH_PX)))
        side_px = int(1.4 * length_px) + 8
        left, top = rng.integers(0, np.subtract(SCENE_SIZE, side_px))
        window = np.s_[top : top + side_px, left : left + side_px]
        ground = image[window].astype(np.float32)
        colours, alpha = _draw_person(rng, ground, length_px) if label else _draw_decoy(rng, ground, backgrounds)
        if rng.random() < 0.5:  # a cast shadow
            ground *= 1 - 0.5 * np.roll(alpha, rng.integers(-side_px // 8, side_px // 8 + 1, 2), (0, 1))[..., None]
        image[window] = (colours + ground * (1 - alpha[..., None])).clip(0, 255)
        labels[window][cv2.dilate(alpha, np.ones((7, 7))) > 0.4] = label
    return _simulate_camera(rng, image), labels


def _generate_noise(rng: Generator, cell_count: int, size: Sequence[int]) -> Array:
    cells = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(cells, tuple(size), interpolation=cv2.INTER_CUBIC)


def _vary_ground(rng: Generator, backgrounds: Sequence[Array]) -> Array:
    """Return a random crop of one of `backgrounds`, as it is or recoloured to autumn or bare rock."""
    source = backgrounds[int(rng.integers(len(backgrounds)))]
    scale, centre = np.exp(rng.uniform(-0.2, 0.6)), rng.uniform(0.3, 0.7, 2) * source.shape[1::-1]
    transform: Array = cv2.getRotationMatrix2D(centre.tolist(), rng.uniform(0, 360), scale)
    transform[:, 2] += np.divide(SCENE_SIZE, 2) - centre
    image = cv2.warpAffine(source, transform, SCENE_SIZE, borderMode=cv2.BORDER_REFLECT)
    if rng.random() < 0.2:  # ground that is out of focus, or smooth and mottled like moss
        image = cv2.resize(cv2.resize(image, None, fx=0.1, fy=0.1), SCENE_SIZE, interpolation=cv2.INTER_CUBIC)
        mottle = np.dstack([_generate_noise(rng, 90, SCENE_SIZE) for _ in range(2)])
        image = cv2.add(image, cv2.transform(mottle, rng.uniform(-5, 9, (3, 2))), dtype=cv2.CV_8U)
    levels, mixing = np.arange(256)[:, None] / 255, np.eye(3)
    curves = levels ** rng.uniform(0.6, 1.1) * rng.uniform(0.96, 1.04, 3) * rng.uniform(0.8, 1.15)
    if rng.random() < 0.65:
        saturation = 1 if rng.random() < 0.25 else rng.uniform(0.15, 0.5)
        mixing = saturation * mixing[[1, 0, 2]] + (1 - saturation) / 3
        # Shade is lit by the blue sky, and highlights by the warmer sun.
        curves = (0.12 + 0.85 * curves) * (1 + rng.uniform(0, 1.3) * (levels - 0.55) * (0.15, 0.02, -0.24))
    return cv2.LUT(cv2.transform(image, mixing), (255 * curves[:, None]).clip(0, 255).astype(np.uint8))


def _draw_person(rng: Generator, ground: Array, length_px: float) -> tuple[Array, Array]:
    """Return the premultiplied colours and the alpha of a lying, sitting or standing person, as large as `ground`."""
    side_px = SUPERSAMPLING * len(ground)
    colours, alpha = np.zeros((side_px, side_px, 3), np.float32), np.zeros((side_px, side_px), np.float32)
    rotation, foreshortening = np.exp(1j * rng.uniform(0, 2 * np.pi)), rng.uniform(0.25, 1)
    girth = rng.uniform(1, 1.3) / foreshortening**0.5

    def choose_colour(palette: Sequence[Sequence[int]]) -> list[float]:
        return (palette[int(rng.integers(len(palette)))] * rng.uniform(0.95, 1.05, 3)).tolist()

    def draw_limb(start: complex, end: complex, width: float, colour: list[float]) -> None:
        points = [complex(foreshortening * each.real, girth * each.imag) for each in (start, end)]
        points = [side_px / 2 * (1 + 1j) + SUPERSAMPLING * length_px * rotation * point for point in points]
        first, second = ((round(point.real), round(point.imag)) for point in points)
        for canvas, value in ((colours, colour), (alpha, [1.0])):
            cv2.line(canvas, first, second, value, max(round(width * girth * length_px * SUPERSAMPLING), 1))

    top, trousers, skin = map(choose_colour, (TOP_COLOURS, TROUSER_COLOURS, SKIN_COLOURS))
    forearm = top if rng.random() < 0.6 else skin
    for side in (-1j, 1j):
        for root, length, width, parts in ((0.05 * side, 0.23, 0.09, (trousers, trousers)),
                                           (0.12 * side - 0.26, 0.15, 0.06, (top, forearm))):  # fmt: skip
            joint = root + length * np.exp(side * rng.normal(0.3, 0.4))
            draw_limb(root, joint, width, parts[0])
            draw_limb(joint, joint + length * np.exp(side * rng.normal(-0.2, 0.9)), 0.8 * width, parts[1])
    draw_limb(-0.22, -0.07, 0.22, top)
    for _ in range(rng.integers(3)):  # a rucksack, straps or a panel
        start, end = rng.uniform(-0.27, -0.05, 2) + 1j * rng.uniform(-0.08, 0.08, 2)
        draw_limb(start, end, rng.uniform(0.02, 0.16), choose_colour(TOP_COLOURS + 3 * TROUSER_COLOURS))
    for position, colour in ((-0.37, skin), (-0.4, choose_colour(HAIR_COLOURS if rng.random() < 0.7 else TOP_COLOURS))):
        draw_limb(position, position, 0.115, colour)

    size = side_px, side_px
    if rng.random() < 0.2:  # foliage in front
        alpha *= _generate_noise(rng, 8, size) > -0.5
    shade = rng.uniform(0, 1) ** 2 * np.clip(2 * _generate_noise(rng, 7, size) + 0.3, 0, 1)
    folds = np.exp(rng.uniform(0.04, 0.2) * _generate_noise(rng, 18, size))
    light = np.clip(np.percentile(ground.mean(axis=2), 70) / 110, 0.45, 1.3) * rng.uniform(0.9, 1.25)
    colours *= light * folds[..., None] * (1 - shade[..., None] * np.array([0.6, 0.56, 0.48], np.float32))
    saturation = rng.uniform(0.5, 1)
    colours = saturation * colours + (1 - saturation) * colours.mean(axis=2, keepdims=True)
    colours = (0.93 * colours + 0.07 * ground.mean(axis=(0, 1))).clip(0, 255) * alpha[..., None]
    sigma_px = rng.uniform(0.3, 1)
    blurred_colours, blurred_alpha = (
        cv2.GaussianBlur(cv2.resize(each, ground.shape[:2], interpolation=cv2.INTER_AREA), (0, 0), sigma_px)
        for each in (colours, alpha)
    )
    return blurred_colours, blurred_alpha


def _draw_decoy(rng: Generator, ground: Array, backgrounds: Sequence[Array]) -> tuple[Array, Array]:
    """Return the premultiplied colours and the alpha of a rock or a sun fleck: a ragged patch of a natural texture."""
    side_px, source = len(ground), backgrounds[int(rng.integers(len(backgrounds)))]
    top, left = rng.integers(0, np.subtract(source.shape[:2], side_px))
    texture = source[top : top + side_px, left : left + side_px].astype(np.float32) + 20
    texture = (texture / texture.mean(axis=(0, 1))) ** rng.uniform(0.4, 1)
    level = ground.mean() * np.exp(rng.uniform(-0.3, 0.9))
    colours = (level * texture * DECOY_GAINS[int(rng.integers(len(DECOY_GAINS)))]).clip(0, 255)
    offsets = (np.indices((side_px, side_px)) / side_px - 0.5) * rng.uniform(3, 7, (2, 1, 1))
    raggedness = 0.3 * _generate_noise(rng, 7, ground.shape[:2]) + rng.uniform(0.3, 1) * np.log(texture.mean(axis=2))
    alpha = np.clip((1 - np.hypot(*offsets) + raggedness) * rng.uniform(2, 8), 0, 1).astype(np.float32)
    return colours * alpha[..., None], alpha


def _simulate_camera(rng: Generator, image: Array) -> Array:
    """Apply colour noise, motion blur or sharpening, and JPEG compression."""
    if rng.random() < 0.15:
        noise = rng.uniform(2, 9) * rng.standard_normal((SCENE_SIZE[1] // 3, SCENE_SIZE[0] // 3, 3), np.float32)
        image = cv2.add(image, cv2.resize(noise, SCENE_SIZE), dtype=cv2.CV_8U)
    if rng.random() < 0.3:
        offset = rng.integers(0, 7, 2)
        kernel = cv2.line(np.zeros((7, 7), np.float32), offset.tolist(), (6 - offset).tolist(), [1.0])
        image = cv2.filter2D(image, -1, kernel / kernel.sum())
    elif rng.random() < 0.5:
        gain = rng.uniform(0.2, 1)
        image = cv2.addWeighted(image, 1 + gain, cv2.GaussianBlur(image, (5, 5), 1.2), -gain, 0)
    jpeg = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 96))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))[..., ::-1].copy()
