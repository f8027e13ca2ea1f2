"""Non-maximum suppression for people, who may stand close together or contain detections of their own limbs."""

import numpy as np

from misfit_ros.detection.boxes import Detections, compute_intersection_areas

NMS_IOU_THRESHOLD = 0.45
"""People who sit shoulder to shoulder have a lower IoU than this, so both are kept."""
MIN_NEAR_PERSON_PX = 56
"""A box at least this long is large enough for its head, hands or feet to be detected separately."""


def apply_nms(detections: Detections, score_threshold: float) -> Detections:
    """Suppress boxes whose IoU with a higher-scoring box exceeds NMS_IOU_THRESHOLD, and nested duplicates.

    A box that contains two higher-scoring boxes of at least `score_threshold` is a group, and is suppressed. Otherwise,
    a box of MIN_NEAR_PERSON_PX or more that reaches `score_threshold` suppresses the lower-scoring boxes inside it.
    """
    centres, scores, areas = detections.centres, detections.scores, detections.sizes.prod(axis=1)
    intersections = compute_intersection_areas(detections.boxes, detections.boxes)
    smaller_areas, larger_areas = np.minimum(areas[:, None], areas), np.maximum(areas[:, None], areas)
    is_nested = intersections > 0.75 * smaller_areas
    is_similar = (larger_areas < 3 * smaller_areas) | (np.abs(centres[:, None] - centres) < 3).all(axis=2)
    unions = areas[:, None] + areas - intersections
    is_duplicate = (intersections > NMS_IOU_THRESHOLD * unions) | (is_nested & is_similar)
    keep_mask = np.ones(len(scores), bool)
    for index in np.flatnonzero(np.triu(is_duplicate, 1).any(axis=1)):
        keep_mask[index + 1 :] &= ~(is_duplicate[index, index + 1 :] & keep_mask[index])

    contains = is_nested & (areas[:, None] > areas) & keep_mask & keep_mask[:, None]
    is_outscored = (scores > scores[:, None]) & (scores >= score_threshold)
    keep_mask &= (contains & is_outscored).sum(axis=1) < 2
    is_near_person = keep_mask & (detections.sizes.max(axis=1) >= MIN_NEAR_PERSON_PX) & (scores >= score_threshold)
    return detections[keep_mask & ~(contains & ~is_outscored & is_near_person[:, None]).any(axis=0)]
