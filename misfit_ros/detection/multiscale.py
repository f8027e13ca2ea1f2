"""Detection over an image pyramid, so that one network covers every sensor resolution and person size."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from misfit_ros.detection.boxes import Detections
from misfit_ros.detection.decoding import MIN_SCORE, DetectorRunner, find_peaks
from misfit_ros.detection.nms import apply_nms
from misfit_ros.frames import Array, get_image_size
from misfit_ros.imaging.resizing import resize_image

REFERENCE_PIXEL_COUNT = 640 * 512
"""The sensor resolution at which the network was trained."""
MAX_UPSAMPLING = 3
PYRAMID_FACTOR = 3
MIN_COARSE_BOX_PX = 28
"""The minimum box length that is accepted from a downsampled pyramid level, in that level's pixels."""
MAX_NETWORK_BOX_PX = 110
"""The longest box that the network was trained on."""
MAX_PERSON_PX = 300
"""Pyramid levels are added until a person of this length is within the network's range."""
MAX_NATIVE_BOX_PX = 11
"""The maximum box length accepted at a large sensor's native resolution; longer boxes come from the reference scale."""
LABEL_MARGIN_PX = 4
"""The margin by which labelled boxes exceed their people. It is not scaled up with a box from a downsampled level."""


def detect_multiscale(
    run_network: DetectorRunner, grey: Array, score_threshold: float, min_score: float = MIN_SCORE
) -> Detections:
    """Detect people of at least `min_score` at every pyramid level of the white-hot uint8 image `grey`.

    The levels are merged by `apply_nms`, which takes `score_threshold`.
    """
    level_detections, size = [], np.array(get_image_size(grey))
    for image, min_box_px, max_box_px in build_image_pyramid(grey):
        peaks = find_peaks(run_network, image, min_score)
        peaks = peaks[(peaks.sizes.max(axis=1) >= min_box_px) & (peaks.sizes.max(axis=1) <= max_box_px)]
        scale = size / get_image_size(image)
        centres = ((peaks.centres + 0.5) * scale - 0.5).clip(0, size - 1)
        margins_px = np.minimum(LABEL_MARGIN_PX, peaks.sizes / 2)
        excess_px = margins_px * (PYRAMID_FACTOR - 1) / PYRAMID_FACTOR * scale * bool(min_box_px)
        is_oversized = peaks.sizes.max(axis=1) > MAX_NETWORK_BOX_PX  # the next level predicts a more accurate box
        scores = peaks.scores * (1 - 0.1 * is_oversized)
        level_detections.append(Detections(centres, peaks.sizes * scale - excess_px, scores))
    return apply_nms(Detections.concatenate(*level_detections), score_threshold)


def resize_to_reference_scale(grey: Array) -> Array:
    """Resize `grey` to about REFERENCE_PIXEL_COUNT pixels. Upsampling is in steps of 0.5, up to MAX_UPSAMPLING."""
    scale = (REFERENCE_PIXEL_COUNT / grey.size) ** 0.5
    scale = min(int(2 * scale + 0.1) / 2, MAX_UPSAMPLING) if scale > 0.95 else 1 if scale > 0.7 else scale
    if scale == 1:
        return grey
    size = max(round(scale * grey.shape[1]), 1), max(round(scale * grey.shape[0]), 1)
    return cv2.resize(grey, size, interpolation=cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA)


def build_image_pyramid(grey: Array) -> Iterator[tuple[Array, float, float]]:
    """Yield each pyramid level of `grey`, finest first, with the minimum and maximum box length accepted from it."""
    image = resize_to_reference_scale(grey)
    if image.size < grey.size:
        native = grey if len(grey) <= 2.5 * len(image) else resize_image(grey, (2 * image.shape[1], 2 * len(image)))
        yield native, 0, MAX_NATIVE_BOX_PX
    yield image, 0, math.inf
    while (
        min(image.shape) >= 2 * PYRAMID_FACTOR * MIN_COARSE_BOX_PX
        and MAX_NETWORK_BOX_PX * len(grey) / len(image) < MAX_PERSON_PX
    ):
        image = resize_image(image, (image.shape[1] // PYRAMID_FACTOR, len(image) // PYRAMID_FACTOR))
        yield image, MIN_COARSE_BOX_PX, math.inf
