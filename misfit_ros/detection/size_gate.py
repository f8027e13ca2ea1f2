"""Lowering the rank of detections that are too large, in metres, to be a person, and dropping specks of colour."""

import numpy as np

from misfit_ros.detection.boxes import Detections
from misfit_ros.detection.multiscale import LABEL_MARGIN_PX
from misfit_ros.frames import Array

MAX_PERSON_LENGTH_M = 3.0
"""This exceeds a person who lies with their arms stretched out, or three who sit side by side."""
MIN_CLOTHING_LENGTH_M = 0.12
"""This exceeds most flowers and leaves, and is less than a hat or a glove."""


def select_clothing_sizes(detections: Detections, max_pixel_sizes_m: Array) -> Array:
    """Return the mask of the colour `detections` that may be MIN_CLOTHING_LENGTH_M long.

    `max_pixel_sizes_m` is an upper bound on the metres per pixel at each one, and is inf where the range is unknown.
    """
    return detections.sizes.max(axis=1) * max_pixel_sizes_m >= MIN_CLOTHING_LENGTH_M


def demote_oversized_detections(detections: Detections, min_pixel_sizes_m: Array, score_threshold: float) -> Detections:
    """Cap the score of each detection longer than MAX_PERSON_LENGTH_M at `score_threshold`, so that it ranks last.

    `min_pixel_sizes_m` is a lower bound on the metres per pixel at each detection, and is 0 where the range is unknown.
    A demoted detection is still reported, because a wrong range or focal length must not hide a person. There is no
    minimum length, because only a hand may show.
    """
    min_lengths_m = (detections.sizes.max(axis=1) - LABEL_MARGIN_PX) * min_pixel_sizes_m
    max_scores = np.where(min_lengths_m > MAX_PERSON_LENGTH_M, score_threshold, 1)
    return Detections.concatenate(
        Detections(detections.centres, detections.sizes, np.minimum(detections.scores, max_scores))
    )
