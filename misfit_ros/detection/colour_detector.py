"""Detection of clothing in visible images, as compact regions whose colour is rare in the scene and in the flight."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from misfit_ros.detection.boxes import Detections
from misfit_ros.detection.clothing_patches import extract_patches, normalise_patches
from misfit_ros.detection.colour_rarity import (
    BIN_COUNT,
    RARITY_SCALE,
    compute_colour_bins,
    compute_rarity_table,
    look_up_rarities,
)
from misfit_ros.detection.colour_regions import ColourRegions, find_colour_regions
from misfit_ros.frames import Array
from misfit_ros.inference.onnx_runner import OnnxRunner
from misfit_ros.inference.weights import read_weights
from misfit_ros.networks.constants import MAX_SHAPE_EVIDENCE
from misfit_ros.settings.colours import COLOUR_RANGES, ColourRange

BLOCK_SIZE_PX = 2
"""Pixels are averaged in blocks of this side, which is the resolution at which cameras and codecs store colour."""
STATISTICS_STRIDE = 4
"""The scene's colours are sampled every this many blocks, as means of 2 x 2 blocks, so that specks do not count."""
MIN_IMAGE_SIDE_PX = 32
FLIGHT_WINDOW_COUNT = 100
"""The number of searches over which the flight's rarity of each colour is averaged."""
MAX_COLOUR_DETECTIONS, MAX_CANDIDATES = 16, 48
MIN_EVIDENCE, STRONG_EVIDENCE = 2.5, 8.2
"""The evidence from its colour from which a region is classified, and from which it counts towards a group."""
MAX_GROUP_SIZE, GROUP_COLOUR_DISTANCE = 6, 60
"""More regions than this, within this RGB distance of one colour, are increasingly likely to be flowers."""
THRESHOLD_EVIDENCE, EVIDENCE_PER_LOGIT, THRESHOLD_LOGIT = 7.7, 3.0, 0.32
"""The evidence that scores the default threshold of 0.58, whose logit is THRESHOLD_LOGIT, and the score's slope."""
FAVOURED_EVIDENCE, NATURAL_EVIDENCE = 3.0, -1.7
"""The evidence added for a colour that `hot_spots.colours` names, and otherwise for one in NATURAL_COLOURS."""
NATURAL_COLOURS = (
    ColourRange((8, 140), (0, 0.7), (0, 1)),
    ColourRange((8, 140), (0, 1), (0, 0.6)),
    ColourRange((180, 240), (0, 0.25), (0, 1)),
)
"""Soil, dry grass and foliage, which are duller or darker than high-visibility clothing, and sky-lit rock or snow."""


class ClothingCandidates(NamedTuple):
    """The N regions with the most evidence from their colour. Boxes are in the visible image's pixels."""

    centres: Array
    sizes: Array
    colours: Array
    evidence: Array
    max_shape_evidence: Array
    """The most that the classifier may add. It sees one patch, and so cannot recognise a field of flowers or noise."""
    patches: Array
    """The clothing classifier's uint8 input for each region."""


class ColourDetector:
    """Finds regions of rare colour in a stream of visible images, and learns which colours the flight has shown."""

    def __init__(self) -> None:
        self._flight_rarities, self._search_count = np.zeros(BIN_COUNT, np.float32), 0
        self._classifier = _load_classifier()

    def detect_clothing(self, visible: Array, min_score: float, favoured_colours: str = "") -> Detections:
        """Return the regions of the H x W x 3 RGB uint8 `visible` that score at least `min_score`, in its pixels.

        `favoured_colours` is a value of `hot_spots.colours`.
        """
        if min(visible.shape[:2]) < MIN_IMAGE_SIDE_PX:
            return Detections(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0))
        centres, sizes, colours, evidence, max_shape_evidence, patches = self.find_candidates(visible, favoured_colours)
        evidence = evidence + np.minimum(_classify_patches(self._classifier, patches), max_shape_evidence)
        scores = 1 / (1 + np.exp((THRESHOLD_EVIDENCE - evidence) / EVIDENCE_PER_LOGIT - THRESHOLD_LOGIT))
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]
        return _suppress_duplicates(Detections(centres, sizes, scores)[order], colours[order])

    def find_candidates(self, visible: Array, favoured_colours: str = "") -> ClothingCandidates:
        """Return the regions of `visible` that are worth classifying, and add its colours to the flight's."""
        height, width = (length // BLOCK_SIZE_PX for length in visible.shape[:2])
        whole_blocks = visible[: height * BLOCK_SIZE_PX, : width * BLOCK_SIZE_PX]
        image = cv2.resize(whole_blocks, (width, height), interpolation=cv2.INTER_AREA)
        bins = compute_colour_bins(image)
        samples = cv2.resize(image, (width // STATISTICS_STRIDE, height // STATISTICS_STRIDE))
        rarity_table = self._combine_with_flight(compute_rarity_table(compute_colour_bins(samples)))
        regions = find_colour_regions(image, bins, rarities := look_up_rarities(rarity_table, bins))
        # Most blocks have no rarity, unless they differ from the samples by noise, which then surrounds every region.
        noise_rarity = np.median(rarities[::16, ::16]) / RARITY_SCALE
        regions = regions._replace(surround_rarities=regions.surround_rarities + noise_rarity)
        evidence = _compute_evidence(regions) + _compute_colour_prior(regions.colours, favoured_colours)
        repetition_penalty = _compute_repetition_penalty(regions.colours, evidence >= STRONG_EVIDENCE)
        evidence -= repetition_penalty
        order = np.argsort(-evidence, kind="stable")[: min(np.count_nonzero(evidence >= MIN_EVIDENCE), MAX_CANDIDATES)]
        centres, sizes = regions.centres[order], regions.sizes[order]
        return ClothingCandidates(
            (centres + 0.5) * BLOCK_SIZE_PX - 0.5,
            sizes * BLOCK_SIZE_PX,
            regions.colours[order],
            evidence[order],
            np.maximum(MAX_SHAPE_EVIDENCE - repetition_penalty[order] - 2 * noise_rarity, 0),
            extract_patches(image, centres, sizes),
        )

    def _combine_with_flight(self, scene_rarities: Array) -> Array:
        """Add the uint8 table `scene_rarities` to the flight's mean, and lower it where the flight's is lower.

        A colour keeps at least half of its rarity, so that earlier sky or red cars cannot hide a jacket.
        """
        self._search_count = min(self._search_count + 1, FLIGHT_WINDOW_COUNT)
        self._flight_rarities += (scene_rarities - self._flight_rarities) / self._search_count
        return np.minimum(scene_rarities, ((scene_rarities + self._flight_rarities + 1) / 2).astype(np.uint8))


@cache
def _load_classifier() -> OnnxRunner:
    return OnnxRunner(read_weights("clothing", ["clothing_classifier"]))


def _classify_patches(classifier: OnnxRunner, patches: Array) -> Array:
    """Return the evidence that the shape and texture in each of `patches` add."""
    if not len(patches):
        return np.zeros(0)
    stacked = np.concatenate(normalise_patches(patches)).transpose(2, 0, 1)
    return classifier(np.ascontiguousarray(stacked)[None])[0].ravel()


def _compute_evidence(regions: ColourRegions) -> Array:
    """Return each region's log-odds of being clothing, up to a constant.

    The weights are rounded from a logistic regression of synthetic people against woodland. That of the texture is
    reduced, because real clothing has more folds and seams.
    """
    return (
        1.9 * np.log(regions.rarities)
        + 2.5 * np.log1p(regions.contrasts)
        - 1.9 * np.log(regions.surround_rarities + 0.3)
        + 2.0 * np.log(regions.fill_ratios)
        - 3.5 * regions.textures
        + 0.3 * np.log(regions.sizes.max(axis=1).clip(max=10))
    )


def _compute_colour_prior(colours: Array, favoured_colours: str) -> Array:
    """Return the evidence that each of N x 3 RGB `colours`, from 0 to 255, adds.

    A dark colour is less likely to be clothing, because shadows take unusual tints from the sky and from noise.
    """
    if not len(colours):
        return np.zeros(0)
    hsv = cv2.cvtColor(colours[None].astype(np.float32) / 255, cv2.COLOR_RGB2HSV)[0].clip(0, (360, 1, 1))
    is_natural = np.any([_is_in_range(hsv, colour_range) for colour_range in NATURAL_COLOURS], axis=0)
    prior = NATURAL_EVIDENCE * is_natural + 2.0 * np.log(hsv[:, 2] + 0.1)
    for name in filter(None, favoured_colours.split(", ")):
        prior[_is_in_range(hsv, COLOUR_RANGES[name])] = FAVOURED_EVIDENCE
    return prior


def _compute_repetition_penalty(colours: Array, strong_mask: Array) -> Array:
    """Return the evidence that each of N x 3 RGB `colours` loses if many of those in `strong_mask` resemble it.

    This rejects flowers that are too small and sparse to appear in the scene's samples.
    """
    counts = (np.linalg.norm(colours[:, None] - colours[strong_mask], axis=2) < GROUP_COLOUR_DISTANCE).sum(axis=1)
    return 3 * np.log(np.maximum(counts / MAX_GROUP_SIZE, 1))


def _is_in_range(hsv: Array, colour_range: ColourRange) -> Array:
    """Return whether each of N x 3 `hsv` colours, with the hue in degrees, is within `colour_range`."""
    minima, maxima = np.transpose(colour_range)
    offsets = hsv - minima
    offsets[:, 0] %= 360
    return ((offsets >= 0) & (offsets <= maxima - minima)).all(axis=1)


def _suppress_duplicates(detections: Detections, colours: Array) -> Detections:
    """Drop each detection that nearly touches a better one and is part of it, and limit their number.

    It is a part if their N x 3 RGB `colours` have a similar hue, or if it is at most half as long.
    """
    chromas = colours - colours.mean(axis=1, keepdims=True)
    chromas /= np.linalg.norm(chromas, axis=1, keepdims=True) + 1
    centres, sizes = detections.centres, detections.sizes
    gaps_px = (np.abs(centres[:, None] - centres) - (sizes[:, None] + sizes) / 2).max(axis=2)
    lengths_px = sizes.max(axis=1)
    is_adjacent = gaps_px < np.minimum(lengths_px[:, None], lengths_px) / 2
    is_part = is_adjacent & ((chromas @ chromas.T > 0.5) | (lengths_px[:, None] <= lengths_px / 2))
    return detections[np.flatnonzero(~np.tril(is_part, -1).any(axis=1))[:MAX_COLOUR_DETECTIONS]]
