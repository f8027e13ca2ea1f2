"""Image downsampling, resizing and letterboxing."""

import cv2
import numpy as np

from misfit_ros.frames import Array, Size, get_image_size

MAX_SAMPLING_STEP_PX = 2.2
"""Largest step at which bilinear sampling skips almost no source pixels. For a larger step, downsample first."""


def downsample_image(image: Array, size: Size, *, exact: bool = True) -> Array:
    """Resize `image` to `size` in up to two bilinear passes, averaging up to 4 x 4 source pixels.

    INTER_AREA is ten times slower. `exact` selects slower, bit-exact interpolation, which network inputs need in order
    to be identical on every machine. Returns `image` itself if it already has that size.
    """
    interpolation = cv2.INTER_LINEAR_EXACT if exact else cv2.INTER_LINEAR
    if image.shape[1] > MAX_SAMPLING_STEP_PX * size[0]:
        image = cv2.resize(image, (2 * size[0], 2 * size[1]), interpolation=interpolation)
    return image if get_image_size(image) == size else cv2.resize(image, size, interpolation=interpolation)


def resize_image(image: Array, size: Size) -> Array:
    """Return a copy of `image` at `size`, halving repeatedly so that small targets are not lost between samples."""
    while image.shape[1] > 4 * size[0] and image.shape[0] > 4 * size[1]:
        image = downsample_image(image, (image.shape[1] // 2, image.shape[0] // 2), exact=False)
    return image.copy() if get_image_size(image) == size else downsample_image(image, size, exact=False)


def resize_to_max_side(image: Array, max_side_px: int) -> Array:
    """Return a copy of `image`, downsampled if necessary to fit `max_side_px`, with the same aspect ratio."""
    scale = min(max_side_px / max(get_image_size(image)), 1)
    return resize_image(image, (max(round(scale * image.shape[1]), 1), max(round(scale * len(image)), 1)))


def letterbox_image(image: Array, size: Size) -> Array:
    """Scale an RGB `image` to fit `size` with the same aspect ratio, and centre it on a black background."""
    if get_image_size(image) == size:
        return image
    scale = min(np.divide(size, get_image_size(image)))
    width, height = (max(round(scale * length), 1) for length in get_image_size(image))
    canvas, left, top = np.zeros((size[1], size[0], 3), np.uint8), (size[0] - width) // 2, (size[1] - height) // 2
    canvas[top : top + height, left : left + width] = resize_image(image, (width, height))
    return canvas
