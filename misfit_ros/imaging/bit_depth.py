"""Corrections for 16-bit images: unused high bits in visible images, and swapped bytes in thermal images."""

import cv2
import numpy as np

from misfit_ros.frames import Array

SAMPLED_ROW_COUNT = 16


class BitDepthEstimator:
    """Estimator of the effective bit depth (10, 12, 14 or 16) of a uint16 visible stream.

    The estimate never decreases, so that a dark frame is not brightened.
    """

    def __init__(self) -> None:
        self._bit_depth = 10

    def convert_to_uint8(self, pixels: Array) -> Array:
        """Update the bit depth from the maximum of the uint16 `pixels`, and return their 8 most significant bits."""
        used_bits = int(pixels.max()).bit_length()
        self._bit_depth = max(self._bit_depth, used_bits + used_bits % 2)
        return (pixels >> self._bit_depth - 8).astype(np.uint8)


def compute_roughness(counts: Array) -> float:
    """Return the mean absolute difference between horizontally adjacent pixels in about SAMPLED_ROW_COUNT rows."""
    rows = counts[:: max(len(counts) // SAMPLED_ROW_COUNT, 1)]
    return float(cv2.absdiff(rows[:, 1:], rows[:, :-1]).mean()) if rows.shape[1] > 1 else 0.0


def is_byte_swapped(counts: Array) -> bool:
    """Return whether the uint16 image `counts` has the wrong byte order: noisy as is, but smooth when swapped."""
    rows = np.ascontiguousarray(counts[:: max(len(counts) // SAMPLED_ROW_COUNT, 1)])
    # All-zero low bytes indicate 8-bit data shifted left, not a byte swap.
    if counts.shape[1] < 32 or (roughness := compute_roughness(rows)) < 200 or not (rows & 255).any():
        return False
    return compute_roughness(rows.byteswap()) < roughness / 8
