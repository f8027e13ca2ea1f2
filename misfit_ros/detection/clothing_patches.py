"""The clothing classifier's input: a normalised patch around each region of rare colour."""

import cv2
import numpy as np

from misfit_ros.detection.colour_rarity import BLACK_OFFSET
from misfit_ros.frames import Array
from misfit_ros.networks.constants import CLOTHING_PATCH_PX

CONTEXT_FACTOR = 2.5
"""A patch is reduced from a larger window if that is needed to span this many times its region's length."""
_LOG_TABLE = np.log1p(np.arange(256, dtype=np.float32) / BLACK_OFFSET)
_OPPONENT_MATRIX = np.array([(0.7, 0.7, 0.7), (6, -6, 0), (-3, -3, 6)], np.float32)
"""From logarithmic RGB to intensity, red-green and blue-yellow, each with a spread of about 1."""


def extract_patches(image: Array, centres: Array, sizes: Array) -> Array:
    """Return the N x CLOTHING_PATCH_PX x CLOTHING_PATCH_PX x 3 uint8 patches of `image` around N regions."""
    patches = np.empty((len(centres), CLOTHING_PATCH_PX, CLOTHING_PATCH_PX, 3), np.uint8)
    for patch, centre, size in zip(patches, centres.round().tolist(), sizes.tolist(), strict=True):
        side_px = max(round(CONTEXT_FACTOR * max(size)), CLOTHING_PATCH_PX)
        window = cv2.getRectSubPix(image, (side_px, side_px), [value + (1 - side_px % 2) / 2 for value in centre])
        cv2.resize(window, patch.shape[:2], patch, interpolation=cv2.INTER_AREA)
    return patches


def normalise_patches(patches: Array) -> Array:
    """Return N x H x W x 3 RGB uint8 `patches` as float32 opponent colours with zero mean, to cancel the lighting."""
    opponents = _LOG_TABLE[patches] @ _OPPONENT_MATRIX.T
    return opponents - opponents[:, ::4, ::4].mean(axis=(1, 2), keepdims=True)
