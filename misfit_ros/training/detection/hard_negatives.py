"""Hard negative mining: finds the initial detector's false positives, so that fine-tuning can oversample them."""

import cv2
import numpy as np

from misfit_ros.datasets.labels import IMAGE_CACHE_SIZE, AnnotatedImage
from misfit_ros.detection import PersonDetector
from misfit_ros.detection.decoding import find_peaks
from misfit_ros.frames import Array

MAX_HARD_NEGATIVES, MIN_SCORE = 7, 0.1
SCALES = (1.0, 0.55)


class HardNegativeMiner:
    """Finds and caches the false positives of the detector in `weights`, a shipped model's name or a file path."""

    def __init__(self, weights: str) -> None:
        self._weights = weights
        self._detector: PersonDetector | None = None
        """Created on first use, because a detector cannot be pickled for the data loader's workers."""
        self._cache: dict[AnnotatedImage, Array] = {}

    def __call__(self, sample: AnnotatedImage) -> Array:
        """Return the N x 2 (x, y) pixel positions of up to MAX_HARD_NEGATIVES false positives, highest score first."""
        if sample not in self._cache:
            if len(self._cache) > 2 * IMAGE_CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
            self._cache[sample] = self._find_false_positives(sample)
        return self._cache[sample]

    def _find_false_positives(self, sample: AnnotatedImage) -> Array:
        self._detector = self._detector or PersonDetector(self._weights)
        peaks = []
        for scale in SCALES:
            image = cv2.resize(sample.grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            detections = find_peaks(self._detector.run_network, image, MIN_SCORE)
            peaks.append(np.column_stack([detections.centres / scale, detections.scores]))
        candidates, boxes = np.vstack(peaks), np.vstack([sample.person_boxes, sample.ignore_boxes])
        candidates = candidates[
            ~(np.abs(candidates[:, None, :2] - boxes[:, :2]) < boxes[:, 2:] / 2 + 4).all(axis=2).any(axis=1)
        ]
        return candidates[np.argsort(-candidates[:, 2], kind="stable")[:MAX_HARD_NEGATIVES], :2]
