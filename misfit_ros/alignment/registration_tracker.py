"""Frame-to-frame tracking of the warp: frequent coarse corrections, and an occasional high-resolution refinement."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from misfit_ros.alignment.edges import EdgePyramid, SamplingGrid, build_edge_pyramids
from misfit_ros.alignment.geometry import IDENTITY, Warp, invert_matrix
from misfit_ros.alignment.matching import PatchCorrelation, build_overlap_grid
from misfit_ros.alignment.verification import ChangeDetector, ImagePair
from misfit_ros.frames import Array

CORRECTION_SPAN_PX, REFINEMENT_SPAN_PX = 112, 208
"""Sampling grid sizes, as the square root of the pixel count, for a correction and for a refinement."""
CORRECTION_INTERVAL_NS = 110_000_000
"""Minimum time between corrections. It doubles while corrections are smaller than JITTER_DISTANCE."""
REFINEMENT_INTERVAL_NS = 3_000_000_000
"""Time between refinements. It is proportionally shorter while the rig averages fewer than 6 samples."""
MIN_AGREEMENT_Z = 4.5
"""Minimum z-score of the patches' common shift for a pair to confirm or update the warp."""
RIG_AVERAGING_WINDOW = 8
"""Effective number of refinements in the rig's moving average."""
JITTER_DISTANCE = 0.002
"""Corrections smaller than this fraction of the overlap's span are mostly noise, and are low-pass filtered."""
CORRECTION_DECAY_S = 1.0
"""Time constant with which the warp returns to the rig while no pair confirms it."""
MIN_WIDE_FIT_RATIO = 1.5
"""The evidence ratio required after a wide fit, which can raise the score of an unrelated pair."""
MAX_SKEW_MOTION_CHANGE = 0.02
"""A correction is due early if an element of the skew motion has changed by more than this since the last one."""
ESTABLISHED_CONFIRMATION_COUNT = 8
"""After this many confirmations, a rig is taken to be the mounting and not a transient offset."""


@dataclass(frozen=True, eq=False)
class _RefinementResult:
    """The outcome of a high-resolution fit to one pair."""

    warp: Warp
    """The fitted warp, without the pair's skew motion."""
    shape_change: Array
    """The non-similarity part of the fitted homography's change."""


class RegistrationTracker:
    """Tracks a known warp through a video stream by patch correlation of edge fields."""

    def __init__(self, rig: Warp, sample_count: int = 1) -> None:
        """Start tracking from `rig`, which has the weight of `sample_count` samples in the moving average."""
        self.rig = rig
        """The time-averaged warp, which represents how the cameras are mounted."""
        self.confirmation_count = 0
        """How many pairs have confirmed this tracker's warp, up to ESTABLISHED_CONFIRMATION_COUNT."""
        self._rig_sample_count = sample_count
        self.restart()

    def restart(self) -> None:
        """Reset the warp to the rig, discard any refinement in progress, and make a correction due."""
        self.warp = self.rig
        """The rig plus the current correction for timing errors, vibration and parallax."""
        self._refinement: Iterator[_RefinementResult | None] | None = None
        self._next_correction_ns = -math.inf
        self._is_steady = False
        self._corrected_skew_motion = IDENTITY
        self._change_detectors = ChangeDetector(), ChangeDetector()
        self._last_refinement_ns: int | None = None

    def accept_search_result(self, warp: Warp) -> None:
        """Make a search's `warp` the current warp, and add it to the rig's moving average."""
        self.update_rig_average(warp)
        self.restart()
        self.warp = warp

    def count_confirmation(self) -> None:
        """Increment `confirmation_count`, which saturates."""
        self.confirmation_count = min(self.confirmation_count + 1, ESTABLISHED_CONFIRMATION_COUNT)

    def fit_pair(self, pair: ImagePair) -> float:
        """Fit the warp to `pair` now, over a wider range than a correction has, and return the evidence ratio."""
        initial_warp, evidence_ratio = self.warp, self._correct_warp(pair)
        if evidence_ratio >= 1:
            return evidence_ratio if self._is_steady else self._correct_warp(pair)
        if correlation := self._correlate_pair(pair):
            # With a scale or roll error the patches have no common shift, but a fit on smoothed scores can converge.
            fitted = correlation.fit_homography((2, 1.5, 1.5, 1), similarity_only=True)
            self._set_warp_if_valid(fitted.compose_with(invert_matrix(pair.skew_motion)))
            if (wide_ratio := self._correct_warp(pair, self.warp)) >= MIN_WIDE_FIT_RATIO:
                return wide_ratio
        self.warp = initial_warp
        return evidence_ratio

    def decay_correction(self, elapsed_ns: int) -> None:
        """Move the warp exponentially towards the rig, for `elapsed_ns` without confirmation."""
        self.warp = self.warp.interpolate_to(self.rig, 1 - math.exp(-elapsed_ns / 1e9 / CORRECTION_DECAY_S))

    def track_pair(self, pair: ImagePair, gap_ns: int) -> float | None:
        """Run the correction and the refinement steps due at `pair`, which is `gap_ns` after the previous one.

        Return the correction's z-score divided by MIN_AGREEMENT_Z, or None if no correction was due.
        """
        evidence_ratio, stamp_ns = None, pair.stamp_ns
        if self._detect_abrupt_change(pair) or stamp_ns >= self._next_correction_ns:
            evidence_ratio = self._correct_warp(pair)
            self._next_correction_ns = stamp_ns + CORRECTION_INTERVAL_NS * (2 if self._is_steady else 1)
        if self._last_refinement_ns is None:
            self._last_refinement_ns = stamp_ns
        if evidence_ratio is not None and gap_ns < CORRECTION_INTERVAL_NS:
            return evidence_ratio  # at high frame rates, no frame runs both a correction and a refinement step
        refinement_interval_ns = REFINEMENT_INTERVAL_NS * min(self._rig_sample_count / 6, 1)
        for _ in range(max(round(gap_ns / CORRECTION_INTERVAL_NS), 1)):
            if self._refinement is None and stamp_ns - self._last_refinement_ns >= refinement_interval_ns:
                self._start_refinement(pair)
                self._last_refinement_ns = stamp_ns
            elif self._refinement is not None:
                self._advance_refinement(self._refinement)
        return evidence_ratio

    def _detect_abrupt_change(self, pair: ImagePair) -> bool:
        """Return whether an image or the skew motion changed so abruptly that a correction is due early."""
        visible_detector, thermal_detector = self._change_detectors
        if visible_detector.detect_change(pair.visible) | thermal_detector.detect_change(pair.thermal):
            return True
        if pair.skew_motion is self._corrected_skew_motion:
            return False
        return bool(np.abs(pair.skew_motion - self._corrected_skew_motion).max() > MAX_SKEW_MOTION_CHANGE)

    def _correlate_pair(self, pair: ImagePair) -> PatchCorrelation | None:
        """Correlate the patches of `pair` around the current warp, or return None if the images do not overlap."""
        warp = self.warp.compose_with(pair.skew_motion)
        if not warp.has_overlap():
            return None
        grid = build_overlap_grid(warp, CORRECTION_SPAN_PX)
        visible_pyramid, thermal_pyramid = build_edge_pyramids(pair.visible, pair.thermal, pair.lenses, warp, grid)
        return PatchCorrelation.from_edge_fields(
            warp, grid, visible_pyramid.sample_edge_field(grid), thermal_pyramid.sample_edge_field(grid, warp), 3
        )

    def _correct_warp(self, pair: ImagePair, reference: Warp | None = None) -> float:
        """Fit the warp's translation, scale and roll to one pair, and return its z-score divided by MIN_AGREEMENT_Z.

        The prior is centred on `reference`, by default the rig. The warp is unchanged if the result is below 1.
        """
        correlation = self._correlate_pair(pair)
        if correlation is None:
            return 0.0
        warp = correlation.warp
        agreement_z, shift_px = correlation.compute_agreement()
        self._is_steady, self._corrected_skew_motion = False, pair.skew_motion
        if agreement_z >= MIN_AGREEMENT_Z:
            fitted = correlation.fit_homography(
                (1, 0.8, 0.8), similarity_only=True, reference=reference or self.rig, initial_shift_px=shift_px
            )
            distance = warp.compute_distance(fitted)
            self._is_steady = distance < JITTER_DISTANCE
            self._set_warp_if_valid(
                warp.interpolate_to(fitted, max(distance**2 / (distance**2 + JITTER_DISTANCE**2), 0.15)).compose_with(
                    invert_matrix(pair.skew_motion)
                )
            )
        return agreement_z / MIN_AGREEMENT_Z

    def _start_refinement(self, pair: ImagePair) -> None:
        """Start a refinement on downsampled copies of the pair, so that the full-size images are not retained."""
        warp = self.warp.compose_with(pair.skew_motion)
        if not warp.has_overlap():
            return
        grid = build_overlap_grid(warp, REFINEMENT_SPAN_PX)
        pyramids = build_edge_pyramids(pair.visible, pair.thermal, pair.lenses, warp, grid)
        self._refinement = _refine_in_steps(*pyramids, grid, warp, self.rig, pair.skew_motion)

    def _advance_refinement(self, refinement: Iterator[_RefinementResult | None]) -> None:
        """Run one step of `refinement`. After its last step, update the rig and the warp with its result."""
        try:
            result = next(refinement)
        except StopIteration:
            self._refinement = None
            return
        if result is not None:
            self._refinement = None
            self.update_rig_average(result.warp)
            # Corrections have updated the warp since that pair, so only the change of shape is applied to it.
            reshaped = replace(self.warp.compose_with(result.shape_change), displacement=result.warp.displacement)
            self._set_warp_if_valid(self.warp.interpolate_to(reshaped, 0.4))

    def update_rig_average(self, warp: Warp) -> None:
        """Add `warp` to the rig's moving average."""
        self._rig_sample_count = min(self._rig_sample_count + 1, RIG_AVERAGING_WINDOW)
        self.rig = self.rig.interpolate_to(warp, 1 / self._rig_sample_count)

    def _set_warp_if_valid(self, warp: Warp) -> None:
        if warp.is_valid():
            self.warp = warp


def _refine_in_steps(
    visible: EdgePyramid, thermal: EdgePyramid, grid: SamplingGrid, warp: Warp, rig: Warp, skew_motion: Array
) -> Iterator[_RefinementResult | None]:
    """Fit the homography and displacement field of `warp` to one pair, in steps that are spread over several frames.

    Yield None after each step and finally the result, or stop early if the pair does not match. This must not be a
    method: a tracker that stores a generator referring to that tracker is a reference cycle.
    """
    visible_edges = visible.sample_edge_field(grid)
    yield None
    thermal_edges = thermal.sample_edge_field(grid, warp)
    yield None
    correlation = PatchCorrelation.from_edge_fields(warp, grid, visible_edges, thermal_edges, 3)
    if correlation.compute_agreement()[0] < MIN_AGREEMENT_Z:
        return
    yield None
    similarity_fit = correlation.fit_homography((1.5, 1), similarity_only=True, reference=rig)
    homography_fit = correlation.fit_homography((1.5, 1, 1), reference=rig).decay_displacement()
    yield None
    thermal_edges = thermal.sample_edge_field(grid, homography_fit)
    yield None
    correlation = PatchCorrelation.from_edge_fields(homography_fit, grid, visible_edges, thermal_edges, 3)
    yield None
    refined = correlation.fit_displacement((1.5, 1, 1)).compose_with(invert_matrix(skew_motion))
    yield _RefinementResult(refined, invert_matrix(similarity_fit.homography) @ homography_fit.homography)
