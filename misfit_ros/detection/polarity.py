"""Estimating whether an 8-bit thermal stream is white-hot or black-hot."""

import logging

import numpy as np

from misfit_ros.detection.decoding import DetectorRunner, compute_output_maps
from misfit_ros.detection.multiscale import resize_to_reference_scale
from misfit_ros.frames import SECOND_NS, Array

log = logging.getLogger(__name__)
UPDATE_INTERVAL_NS = SECOND_NS // 2
BLACK_HOT_THRESHOLD, WHITE_HOT_THRESHOLD = 3.0, -0.5
"""Hysteresis thresholds on the smoothed evidence, in logits. The initial state is white-hot, as most cameras are."""
UNCERTAINTY_THRESHOLD = 1.5
"""Above this evidence the inverted image is searched too, although the stream still counts as white-hot."""
MIN_PERSON_LOGIT = 0.3
"""A maximum score logit below this is no evidence of a person."""


class PolarityEstimator:
    """Classifies a stream's polarity by running the detector network on an image and its inverse twice a second."""

    def __init__(self, run_network: DetectorRunner) -> None:
        self._run_network = run_network
        self.reset()

    def reset(self) -> None:
        self._is_black_hot = False
        self._evidence: float | None = None
        self._last_update_ns: int | None = None
        self._output_cache: list[tuple[Array, Array]] = []

    @property
    def is_uncertain(self) -> bool:
        """Whether the detector should search both polarities."""
        return self._is_black_hot or (self._evidence or 0) > UNCERTAINTY_THRESHOLD

    def run_network(self, batch: Array) -> Array:
        """Return the network's output for `batch`, reusing it if this frame's polarity update has computed it."""
        cached = next((maps for cached_batch, maps in self._output_cache if np.array_equal(cached_batch, batch)), None)
        return self._run_network(batch) if cached is None else cached

    def is_black_hot(self, grey: Array, stamp_ns: int) -> bool:
        """Return whether the stream is black-hot, after updating the estimate from `grey` if an update is due."""
        self._output_cache = []
        if self._last_update_ns is None or not 0 < stamp_ns - self._last_update_ns < UPDATE_INTERVAL_NS:
            self._last_update_ns = stamp_ns
            evidence = compute_black_hot_evidence(self._run_and_cache, grey)
            self._evidence = smoothed = evidence if self._evidence is None else (self._evidence + evidence) / 2
            if smoothed < WHITE_HOT_THRESHOLD if self._is_black_hot else smoothed > BLACK_HOT_THRESHOLD:
                self._is_black_hot = not self._is_black_hot
                polarity = "black_hot" if self._is_black_hot else "white_hot"
                log.warning("the thermal polarity was detected as %s; if that is wrong, set thermal.polarity", polarity)
        return self._is_black_hot

    def _run_and_cache(self, batch: Array) -> Array:
        self._output_cache.append((batch, maps := self._run_network(batch)))
        return maps


def compute_black_hot_evidence(run_network: DetectorRunner, grey: Array) -> float:
    """Return a logit that is positive if the uint8 image `grey` is black-hot.

    It sums three comparisons of the image with its inverse: the network's polarity channel, the highest person score,
    and the median brightness. It is 0 for a version 1 network, which has no polarity channel.
    """
    image = resize_to_reference_scale(grey)
    maps = compute_output_maps(run_network, image)
    if len(maps) < 6:
        return 0.0
    inverted_maps = compute_output_maps(run_network, ~image)
    person_evidence = max(inverted_maps[0].max(), MIN_PERSON_LOGIT) - max(maps[0].max(), MIN_PERSON_LOGIT)
    brightness_evidence = (np.median(image[::8, ::8]) - 127.5) / 64  # most pixels lie at the cold end of the range
    return float((maps[5] - inverted_maps[5]).mean() / 2 + person_evidence + brightness_evidence)
