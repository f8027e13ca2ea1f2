"""Global registration of one image pair, with or without a prior warp."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from misfit_ros.alignment.edges import EdgePyramid
from misfit_ros.alignment.fft_correlation import (
    WarpHypothesis,
    compute_peak_and_sidelobe,
    compute_z_score,
    search_scales_and_rolls,
    search_translation,
)
from misfit_ros.alignment.geometry import Warp, build_similarity, invert_matrix
from misfit_ros.alignment.lens import Lenses
from misfit_ros.alignment.matching import PatchCorrelation
from misfit_ros.frames import Array

VIEW_RATIOS = np.geomspace(0.29, 2.05, 33)
"""Ratios of the thermal to the visible field of view to search, in steps below the thumbnails' resolution."""
ZOOMED_RATIOS = np.geomspace(2.15, 8, 26)
"""Larger ratios, searched only around the centre of a prior warp, because zooming keeps the optical axis fixed."""
PERTURBATIONS = [
    build_similarity(scale, math.radians(roll)) for scale, roll in ((1, 0), (0.96, 0), (1.04, 0), (1, -3), (1, 3))
]
"""Scale and roll offsets tried around a prior warp, for a climb or a yaw between the two exposures."""
MAX_CANDIDATE_COUNT = 4
"""Maximum number of distinct hypotheses that are fitted in each batch."""
MAX_SIDELOBE_RATIO, SIDELOBE_FLOOR_Z = 0.44, 8.0
"""A warp is rejected as ambiguous (repetitive texture) if a sidelobe exceeds this fraction of its correlation peak.

Sidelobes up to SIDELOBE_FLOOR_Z are always accepted, because any scene with long straight edges produces them.
"""
SAME_WARP_DISTANCE = 0.03
"""Warps closer than this fraction of the overlap's span are treated as the same solution."""

# Correlation z-scores required to confirm a prior warp, to acquire a warp, and to replace a prior with a distant warp.
# The threshold rises with the number of hypotheses tested, because the maximum z-score of false matches does.
MIN_CONFIRMATION_Z = 6.5
MIN_ACQUISITION_Z = 8.5
MIN_REPLACEMENT_Z = 10.5


@dataclass(frozen=True)
class RegistrationCandidate:
    """The result of a search. `warp` is None if no hypothesis was accepted."""

    warp: Warp | None = None
    evidence_ratio: float = 0.0
    """The warp's z-score divided by its acceptance threshold."""
    is_near_prior: bool = False
    """Whether the warp was found by the local search around the prior."""
    texture_fraction: float = 1.0
    """After a failed search, the fraction of the less textured image that contains edges."""


def search_registration(
    visible: Array,
    thermal: Array,
    lenses: Lenses,
    orientation: Warp,
    prior: Warp | None,
    failed_search_count: int,
    focal_ratio: float | None,
) -> RegistrationCandidate:
    """Register one pair: search locally around `prior`, then over all scales and small rolls around `orientation`.

    The acceptance threshold rises with `failed_search_count`, to correct for multiple comparisons. `focal_ratio` is the
    visible focal length divided by the thermal one, or None if either is unknown.
    """
    pair = _PyramidPair(EdgePyramid(visible, lenses[0], 1 / 960), EdgePyramid(thermal, lenses[1], 1 / 640))
    texture_fraction = min(pair.visible.compute_texture_fraction(), pair.thermal.compute_texture_fraction())
    if texture_fraction == 0:
        return RegistrationCandidate(texture_fraction=0)
    acquisition_z = min(MIN_ACQUISITION_Z + 0.4 * math.log1p(failed_search_count), MIN_REPLACEMENT_Z)
    if prior is not None and prior.is_valid():
        local_hypotheses = [
            search_translation(pair.visible, pair.thermal, prior.compose_with(perturbation), 0.2)
            for perturbation in PERTURBATIONS
        ]
        # Penalise large shifts: a foreground object may match there, but the distant scene has the least parallax.
        z_score, warp = pair.select_best_hypothesis(
            [(math.inf, prior), *local_hypotheses],
            lambda hypothesis: min(prior.compute_distance(hypothesis) / SAME_WARP_DISTANCE, 3),
            prior,
        )
        required_z = MIN_CONFIRMATION_Z if prior.compute_distance(warp) < SAME_WARP_DISTANCE else acquisition_z
        if z_score >= required_z and (prior.compute_distance(warp) < SAME_WARP_DISTANCE or pair.is_unique(warp)):
            return RegistrationCandidate(pair.fit_displacement(warp), z_score / required_z, is_near_prior=True)
    compute_penalty = partial(_compute_mounting_penalty, orientation)
    for hypotheses in _generate_hypotheses(pair, orientation, prior, focal_ratio):
        z_score, warp = pair.select_best_hypothesis(hypotheses, compute_penalty, None)
        z_score -= compute_penalty(warp) + _compute_ambiguity_penalty(hypotheses, warp)
        if z_score >= (acquisition_z if prior is None else MIN_REPLACEMENT_Z) and pair.is_unique(warp):
            return RegistrationCandidate(pair.fit_displacement(warp), z_score / acquisition_z)
    return RegistrationCandidate(texture_fraction=texture_fraction)


@dataclass(frozen=True)
class _PyramidPair:
    """The edge pyramids of one image pair, with the operations that fit and score warps on them."""

    visible: EdgePyramid
    thermal: EdgePyramid

    def select_best_hypothesis(
        self, hypotheses: list[WarpHypothesis], compute_penalty: Callable[[Warp], float], reference: Warp | None
    ) -> WarpHypothesis:
        """Fit the best distinct `hypotheses` coarse to fine, and return the one with the highest penalised z-score.

        The returned z-score excludes the penalty. `reference` is the centre of the fit's prior.
        """
        candidates: list[Warp] = []
        for _, warp in sorted(
            _select_top_hypotheses(hypotheses), key=lambda hypothesis: compute_penalty(hypothesis[1]) - hypothesis[0]
        ):
            if len(candidates) < MAX_CANDIDATE_COUNT and all(
                other.compute_distance(warp) > SAME_WARP_DISTANCE for other in candidates
            ):
                candidates.append(warp)
        coarse_fits = [
            self._fit_homography(warp, 112, (2, 1.5, 1.5, 1, 1), None, similarity_only=True) for warp in candidates
        ]
        scored = [
            (compute_z_score(self.visible, self.thermal, warp, 192, 3) - compute_penalty(warp), warp)
            for warp in coarse_fits
        ]
        (best_score, best_warp), *others = sorted(scored, key=lambda hypothesis: -hypothesis[0])
        # A close runner-up is often another depth plane, and only a finer fit shows which plane dominates the image.
        runners_up = [
            warp
            for score, warp in others
            if score > 0.7 * best_score and best_warp.compute_distance(warp) > SAME_WARP_DISTANCE / 4
        ]
        refined = []
        for warp in (best_warp, *runners_up[:2]):
            warp = self._fit_homography(
                self._fit_homography(warp, 144, (2, 1.5, 1, 1), reference), 192, (2, 1.5, 1, 1, 0.8), reference
            )
            fine_z, coarse_z = (
                compute_z_score(self.visible, self.thermal, warp, *resolution) for resolution in ((256, 4), (128, 2))
            )
            refined.append((0.6 * fine_z + 0.4 * coarse_z, warp))
        return max(refined, key=lambda hypothesis: hypothesis[0] - compute_penalty(hypothesis[1]))

    def is_unique(self, warp: Warp) -> bool:
        """Return whether the correlation peak of `warp` is sufficiently higher than that of any translated copy."""
        peak_z, sidelobe_z = compute_peak_and_sidelobe(self.visible, self.thermal, warp)
        return sidelobe_z <= max(MAX_SIDELOBE_RATIO * peak_z, SIDELOBE_FLOOR_Z)

    def fit_displacement(self, warp: Warp) -> Warp:
        """Fit the displacement field of an accepted `warp`. Fitting before acceptance would inflate false matches."""
        return PatchCorrelation.from_pyramids(self.visible, self.thermal, warp, 256).fit_displacement((1.5, 1, 1))

    def _fit_homography(
        self,
        warp: Warp,
        span_px: int,
        sigmas_px: tuple[float, ...],
        reference: Warp | None,
        similarity_only: bool = False,
    ) -> Warp:
        """Fit the homography by patch correlation at `span_px`. Return `warp` unchanged if the fit is invalid."""
        correlation = PatchCorrelation.from_pyramids(self.visible, self.thermal, warp, span_px)
        fitted = correlation.fit_homography(sigmas_px, similarity_only=similarity_only, reference=reference)
        return fitted if fitted.is_valid() else warp


def _generate_hypotheses(
    pair: _PyramidPair, orientation: Warp, prior: Warp | None, focal_ratio: float | None
) -> Iterator[list[WarpHypothesis]]:
    """Yield batches of hypotheses: near the scale that `focal_ratio` implies, at all usual scales, then zoomed in.

    The later batches are needed even with `focal_ratio`, because the reported focal lengths may be wrong.
    """
    pyramids = pair.visible, pair.thermal
    # Images that were resized to a common size may have non-square pixels, which the scale search does not cover.
    stretched = search_translation(*pyramids, orientation.stretch_to_visible(), 0.1)
    expected_ratio = orientation.footprint.width * (focal_ratio or 0)
    if focal_ratio and 0.15 < expected_ratio < ZOOMED_RATIOS[-1]:
        centred = search_translation(*pyramids, orientation.apply_zoom(focal_ratio), 0.1)
        scaled = search_scales_and_rolls(*pyramids, orientation, expected_ratio * np.array([0.94, 1, 1.06]))
        yield [stretched, centred, *scaled]
    yield [stretched, *search_scales_and_rolls(*pyramids, orientation, VIEW_RATIOS)]
    if prior is not None and prior.is_valid():
        zoomed = (prior.apply_zoom(ratio / prior.footprint.width) for ratio in ZOOMED_RATIOS)
        if hypotheses := [search_translation(*pyramids, warp, 0.3) for warp in zoomed if warp.is_valid()]:
            yield hypotheses


def _compute_ambiguity_penalty(hypotheses: list[WarpHypothesis], warp: Warp) -> float:
    """Return a z-score penalty of 0 to 1.5 if hypotheses far from `warp` score nearly as high as those near it.

    This occurs when the images show different but similar scenes, such as two streets.
    """
    scores_and_distances = [
        (z_score, warp.compute_distance(other)) for z_score, other in _select_top_hypotheses(hypotheses)
    ]
    best_near_z = max((z_score for z_score, distance in scores_and_distances if distance < 0.04), default=0)
    best_far_z = max((z_score for z_score, distance in scores_and_distances if distance > 0.08), default=0)
    return min(max(best_far_z + 1.5 - best_near_z, 0), 1.5)


def _select_top_hypotheses(hypotheses: list[WarpHypothesis]) -> list[WarpHypothesis]:
    """Return the 32 hypotheses with the highest z-scores, in descending order."""
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis[0])[:32]


def _compute_mounting_penalty(orientation: Warp, warp: Warp) -> float:
    """Return a z-score penalty, quadratic in the offset and roll of `warp` from cameras with parallel axes."""
    footprint = warp.footprint
    offset = math.hypot(footprint.x, footprint.y) / max(footprint.width, 1)
    (a, b), (c, d) = (invert_matrix(orientation.homography) @ warp.homography)[:2, :2]
    return 0.1 * ((offset / 0.1) ** 2 + (math.degrees(math.atan2(c - b, a + d)) / 5) ** 2)
