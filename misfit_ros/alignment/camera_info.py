"""Extraction of camera intrinsics from CameraInfo messages."""

import re
from typing import Any

import numpy as np

from misfit_ros.frames import Size

_RECTIFIED_TOPIC_PATTERN = re.compile(r"(?<![a-z])(rect|rectified|undistorted)(?![a-z])")


def parse_camera_info(info: Any, image_topic: str) -> tuple[Size, list[float], list[float], str]:
    """Return the size, K, D and distortion model of the images on `image_topic`, from a ROS 2 or ROS 1 CameraInfo.

    The message describes the full sensor before rectification. If the topic name indicates rectified images, K is taken
    from P and D is empty. The message's region of interest and binning are applied in both cases.
    """
    k, d, p = (np.array(getattr(info, name if hasattr(info, name) else name.upper()), float) for name in "kdp")
    model = info.distortion_model
    if _RECTIFIED_TOPIC_PATTERN.search(image_topic.lower()):
        k, d, model = p.reshape(3, 4)[:, :3] if p.any() else k, d[:0], "plumb_bob"
    roi, binning = info.roi, np.maximum([info.binning_x, info.binning_y], 1).astype(int)
    width, height = np.array([roi.width or info.width, roi.height or info.height], int) // binning
    k = k.reshape(3, 3).copy()
    if k.any():
        k[:2, 2] += 0.5 - np.array([roi.x_offset, roi.y_offset])
        k[:2] /= binning[:, None]
        k[:2, 2] -= 0.5
    return (int(width), int(height)), k.ravel().tolist(), d.tolist(), model
