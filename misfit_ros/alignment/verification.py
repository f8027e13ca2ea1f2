"""Classification of an image pair as supporting a warp, contradicting it, or giving no evidence."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import cv2
import numpy as np

from misfit_ros.alignment.edges import SamplingGrid, build_edge_pyramids
from misfit_ros.alignment.fft_correlation import compute_z_score
from misfit_ros.alignment.geometry import Warp
from misfit_ros.alignment.kernels import update_samples
from misfit_ros.alignment.lens import Lenses
from misfit_ros.frames import Array, Size

VERIFICATION_SPAN_PX, CELL_SIZE_PX = 192, 24
"""The span of the verification's sampling grid, and the side of the cells in which structure is measured."""
MIN_STRUCTURE_LEVEL, MIN_COARSE_TO_FINE_RATIO = 1.0, 0.9
"""Thresholds for a cell's mean high-pass response at 1/4 scale: in grey levels, and relative to full scale.

The first excludes smoke and featureless ground. The second excludes sensor noise, which averaging attenuates.
"""
MIN_STRUCTURE_FRACTION = 0.25
"""A pair can contradict a warp only if both images have structure in at least this fraction of the overlap's cells."""
Z_PER_EVIDENCE_RATIO = 3.6
"""The correlation z-score required per unit of expected evidence ratio. A correct warp scores about twice this."""
MIN_REQUIRED_Z, MAX_REQUIRED_Z = 4.5, 12.0
"""Limits of the required z-score. The maximum applies only to a pair whose correction succeeded.

On M3SVD and WiSARD, correct warps score above 13 and grossly wrong ones below about 5.
"""
MIN_IMAGE_CHANGE, MAX_CHANGE_RATIO = 6.0, 1.5
"""Thresholds for an abrupt change: in grey levels between two frames, and relative to the change before it."""


class Evidence(Enum):
    """What one image pair shows about a warp."""

    SUPPORTING = auto()
    INCONCLUSIVE = auto()
    CONTRADICTING = auto()


@dataclass(frozen=True, eq=False)
class ImagePair:
    """The images of one `Aligner.update` call, with their lenses and the camera motion between their exposures."""

    visible: Array
    thermal: Array
    lenses: Lenses
    skew_motion: Array
    stamp_ns: int


def classify_evidence(
    pair: ImagePair, warp: Warp, evidence_ratio: float, expected_ratio: float, *, is_suspect: bool = False
) -> Evidence:
    """Classify `pair`, on which a correction of `warp` (without skew motion) had `evidence_ratio`.

    `expected_ratio` is the evidence ratio of the last confirmation. If the correction failed, reached less than half
    of that, or `is_suspect`, an independent correlation at a higher resolution tests for a contradiction.
    """
    if not is_suspect and evidence_ratio >= max(1, expected_ratio / 2):
        return Evidence.SUPPORTING
    warp = warp.compose_with(pair.skew_motion)
    if not warp.has_overlap():
        return Evidence.CONTRADICTING
    grid = SamplingGrid.from_box(warp.overlap, warp.overlap.span / VERIFICATION_SPAN_PX, CELL_SIZE_PX)
    visible, thermal = build_edge_pyramids(pair.visible, pair.thermal, pair.lenses, warp, grid)
    has_structure = _find_structured_cells(visible.sample_image(grid))
    if has_structure.mean() >= MIN_STRUCTURE_FRACTION:
        has_structure &= _find_structured_cells(thermal.sample_image(grid, warp))
    if (structure_fraction := has_structure.mean()) >= MIN_STRUCTURE_FRACTION:
        required_z = Z_PER_EVIDENCE_RATIO * expected_ratio * math.sqrt(structure_fraction)
        if evidence_ratio >= 1:
            required_z = min(required_z, MAX_REQUIRED_Z)
        z_score = compute_z_score(visible, thermal, warp, VERIFICATION_SPAN_PX, 2)
        if z_score < max(required_z, MIN_REQUIRED_Z):
            return Evidence.CONTRADICTING
    return Evidence.SUPPORTING if evidence_ratio >= 1 else Evidence.INCONCLUSIVE


class ChangeDetector:
    """Detects a sudden rise or fall in one camera's frame difference, as at a zoom, a jolt or a dropped frame."""

    def __init__(self) -> None:
        self._samples = np.zeros((12, 16), np.uint8)
        self._has_samples, self._change = False, 0.0

    def detect_change(self, image: Array) -> bool:
        """Compare a sparse sample of uint8 `image` with the previous one, and return whether the change is abrupt."""
        change = update_samples(image[:, :, 0] if image.ndim == 3 else image, self._samples)
        if not self._has_samples:
            self._has_samples = True
            return False
        if change == 0:  # the slower camera's frames are paired repeatedly
            return False
        smaller, larger = (change, self._change) if change < self._change else (self._change, change)
        self._change = change
        return bool(larger > MIN_IMAGE_CHANGE and larger > MAX_CHANGE_RATIO * smaller)


def _find_structured_cells(image: Array) -> Array:
    """Return a boolean for each CELL_SIZE_PX cell of `image`: whether it has edges that are not sensor noise."""
    cell_counts = image.shape[1] // CELL_SIZE_PX, image.shape[0] // CELL_SIZE_PX
    coarse = _compute_high_pass_level(
        cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), cell_counts
    )
    fine = _compute_high_pass_level(image, cell_counts)
    return coarse > np.maximum(MIN_STRUCTURE_LEVEL, MIN_COARSE_TO_FINE_RATIO * fine)


def _compute_high_pass_level(image: Array, cell_counts: Size) -> Array:
    """Return the mean absolute difference between `image` and its Gaussian blur in each cell."""
    return cv2.resize(cv2.absdiff(image, cv2.GaussianBlur(image, (5, 5), 1)), cell_counts, interpolation=cv2.INTER_AREA)
