"""The inputs that make people the brightest part of a fused image: their silhouettes, and headroom above the scene."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from misfit_ros.frames import SECOND_NS, Array
from misfit_ros.imaging.silhouettes import render_silhouettes

MAX_COMPRESSION = 0.36
"""The fraction of the luma above the knee that is removed by day, which brings white down to 192."""
COMPRESSION_LUMA_RANGE = 35, 70
"""The mean visible luma up to which a scene needs no headroom, and from which it gets all of it."""
MAX_PERSON_LEVEL, PERSON_LEVEL_MARGIN = 250, 70
"""People are raised to this margin above the scene's highlights, up to the maximum. Both are in grey levels."""
SCORE_RATIO_RANGE = 0.6, 1.15
"""The ratios of a score to the score threshold between which a silhouette's strength rises from 0 to 1."""
SCENE_TIME_CONSTANT_S, FADE_IN_TIME_CONSTANT_S, FADE_OUT_TIME_CONSTANT_S = 0.5, 0.12, 0.3
MIN_STRENGTH = 0.02
SAMPLES_PER_ROW = 96


class ScoredBox(Protocol):
    """A box in thermal pixels. `track_id` is 0 for a detection that belongs to no track."""

    @property
    def track_id(self) -> int: ...
    @property
    def centre(self) -> tuple[float, float]: ...
    @property
    def size(self) -> tuple[float, float]: ...
    @property
    def score(self) -> float: ...


@dataclass(frozen=True, eq=False)
class Emphasis:
    """The person emphasis of one frame."""

    silhouettes: Array
    """A uint8 image on the thermal grid: the soft silhouettes, each scaled by its score and `person_emphasis`."""
    compression: float = 0.0
    """The fraction of the visible luma above the knee that is removed."""
    person_level: float = 0.0
    """The luma, from 0 to 1, to which a full silhouette is raised."""

    def get_parameters(self) -> Array:
        """Return `compression` and `person_level` as a float32 array."""
        return np.array([self.compression, self.person_level], np.float32)


class EmphasisEstimator:
    """Computes each frame's `Emphasis`, low-pass filtered over time so that the fused image does not flicker."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Treat the next frame as a still photo, which is not filtered."""
        self._stamp_ns: int | None = None
        self._scene_levels: Array = np.zeros(2)
        self._strengths: dict[int, float] = {}

    def update(
        self,
        images: tuple[Array, Array],
        stamp_ns: int,
        detected: Sequence[ScoredBox],
        predicted: Sequence[ScoredBox],
        score_threshold: float,
        weight: float,
    ) -> Emphasis:
        """Compute the emphasis of `images`, the RGB visible image and the white-hot uint8 thermal image.

        The silhouette of a `detected` track fades in, and that of a `predicted` one, which this frame did not detect,
        fades out. A detection without a track is used only in a still photo. `weight` is `person_emphasis`.
        """
        elapsed_s = math.inf if self._stamp_ns is None else abs(stamp_ns - self._stamp_ns) / SECOND_NS
        self._stamp_ns = stamp_ns
        time_constants_s = np.array([SCENE_TIME_CONSTANT_S, FADE_IN_TIME_CONSTANT_S, FADE_OUT_TIME_CONSTANT_S])
        scene_gain, fade_in_gain, fade_out_gain = 1 - np.exp(-elapsed_s / time_constants_s)
        self._scene_levels = self._scene_levels + scene_gain * (measure_scene_levels(*images) - self._scene_levels)
        boxes = [box for box in detected if box.track_id or elapsed_s == math.inf]
        targets = np.interp([box.score / score_threshold for box in boxes], SCORE_RATIO_RANGE, (0, 1))
        boxes += predicted
        strengths = np.array([self._strengths.get(box.track_id, 0.0) for box in boxes])
        changes = np.append(targets, np.zeros(len(predicted))) - strengths
        strengths += np.where(changes > 0, fade_in_gain, fade_out_gain) * changes
        strengths[strengths < MIN_STRENGTH] = 0
        self._strengths = {box.track_id: strength for box, strength in zip(boxes, strengths.tolist(), strict=True)}
        centres, sizes = np.reshape([(box.centre, box.size) for box in boxes], (-1, 2, 2)).transpose(1, 0, 2)
        mean_luma, highlight_level = self._scene_levels.tolist()
        return Emphasis(
            render_silhouettes(images[1], centres, sizes, weight * strengths),
            weight * compute_compression(mean_luma),
            min(highlight_level + PERSON_LEVEL_MARGIN, MAX_PERSON_LEVEL) / 255,
        )


def compute_compression(mean_luma: float) -> float:
    """Return the highlight compression of a scene whose visible image has `mean_luma`, from 0 to 255."""
    return float(np.interp(mean_luma, COMPRESSION_LUMA_RANGE, (0, MAX_COMPRESSION)))


def measure_scene_levels(visible: Array, thermal: Array) -> Array:
    """Return the mean visible luma, and the highlight level: the brighter camera's mean plus two deviations."""
    luma, thermal = (
        np.ascontiguousarray(image[::step, ::step])
        for image in (visible, thermal)
        for step in [max(image.shape[1] // SAMPLES_PER_ROW, 1)]
    )
    statistics = np.reshape(
        [cv2.meanStdDev(image) for image in (cv2.cvtColor(luma, cv2.COLOR_RGB2GRAY), thermal)], (2, 2)
    )
    return np.array([statistics[0, 0], (statistics @ (1, 2)).max()])
