"""The detection stage of the pipeline."""

import numpy as np

from misfit_ros.alignment import AlignmentState
from misfit_ros.detection.boxes import Detections
from misfit_ros.detection.highlights import linearize_highlights
from misfit_ros.detection.multiscale import detect_multiscale
from misfit_ros.detection.nms import apply_nms
from misfit_ros.detection.polarity import PolarityEstimator
from misfit_ros.detection.sunlight import penalize_sunlit_detections
from misfit_ros.frames import Array
from misfit_ros.imaging.thermal import is_polarity_unknown
from misfit_ros.inference.detector_runner import create_detector_runner
from misfit_ros.inference.weights import DETECTOR_ARCHITECTURES, read_weights
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.settings.groups import HotSpotSettings

SHIPPED_DETECTOR_NAMES = {"small": "hot_spots", "large": "hot_spots_large"}


def select_detector_weights(settings: HotSpotSettings, *, prefer_large: bool) -> str:
    """Return the path or the shipped name of the detector that `settings` selects. `prefer_large` resolves `auto`."""
    automatic_model = "large" if prefer_large else "small"
    return settings.weights or SHIPPED_DETECTOR_NAMES[automatic_model if settings.model == "auto" else settings.model]


def get_score_threshold(sensitivity: float) -> float:
    """Map `hot_spots.sensitivity` (0 to 1) to the minimum detection score that starts a track."""
    return float(np.interp(sensitivity, (0, 0.5, 1), (0.8, 0.58, 0.1)))


class PersonDetector:
    """Runs a detector network on aligned pairs, and estimates the polarity of 8-bit thermal images with it."""

    def __init__(self, weights: str = "", thread_count: int = 1, device: str = "cpu", *, live: bool = False) -> None:
        """`weights` is a path or a shipped name; by default the small detector. If `live`, no frame waits for a GPU."""
        stored_weights = read_weights(weights or SHIPPED_DETECTOR_NAMES["small"], DETECTOR_ARCHITECTURES)
        self._polarity = PolarityEstimator(create_detector_runner(stored_weights, thread_count, device, live=live))

    def reset(self) -> None:
        """Discard the polarity estimate."""
        self._polarity.reset()

    def is_black_hot(self, grey: Array, stamp_ns: int) -> bool:
        """Update the polarity estimate with the uint8 image `grey`, and return whether the stream is black-hot."""
        return self._polarity.is_black_hot(grey, stamp_ns)

    def run_network(self, batch: Array) -> Array:
        """Map a 1 x 1 x H x W float32 image from 0 to 1 to the network's 1 x C x H/4 x W/4 output maps."""
        return self._polarity.run_network(batch)

    def detect_people(self, aligned: AlignedPair, score_threshold: float, min_score: float) -> Detections:
        """Return the detections in the thermal image that score at least `min_score`.

        `score_threshold` is the score that starts a track, which non-maximum suppression uses. Where the visible image
        shows that a detection is sunlit ground, its score is then reduced.
        """
        grey = aligned.thermal_grey
        linear_grey = linearize_highlights(grey, aligned.thermal)
        detections = detect_multiscale(self.run_network, linear_grey, score_threshold, min_score)
        if is_polarity_unknown(aligned.thermal, aligned.settings.thermal) and self._polarity.is_uncertain:
            # A wrong polarity estimate must not lose a person who scores higher in the inverted image.
            inverted_min_score = max(score_threshold, detections.scores.max(initial=0) - 0.05)
            inverted_detections = detect_multiscale(self.run_network, ~grey, score_threshold, inverted_min_score)
            detections = apply_nms(Detections.concatenate(detections, inverted_detections), score_threshold)
        if aligned.usable and aligned.alignment.state in (AlignmentState.TRACKING, AlignmentState.FIXED):
            return penalize_sunlit_detections(detections, grey, aligned.visible, aligned.alignment.to_visible)
        return detections
