"""Matching one frame's detections to existing tracks by global assignment."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from misfit_ros.detection import Detections
from misfit_ros.detection.nms import MIN_NEAR_PERSON_PX
from misfit_ros.frames import Array
from misfit_ros.tracking.track import Track

MAX_SIZE_RATIO = 2.2
"""The largest ratio of a detection's length to its track's, so that a near person does not take a small target's id."""
LOG_SIZE_DEVIATION = 0.25
MAX_GATE_LENGTHS = 2.75
"""The largest distance gate, in box lengths, however long the track has been undetected."""
GATE_MARGIN_PX = 8
"""Added to every gate, for the error of the camera motion estimate."""
OSD_GATE_PX = 4
"""The gate of an OSD track, which is small so that a passing person is not matched to it."""
UNMATCHED_COST = 20.0
"""The cost of leaving a detection unmatched. Were it unlimited, two poor matches would displace one good match."""


def match_detections(
    detections: Detections, indices: Array, tracks: list[Track], gate_scale: float = 1.0
) -> dict[int, Track]:
    """Assign the detections at `indices` to `tracks` at the least total cost; return each matched index's track.

    The cost is the negative log-likelihood of the detection's position and size under the track's prediction. A pair
    is allowed within four standard deviations, times `gate_scale`, and within MAX_SIZE_RATIO.
    """
    if not (len(indices) and tracks):
        return {}
    predicted = np.array([track.predicted_centre for track in tracks])
    deviations, scales, lengths = np.transpose(
        [(track.innovation_deviation_px, track.motion_scale_px, track.reference_length_px) for track in tracks]
    )
    distances = np.linalg.norm(detections.centres[indices, None] - predicted, axis=2)
    log_size_ratios = np.log(detections.sizes[indices].max(axis=1)[:, None] / lengths)
    gates = gate_scale * (GATE_MARGIN_PX + np.minimum(4 * deviations, MAX_GATE_LENGTHS * scales))
    gates = np.where([track.is_osd for track in tracks], OSD_GATE_PX, gates)
    is_allowed = (distances < gates) & (np.abs(log_size_ratios) < np.log(MAX_SIZE_RATIO))
    costs = ((distances / deviations) ** 2 + (log_size_ratios / LOG_SIZE_DEVIATION) ** 2) / 2
    costs += 2 * np.log(deviations / scales)
    rows, columns = linear_sum_assignment(np.where(is_allowed, np.fmin(costs, UNMATCHED_COST - 1), UNMATCHED_COST))
    return {
        int(indices[row]): tracks[column] for row, column in zip(rows, columns, strict=True) if is_allowed[row, column]
    }


def is_body_part(centre: Array, size: Array, track: Track) -> bool:
    """Return whether a box is much smaller than a near person's `track`, and lies on or just beside that one's box.

    It may also be a child, so such a box is ranked last and never dropped.
    """
    is_near = track.reference_length_px >= MIN_NEAR_PERSON_PX
    is_small = size.max() < track.reference_length_px / MAX_SIZE_RATIO
    return bool(is_near and is_small and (np.abs(centre - track.position) < 0.6 * track.size).all())
