"""Metrics of labelled people in a fused image: whether they draw the eye, and what false colour competes with them."""

import math

import cv2
import numpy as np

from misfit_ros.evaluation.person_labels import MIN_PERSON_AREA_PX, LabelledPeople
from misfit_ros.evaluation.visibility import MIN_VISIBLE_DELTA_E, convert_to_lab
from misfit_ros.frames import Array, get_image_size
from misfit_ros.preprocessing.aligned_pair import AlignedPair

MAX_WIDTH_PX = 960
"""Wider images are measured at this width, to which the following lengths refer."""
CENTRE_SIGMA_PX, SURROUND_SIGMA_PX = 2, 10
PEAK_RADIUS_PX, PERSON_MARGIN_PX, COVERAGE_MARGIN_PX = 10, 10, 20
MAX_DISTRACTOR_COUNT = 3
"""A person is salient if at most this many peaks elsewhere are as strong as their own."""
STRONG_DELTA_E, MIN_PATCH_AREA_PX = 20.0, 9
SURROUND_RADIUS_PX = 12


class PersonScorer:
    """Scores any number of fused images of one pair against its labelled people, where both cameras see."""

    def __init__(self, aligned: AlignedPair, people: LabelledPeople) -> None:
        width, height = get_image_size(aligned.visible)
        scale = min(MAX_WIDTH_PX / width, 1)
        self._size = size = max(round(scale * width), 1), max(round(scale * height), 1)
        self._person_mask = people.mask
        self._coverage = aligned.mesh.compute_edge_distance_px(*aligned.mesh.compute_remap_coordinates(size)) >= 0
        self._thermal = aligned.mesh.warp_image(aligned.thermal_grey, size)
        self._visible_lab = self._resize_to_lab(aligned.visible)
        centre_offset = np.array([0.5, 0.5, 0, 0])
        self._boxes = (people.boxes + centre_offset) * scale - centre_offset
        self._covered_boxes = [
            box
            for box, (x, y) in zip(self._boxes, np.rint(self._boxes[:, :2]).astype(int), strict=True)
            if 0 <= x < size[0] and 0 <= y < size[1] and self._coverage[y, x]
        ]

    @property
    def person_count(self) -> int:
        """The number of people whose centre both cameras see."""
        return len(self._covered_boxes)

    def compute_metrics(self, fused: Array, thermal_attention: Array | None) -> dict[str, float]:
        """Compute the metrics of the RGB image `fused` and its attention map, keyed by their names in the report."""
        lab = self._resize_to_lab(fused)
        centre, surround = (cv2.GaussianBlur(lab, (0, 0), sigma) for sigma in (CENTRE_SIGMA_PX, SURROUND_SIGMA_PX))
        metrics = self._compute_colour_metrics(lab)
        metrics["salient_percent"] = self._compute_top_rank_percent(np.linalg.norm(centre - surround, axis=2))
        if thermal_attention is not None:
            attention = cv2.resize(thermal_attention, self._size).astype(np.float32)
            metrics["attended_percent"] = self._compute_top_rank_percent(
                cv2.GaussianBlur(attention, (0, 0), CENTRE_SIGMA_PX)
            )
        if self._person_mask is not None:
            metrics["seen_percent"] = _compute_seen_percent(fused, self._person_mask)
        return metrics

    def _compute_top_rank_percent(self, strength: Array) -> float:
        """Return the percentage of people whose peak `strength` at most MAX_DISTRACTOR_COUNT background peaks reach.

        A person with no strength at all does not count as ranked, even if the background has no peak either.
        """
        if not self._covered_boxes:
            return math.nan
        background = cv2.erode(self._coverage.view(np.uint8), _create_kernel(COVERAGE_MARGIN_PX))
        for box in self._boxes:
            background[_get_slices(box, PERSON_MARGIN_PX)] = 0
        peak_mask = background & (strength == cv2.dilate(strength, _create_kernel(PEAK_RADIUS_PX)))
        label_count, labels = cv2.connectedComponents(peak_mask)  # a plateau is one peak
        peaks = np.zeros(label_count, np.float32)
        peaks[labels[peak_mask == 1]] = strength[peak_mask == 1]
        cutoff = np.sort(np.append(peaks[1:], np.zeros(MAX_DISTRACTOR_COUNT + 1)))[-MAX_DISTRACTOR_COUNT - 1]
        return 100 * float(np.mean([strength[_get_slices(box)].max() > cutoff for box in self._covered_boxes]))

    def _compute_colour_metrics(self, lab: Array) -> dict[str, float]:
        """Compute the chroma change from the visible image, on the ground and on each person's warmest quarter."""
        chroma_shift = np.linalg.norm((lab - self._visible_lab)[..., 1:], axis=2)
        ground = self._coverage.copy()
        for box in self._boxes:
            ground[_get_slices(box, box[2:].max() / 2)] = False
        patches = cv2.connectedComponentsWithStats((ground & (chroma_shift >= STRONG_DELTA_E)).view(np.uint8))[2][1:]
        clothing_shifts = [
            np.median(chroma_shift[body][self._thermal[body] >= np.percentile(self._thermal[body], 75)])
            for body in map(_get_slices, self._covered_boxes)
        ]
        return {
            "ground_tinted_percent": 100 * float(np.mean(chroma_shift[ground] >= MIN_VISIBLE_DELTA_E))
            if ground.any()
            else math.nan,
            "tinted_patch_count": float((patches[:, cv2.CC_STAT_AREA] >= MIN_PATCH_AREA_PX).sum()),
            "clothing_shift": float(np.median(clothing_shifts)) if clothing_shifts else math.nan,
        }

    def _resize_to_lab(self, rgb: Array) -> Array:
        return convert_to_lab(cv2.resize(rgb, self._size, interpolation=cv2.INTER_AREA))


def _compute_seen_percent(fused: Array, person_mask: Array) -> float:
    """Return the percentage of regions in `person_mask` whose mean colour differs visibly from their surroundings."""
    lab, contrasts = convert_to_lab(fused), []
    _, labels, regions, _ = cv2.connectedComponentsWithStats(person_mask)
    for label in 1 + np.flatnonzero(regions[1:, cv2.CC_STAT_AREA] >= MIN_PERSON_AREA_PX):
        body = (labels == label).view(np.uint8)
        surround = cv2.dilate(body, _create_kernel(SURROUND_RADIUS_PX)) & (1 - person_mask)
        contrasts.append(math.dist(cv2.mean(lab, body), cv2.mean(lab, surround)))
    return 100 * float(np.mean(np.greater_equal(contrasts, MIN_VISIBLE_DELTA_E))) if contrasts else math.nan


def _create_kernel(radius_px: int) -> Array:
    return np.ones((2 * radius_px + 1, 2 * radius_px + 1), np.uint8)


def _get_slices(box: Array, margin_px: float = 0) -> tuple[slice, slice]:
    """Return the row and column slices of the (centre x, centre y, width, height) `box`, grown by `margin_px`."""
    left, top = np.rint(box[:2] - box[2:] / 2 - margin_px).clip(0).astype(int)
    right, bottom = np.rint(box[:2] + box[2:] / 2 + margin_px + 1).clip(0).astype(int)
    return slice(top, bottom), slice(left, right)
