"""Running the detector network on one image, and decoding its dense output maps to boxes."""

from collections.abc import Callable

import cv2
import numpy as np

from misfit_ros.detection.boxes import MAX_DETECTIONS, Detections
from misfit_ros.frames import Array
from misfit_ros.networks.constants import ANCHOR_SIZE_PX, DETECTOR_SIZE_MULTIPLE_PX, DETECTOR_STRIDE_PX

MIN_SCORE = 0.08
_NEIGHBOUR_OFFSETS = np.array([(row, column) for row in (0, -1, 1) for column in (0, -1, 1)]).T
"""Row and column offsets of a 3 x 3 neighbourhood, with the centre first."""

DetectorRunner = Callable[[Array], Array]
"""Maps a 1 x 1 x H x W float32 image from 0 to 1 to the detector's 1 x C x H/4 x W/4 output maps."""


def compute_output_maps(run_network: DetectorRunner, grey: Array) -> Array:
    """Run the network on a uint8 image of any size, padded as it requires, and return C x H/4 x W/4 maps."""
    height, width = grey.shape
    bottom_px, right_px = -height % DETECTOR_SIZE_MULTIPLE_PX, -width % DETECTOR_SIZE_MULTIPLE_PX
    padded = cv2.copyMakeBorder(grey, 0, bottom_px, 0, right_px, cv2.BORDER_REPLICATE)
    maps = run_network(np.multiply(padded, np.float32(1 / 255), dtype=np.float32)[None, None])[0]
    return maps[:, : -(-height // DETECTOR_STRIDE_PX), : -(-width // DETECTOR_STRIDE_PX)]


def find_peaks(run_network: DetectorRunner, grey: Array, min_score: float = MIN_SCORE) -> Detections:
    """Return a box for each local maximum of the score map of `grey` that reaches `min_score`.

    Each box is the score-weighted mean of the boxes that the 3 x 3 cells around the maximum predict (box voting).
    """
    maps = compute_output_maps(run_network, grey)
    logits = np.ascontiguousarray(maps[0])
    is_peak = (logits >= np.log(min_score / (1 - min_score))) & (logits == cv2.dilate(logits, np.ones((3, 3))))
    rows, columns = np.divmod(np.flatnonzero(is_peak), logits.shape[1])
    order = np.argsort(-logits[rows, columns], kind="stable")[:MAX_DETECTIONS]

    rows = (rows[order, None] + _NEIGHBOUR_OFFSETS[0]).clip(0, len(logits) - 1)
    columns = (columns[order, None] + _NEIGHBOUR_OFFSETS[1]).clip(0, logits.shape[1] - 1)
    values = maps[:5, rows, columns].transpose(1, 2, 0).astype(float)
    centres = (np.stack([columns, rows], axis=2) + 0.5 + values[..., 1:3]) * DETECTOR_STRIDE_PX - 0.5
    sizes, scores = ANCHOR_SIZE_PX * np.exp(values[..., 3:].clip(-2, 3)), 1 / (1 + np.exp(-values[..., 0]))
    votes = scores**2 * (np.abs(centres - centres[:, :1]) < sizes[:, :1] / 4).all(axis=2)
    weights = (votes / votes.sum(axis=1, keepdims=True))[..., None]
    return Detections((weights * centres).sum(axis=1), (weights * sizes).sum(axis=1), scores[:, 0])
