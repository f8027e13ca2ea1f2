"""Registering two thermal photos of the same ground by ORB features and RANSAC, at any translation or rotation."""

from functools import cached_property

import cv2
import numpy as np

from misfit_ros.detection.multiscale import resize_to_reference_scale
from misfit_ros.frames import Array

MAX_FEATURES = 700
MIN_INLIERS = 20
PYRAMID_FACTOR, PYRAMID_LEVEL_COUNT = 1.3, 3
"""The feature pyramid, which matches photos whose scales differ by up to a factor of about 2."""


class PhotoFeatures:
    """The ORB features of one uint8 image, computed on first use."""

    def __init__(self, grey: Array) -> None:
        self._grey = grey

    def estimate_homography(self, previous: "PhotoFeatures") -> Array | None:
        """Return the homography from `previous`'s pixels to this photo's, or None if they overlap too little."""
        (source_points, source_descriptors), (points, descriptors) = previous._features, self._features
        if source_descriptors is None or descriptors is None or min(len(source_points), len(points)) < MIN_INLIERS:
            return None
        neighbours = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(source_descriptors, descriptors, k=2)
        matches = np.array(
            [(best.queryIdx, best.trainIdx) for best, second in neighbours if best.distance < 0.8 * second.distance]
        )
        if len(matches) < MIN_INLIERS:
            return None
        homography, inliers = cv2.findHomography(source_points[matches[:, 0]], points[matches[:, 1]], cv2.RANSAC, 5.0)
        if homography is None or inliers.sum() < MIN_INLIERS or not 0.1 < np.linalg.det(homography[:2, :2]) < 10:
            return None
        return np.asarray(homography)

    @cached_property
    def _features(self) -> tuple[Array, Array | None]:
        """N x 2 keypoints in the photo's pixels, and their descriptors (None if there are no keypoints)."""
        image = resize_to_reference_scale(self._grey)
        if min(image.shape) <= 64:
            return np.empty((0, 2)), None
        orb = cv2.ORB_create(  # type: ignore[attr-defined]
            MAX_FEATURES, PYRAMID_FACTOR, PYRAMID_LEVEL_COUNT, scoreType=cv2.ORB_FAST_SCORE, fastThreshold=8
        )
        keypoints, descriptors = orb.detectAndCompute(image, None)
        points = np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2))
        return (points + 0.5) * len(self._grey) / len(image) - 0.5, descriptors
