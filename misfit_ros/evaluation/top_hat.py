"""Baseline detector for comparison with the network: a white top-hat filter, which finds local thermal maxima."""

import cv2
import numpy as np

from misfit_ros.detection import Detections
from misfit_ros.detection.boxes import MAX_DETECTIONS
from misfit_ros.detection.multiscale import resize_to_reference_scale
from misfit_ros.frames import Array

KERNEL_SIDE_PX = 25


def detect_with_top_hat(grey: Array) -> Detections:
    """Detect local maxima of the smoothed white top-hat transform of the uint8 thermal image `grey`.

    A detection's score is its height above the morphologically opened image, divided by 255.
    """
    image = resize_to_reference_scale(grey)
    kernel = np.ones((KERNEL_SIDE_PX, KERNEL_SIDE_PX), np.uint8)
    response = cv2.GaussianBlur(cv2.morphologyEx(image, cv2.MORPH_TOPHAT, kernel).astype(np.float32), (0, 0), 2)
    rows, columns = np.nonzero((response == cv2.dilate(response, kernel)) & (response > 5))
    top_indices, scale = np.argsort(-response[rows, columns], kind="stable")[:MAX_DETECTIONS], len(grey) / len(image)
    centres = (np.column_stack([columns, rows])[top_indices] + 0.5) * scale - 0.5
    return Detections(
        centres, np.full(centres.shape, 0.7 * KERNEL_SIDE_PX * scale), response[rows, columns][top_indices] / 255
    )
