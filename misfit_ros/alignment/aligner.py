"""The alignment state machine, which decides for each image pair whether to search for, track or hold the warp."""

import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from misfit_ros.alignment.calibration import read_calibration, write_calibration
from misfit_ros.alignment.geometry import IDENTITY, Box, Warp, build_similarity, has_same_aspect_ratio, invert_matrix
from misfit_ros.alignment.lens import Lens, Lenses
from misfit_ros.alignment.motion_history import MotionHistory
from misfit_ros.alignment.registration_tracker import (
    ESTABLISHED_CONFIRMATION_COUNT,
    RIG_AVERAGING_WINDOW,
    RegistrationTracker,
)
from misfit_ros.alignment.result import Alignment, AlignmentState, Registration
from misfit_ros.alignment.rig_history import RigHistory, compute_consensus_rig
from misfit_ros.alignment.search import RegistrationCandidate, search_registration
from misfit_ros.alignment.verification import Evidence, ImagePair, classify_evidence
from misfit_ros.alignment.zoom import LensState, LensStates, convert_warp
from misfit_ros.errors import CalibrationError
from misfit_ros.frames import Array, Camera, Size, get_image_size
from misfit_ros.settings.groups import AlignmentSettings

log = logging.getLogger(__name__)

MIN_SIDE_PX, MAX_ASPECT_RATIO = 32, 4
"""Images with a shorter side or a larger aspect ratio than these are not registered."""
PHOTO_GAP_S = 0.4
"""Pairs at least this far apart are treated as separate photos: too far apart to track, so each gets a search."""
TRACKING_TIMEOUT_S = 0.35
"""After this long without confirmation, the state leaves `tracking` and a search starts."""
LOST_TIMEOUT_S = 3.0
"""After this long without confirmation, a failed search on two textured images sets the state to `lost`."""
HOLD_TIMEOUT_S = 15.0
"""After this long without confirmation, the warp is still applied but is no longer reported as locked."""
MISMATCH_PENALTY_WEIGHT = 10.0
"""Extra seconds counted towards HOLD_TIMEOUT_S for each second in which fully textured images fail to match."""
RETRY_DELAY_STEP_S, MAX_RETRY_DELAY_S = 0.25, 1.5
"""Linear backoff between failed searches: the increment for each failure, and the maximum delay."""
SAME_MOUNTING_DISTANCE = 0.02
"""A search result within this fraction of the overlap's span from the rig is averaged into it. Others replace it."""
CONFIDENCE_HALF_LIFE_S = 5.0
"""Half-life of the evidence ratio, which determines the confidence, while no pair confirms the warp."""


@dataclass(frozen=True, eq=False)
class _SearchContext:
    """The properties of a searched pair that are needed to interpret the search's result later."""

    skew_motion: Array
    lens_states: LensStates
    stamp_ns: int
    is_photo: bool


class Aligner:
    """Estimates and tracks the warp from visible to thermal coordinates. All public methods are thread-safe."""

    _stamp_ns: int | None
    _unconfirmed_s: float
    """Stream time since a pair last confirmed the warp; infinite after a restart."""
    _mismatch_penalty_s: float
    """Extra time counted towards HOLD_TIMEOUT_S because searches on textured images failed."""
    _evidence_ratio: float
    """The last confirmation's z-score divided by its acceptance threshold. It decays while the warp is held."""
    _confirmed_ratio: float
    """The evidence ratio of the last confirmation, without decay."""
    _is_contradicted: bool
    """Whether a pair has contradicted the warp since the last confirmation."""
    _search_context: _SearchContext | None
    """The context of the search in `_search_future`, or None if there is no result to collect."""
    _next_search_ns: float
    """The earliest stamp at which a failed search is retried."""

    def __init__(self, settings: AlignmentSettings, worker: Executor | None = None) -> None:
        """Create an aligner, and load `settings.calibration` if the mode uses it.

        With a `worker`, searches run on that executor and `update` never blocks on one. Otherwise they run inline.
        """
        self.settings, self._worker = settings, worker
        self._mutex = threading.RLock()
        self._camera_lenses: dict[Camera, Lens] = {}
        self._calibration: Registration | None = None
        self._logged_warnings: set[str] = set()
        self._search_future: Future[RegistrationCandidate] | None = None
        """The only search on the worker. An obsolete one that cannot be cancelled stays here until it ends."""
        self.reset()
        path = Path(settings.calibration).expanduser()
        if settings.mode == "fixed" and not settings.calibration:
            raise CalibrationError("alignment.mode is fixed, but alignment.calibration is empty")
        if settings.mode == "fixed" or (settings.mode == "auto" and settings.calibration and path.exists()):
            self.load(path)
        elif settings.mode == "auto" and settings.calibration:
            log.warning("alignment.calibration %s does not exist yet; starting without a calibration", path)

    def update(
        self, visible: Array, thermal: Array, stamp_ns: int, *, skew_ns: int = 0, motion: Array | None = None
    ) -> Alignment:
        """Register RGB uint8 `visible`, captured at `stamp_ns`, with grey uint8 `thermal`, captured `skew_ns` later.

        `motion` is the 3 x 3 pixel transform from the previous visible image to this one. Without it, camera motion
        during `skew_ns` is not compensated.
        """
        sizes = get_image_size(visible), get_image_size(thermal)
        with self._mutex:
            self._adapt_to_cameras(sizes)
            if self.settings.mode != "auto" or any(
                min(size) < max(MIN_SIDE_PX, max(size) / MAX_ASPECT_RATIO) for size in sizes
            ):
                return self.get_held_alignment(*sizes)
            if self._stamp_ns is not None and stamp_ns <= self._stamp_ns:
                self.restart()
            gap_ns = None if self._stamp_ns is None else stamp_ns - self._stamp_ns
            self._stamp_ns = stamp_ns
            skew_motion = self._motion_history.update_skew_motion(motion, sizes[0], self._lenses[0], stamp_ns, skew_ns)
            is_photo = gap_ns is None or gap_ns >= PHOTO_GAP_S * 1e9
            pair = ImagePair(visible, thermal, self._lenses, skew_motion, stamp_ns)
            if gap_ns is None or is_photo:
                self._skip_gap(pair, gap_ns)
            else:
                self._track_pair(pair, gap_ns)
            has_collected = self._collect_search(pair)
            if (self._is_search_due(stamp_ns) or (is_photo and not has_collected)) and self._can_start_search():
                self._start_search(pair, is_photo=is_photo)
                self._collect_search(pair)
            if is_photo and self._unconfirmed_s and not self._worker:
                self._verify_warp(pair, 0.0)
            if self._tracker and not self._unconfirmed_s:
                self._rig_history.add_sample(self._tracker.rig, self._lens_states, thermal, stamp_ns)
            return self._build_alignment(sizes, skew_motion, has_images=True)

    def get_held_alignment(
        self, visible_size: Size, thermal_size: Size, *, thermal_only: bool = False, stamp_ns: int | None = None
    ) -> Alignment:
        """Return the current alignment for a frame without an image pair to compare, such as when a camera is lost.

        The time from the last pair to `stamp_ns` counts towards HOLD_TIMEOUT_S. With `thermal_only` and no warp yet,
        the thermal image is letterboxed instead of stretched, because there is no visible image to cover.
        """
        with self._mutex:
            outage_s = 0 if stamp_ns is None or self._stamp_ns is None else (stamp_ns - self._stamp_ns) / 1e9
            alignment = self._build_alignment(
                (visible_size, thermal_size), IDENTITY, has_images=False, outage_s=outage_s
            )
            if thermal_only and alignment.state is AlignmentState.SEARCHING:
                return replace(
                    alignment, warp=self._build_orientation_warp(visible_size, thermal_size).letterbox_in_visible()
                )
            return alignment

    def restart(self) -> None:
        """Clear the temporal state after a time jump or before an unrelated photo.

        The rig (the time-averaged warp between the cameras) is kept as a prior that the next pair must confirm.
        """
        with self._mutex:
            self._stamp_ns = None
            self._motion_history = MotionHistory()
            self._cancel_search()
            self._unconfirmed_s, self._mismatch_penalty_s, self._is_lost = math.inf, 0.0, False
            self._confirmed_ratio, self._is_contradicted = 0.0, False
            self._next_search_ns, self._failed_search_count = -math.inf, 0
            if self._tracker:
                self._tracker.restart()

    def reset(self, *, keep_calibration: bool = True) -> None:
        """Discard all state from earlier pairs, and also the loaded calibration unless `keep_calibration` is true.

        The calibration file on disk is not modified.
        """
        with self._mutex:
            if not keep_calibration:
                if self.settings.mode == "fixed":
                    raise CalibrationError("cannot discard the calibration while alignment.mode is fixed")
                self._calibration = None
            self._sizes: tuple[Size, Size] | None = None
            self._lens_states: LensStates = (LensState(), LensState())
            self._tracker: RegistrationTracker | None = None
            self._fallback_tracker: RegistrationTracker | None = None
            """A replaced tracker, which is restored if its rig matches a pair that contradicts the current warp."""
            self._is_provisional = False
            """Whether the rig replaced a confirmed one too recently to be held without evidence."""
            self._evidence_ratio, self._rig_history = 0.0, RigHistory()
            self._focal_lengths: tuple[float | None, float | None] = (None, None)
            if self._calibration:
                self._sizes = self._calibration.visible_size, self._calibration.thermal_size
                self._tracker = RegistrationTracker(self._calibration.warp, RIG_AVERAGING_WINDOW // 2)
                self._lens_states = LensState(self._calibration.lenses[0]), LensState(self._calibration.lenses[1])
            self.restart()

    def save(self, path: Path) -> None:
        """Write a calibration file with the consensus warp since the last reset, excluding per-frame corrections."""
        with self._mutex:
            rigs = self._rig_history.get_rigs(self._lens_states)
            if self._tracker and not self._is_lost:
                rigs.append(self._tracker.rig)
            if not rigs or self._sizes is None:
                raise CalibrationError("cannot save a calibration: the cameras are not aligned")
            sizes, lenses = self._sizes, self._lenses
        write_calibration(Path(path), Registration(compute_consensus_rig(rigs), *sizes, lenses))

    def load(self, path: Path) -> None:
        """Reset the aligner to the calibration file at `path`. On CalibrationError, the state is unchanged."""
        if self.settings.mode == "off":
            raise CalibrationError("cannot load a calibration while alignment.mode is off")
        calibration = read_calibration(Path(path))
        with self._mutex:
            if (
                self._stamp_ns is not None
                and self._sizes
                and (reason := _describe_aspect_mismatch(calibration, self._sizes))
            ):
                raise CalibrationError(f"cannot use {path}: {reason}")
            self._calibration = calibration
            self.reset()

    def set_camera_info(self, camera: Camera, size: Size, k: Sequence[float], d: Sequence[float], model: str) -> None:
        """Set a camera's lens from CameraInfo fields. An all-zero `k` is ignored; invalid values also log a warning."""
        with self._mutex:
            self._camera_lenses.pop(camera, None)
            try:
                if any(k):
                    self._camera_lenses[camera] = Lens.from_camera_info(size, k, d, model)
            except CalibrationError as error:
                self._warn_once(f"ignoring the {Camera(camera).value} camera's CameraInfo: {error}")

    def get_lenses(self, sizes: tuple[Size, Size]) -> dict[Camera, Lens]:
        """Return each camera's lens, from CameraInfo or else the calibration, if its aspect ratio matches `sizes`."""
        with self._mutex:
            active_lenses = {camera: lens for camera, lens in zip(Camera, self._lenses, strict=True) if lens.k}
            lenses, image_sizes = active_lenses | self._camera_lenses, dict(zip(Camera, sizes, strict=True))
        return {
            camera: lens for camera, lens in lenses.items() if has_same_aspect_ratio(lens.size, image_sizes[camera])
        }

    def set_focal_lengths(self, visible: float | None, thermal: float | None) -> None:
        """Set the next pair's focal lengths from file metadata, in image widths. The warp follows any zoom."""
        with self._mutex:
            self._focal_lengths = visible, thermal

    @property
    def _lenses(self) -> Lenses:
        return self._lens_states[0].lens, self._lens_states[1].lens

    @property
    def _focal_ratio(self) -> float | None:
        """The visible focal length divided by the thermal one, both in image widths, or None if either is unknown."""
        visible, thermal = (state.focal_length for state in self._lens_states)
        return visible / thermal if visible and thermal else None

    def _adapt_to_cameras(self, sizes: tuple[Size, Size]) -> None:
        """Adapt the warp to changed image sizes or lenses. A changed aspect ratio resets the aligner."""
        if self._sizes is not None and sizes != self._sizes and not all(map(has_same_aspect_ratio, sizes, self._sizes)):
            reason = self._calibration and _describe_aspect_mismatch(self._calibration, sizes)
            if reason and self.settings.mode == "fixed":
                raise CalibrationError(f"cannot use the calibration: {reason}")
            focal_lengths = self._focal_lengths
            self.reset()
            self._focal_lengths = focal_lengths
            if reason:
                self._warn_once(f"not using the calibration: {reason}")
                self._tracker, self._lens_states = None, (LensState(), LensState())
        self._sizes = sizes
        if self.settings.mode != "auto":
            return
        states = self._get_lens_state(0, Camera.VISIBLE, sizes[0]), self._get_lens_state(1, Camera.THERMAL, sizes[1])
        if states != self._lens_states:
            # The corrected warp becomes the rig, so errors in the reported focal lengths do not accumulate in it.
            if self._tracker:
                warp = convert_warp(self._tracker.warp, self._lens_states, states)
                if warp is not self._tracker.warp:
                    # The images may lag behind the report, so the unconverted warp remains a hypothesis.
                    self._fallback_tracker, self._tracker = self._tracker, RegistrationTracker(warp)
            self._lens_states = states

    def _get_lens_state(self, index: int, camera: Camera, size: Size) -> LensState:
        """Return `_lens_states[index]` updated with the latest CameraInfo and metadata for an image of `size`."""
        lens = self._camera_lenses.get(camera)
        if lens and not has_same_aspect_ratio(lens.size, size):
            lens = None
        return self._lens_states[index].apply_reports(lens, self._focal_lengths[index])

    def _skip_gap(self, pair: ImagePair, gap_ns: int | None) -> None:
        """Advance the timers over a gap too long to track across, and restart the tracker. None is an unknown gap."""
        self._unconfirmed_s += math.inf if gap_ns is None else gap_ns / 1e9
        self._evidence_ratio *= 0.5 ** ((gap_ns or 0) / 1e9 / CONFIDENCE_HALF_LIFE_S)
        if self._tracker:
            self._tracker.restart()
            if self._worker:  # the search of this pair will not finish in time to verify the warp
                self._verify_warp(pair, self._tracker.fit_pair(pair))

    def _track_pair(self, pair: ImagePair, gap_ns: int) -> None:
        """Run the tracker on one video pair and verify the warp. Without confirmation, the correction decays."""
        self._unconfirmed_s += gap_ns / 1e9
        if self._tracker is None:
            return
        evidence_ratio = self._tracker.track_pair(pair, gap_ns)
        if evidence_ratio is not None:
            self._verify_warp(pair, evidence_ratio)
        if self._unconfirmed_s > TRACKING_TIMEOUT_S:
            self._tracker.decay_correction(gap_ns)
            self._evidence_ratio = min(self._evidence_ratio, 1) * 0.5 ** (gap_ns / 1e9 / CONFIDENCE_HALF_LIFE_S)

    def _verify_warp(self, pair: ImagePair, evidence_ratio: float) -> None:
        """Confirm the warp or mark it as contradicted, given the `evidence_ratio` of its correction on `pair`."""
        if self._tracker is None:
            return
        evidence = classify_evidence(
            pair, self._tracker.warp, evidence_ratio, self._confirmed_ratio, is_suspect=self._is_contradicted
        )
        if evidence is Evidence.SUPPORTING:
            self._confirm_warp(evidence_ratio)
        elif evidence is Evidence.CONTRADICTING:
            self._is_contradicted = True
            self._recover_warp(pair, self._tracker)

    def _recover_warp(self, pair: ImagePair, tracker: RegistrationTracker) -> None:
        """Refit the contradicted warp, its rig and the fallback rig, and adopt the first that `pair` supports.

        While the camera turns, an unknown delay between the exposures rotates one image against the other. That
        offset ends with the turn, in a step that may be too large for a correction to follow.
        """
        hypotheses = [(tracker, tracker.warp)]
        if tracker.warp.compute_distance(tracker.rig) > 0.005:
            hypotheses.append((tracker, tracker.rig))
        if self._fallback_tracker:
            hypotheses.append((self._fallback_tracker, self._fallback_tracker.rig))
        for source, hypothesis in hypotheses:
            evidence, warp, evidence_ratio = _test_hypothesis(pair, hypothesis, self._confirmed_ratio)
            if evidence is Evidence.SUPPORTING:
                if source is not tracker:
                    self._tracker, self._fallback_tracker, self._is_provisional = source, tracker, False
                source.restart()
                source.warp = warp
                self._confirm_warp(evidence_ratio)
                return

    def _is_search_due(self, stamp_ns: int) -> bool:
        """Return whether the warp is contradicted or unconfirmed for too long, and the retry delay has passed."""
        return (self._is_contradicted or self._unconfirmed_s > TRACKING_TIMEOUT_S) and stamp_ns >= self._next_search_ns

    def _can_start_search(self) -> bool:
        """Return whether the previous search was collected, cancelled, or is obsolete and has ended."""
        return self._search_future is None or (self._search_context is None and self._search_future.done())

    def _cancel_search(self) -> None:
        """Cancel the pending search. If it is already running, only its result is discarded."""
        self._search_context = None
        if self._search_future and self._search_future.cancel():
            self._search_future = None

    def _start_search(self, pair: ImagePair, *, is_photo: bool) -> None:
        """Submit a registration search of this pair to the worker, or run it inline if there is no worker."""
        visible, thermal, skew_motion = pair.visible, pair.thermal, pair.skew_motion
        prior = self._tracker.rig.decay_displacement().compose_with(skew_motion) if self._tracker else None
        orientation = self._build_orientation_warp(get_image_size(visible), get_image_size(thermal))
        if self._worker:  # the caller may reuse its arrays before the worker reads them
            visible, thermal = visible.copy(), thermal.copy()
        job = partial(
            search_registration,
            visible,
            thermal,
            self._lenses,
            orientation,
            prior,
            self._failed_search_count,
            self._focal_ratio,
        )
        if self._worker:
            self._search_future = self._worker.submit(job)
        else:
            candidate, self._search_future = job(), Future()
            self._search_future.set_result(candidate)
        self._search_context = _SearchContext(skew_motion, self._lens_states, pair.stamp_ns, is_photo)

    def _collect_search(self, pair: ImagePair) -> bool:
        """Apply the result of the pending search if it has finished, and return whether it had."""
        context = self._search_context
        if context is None or self._search_future is None or not self._search_future.done():
            return False
        try:
            candidate = self._search_future.result()
        finally:  # a retained future's exception and traceback would form a cycle with the images
            self._search_future = self._search_context = None
        if candidate.warp is None:
            if not self._is_confirmed_since(context.stamp_ns, pair.stamp_ns):
                self._schedule_retry(candidate.texture_fraction, pair.stamp_ns)
            return True
        warp = candidate.warp.compose_with(invert_matrix(context.skew_motion))
        if context.stamp_ns != pair.stamp_ns:
            self._apply_delayed_result(pair, warp, candidate.evidence_ratio, context)
            return True
        if self._tracker and candidate.is_near_prior and context.is_photo:
            self._tracker.accept_search_result(warp)
        else:
            self._adopt_warp(warp)
        self._confirm_warp(candidate.evidence_ratio)
        return True

    def _is_confirmed_since(self, searched_ns: int, stamp_ns: int) -> bool:
        """Return whether, at `stamp_ns`, the warp has a valid confirmation from `searched_ns` or later."""
        return not self._is_contradicted and self._unconfirmed_s <= (stamp_ns - searched_ns) / 1e9 + 1e-6

    def _schedule_retry(self, texture_fraction: float, stamp_ns: int) -> None:
        """Update the backoff, the mismatch penalty and the `lost` state after a failed search."""
        self._failed_search_count = self._failed_search_count + 1 if texture_fraction else 0
        retry_delay_s = min(RETRY_DELAY_STEP_S * max(self._failed_search_count, 1), MAX_RETRY_DELAY_S)
        self._next_search_ns = stamp_ns + retry_delay_s * 1e9
        self._mismatch_penalty_s += MISMATCH_PENALTY_WEIGHT * texture_fraction * retry_delay_s
        self._is_lost |= texture_fraction > 0.6 and self._unconfirmed_s > LOST_TIMEOUT_S

    def _apply_delayed_result(self, pair: ImagePair, warp: Warp, search_ratio: float, context: _SearchContext) -> None:
        """Apply `warp`, which a search found on an earlier pair with `search_ratio`, as far as `pair` supports it.

        The warp includes the earlier pair's timing error, so it is no evidence that the current pair is aligned.
        """
        converted = convert_warp(warp, context.lens_states, self._lens_states)
        evidence, fitted, evidence_ratio = _test_hypothesis(pair, converted, search_ratio)
        if evidence is Evidence.CONTRADICTING and converted is not warp:  # the reported zoom may be wrong
            unconverted_result = _test_hypothesis(pair, warp, search_ratio)
            if unconverted_result[0] is Evidence.SUPPORTING:
                evidence, fitted, evidence_ratio = unconverted_result
        tracker = self._tracker
        if tracker and self._is_confirmed_since(context.stamp_ns, pair.stamp_ns):
            is_better = evidence_ratio > self._confirmed_ratio or self._unconfirmed_s > TRACKING_TIMEOUT_S
            if not (evidence is Evidence.SUPPORTING and is_better):
                if converted.compute_distance(tracker.rig) < SAME_MOUNTING_DISTANCE:
                    tracker.update_rig_average(converted)
                return
        if evidence is Evidence.SUPPORTING:
            self._adopt_warp(fitted)
            self._confirm_warp(evidence_ratio)
        elif evidence is Evidence.INCONCLUSIVE:
            self._adopt_warp(converted)
            self._confirm_warp(search_ratio)
            self._unconfirmed_s = (pair.stamp_ns - context.stamp_ns) / 1e9
        elif tracker is None:  # even an outdated warp is closer than the initial one
            self._adopt_warp(converted)
            self._confirmed_ratio, self._is_contradicted = search_ratio, True

    def _adopt_warp(self, warp: Warp) -> None:
        """Average a search's `warp` into the rig if it is close. Otherwise start a new tracker from it."""
        tracker, fallback = self._tracker, self._fallback_tracker
        if tracker and warp.compute_distance(tracker.rig) < SAME_MOUNTING_DISTANCE:
            tracker.accept_search_result(warp)
            return
        if tracker and (fallback is None or tracker.confirmation_count >= fallback.confirmation_count):
            tracker.restart()
            self._fallback_tracker = tracker
        self._is_provisional = bool(tracker and tracker.confirmation_count)
        self._tracker = RegistrationTracker(warp)

    def _confirm_warp(self, evidence_ratio: float) -> None:
        """Record that a pair supports the warp with `evidence_ratio`, and reset the timeouts and the backoff."""
        self._evidence_ratio, self._is_lost, self._failed_search_count = evidence_ratio, False, 0
        self._confirmed_ratio, self._is_contradicted = evidence_ratio, False
        self._unconfirmed_s = self._mismatch_penalty_s = 0.0
        if self._tracker:
            self._tracker.count_confirmation()
            self._is_provisional &= self._tracker.confirmation_count < ESTABLISHED_CONFIRMATION_COUNT

    def _build_alignment(
        self, sizes: tuple[Size, Size], skew_motion: Array, *, has_images: bool, outage_s: float = 0.0
    ) -> Alignment:
        """Build the current Alignment with its state and confidence. `outage_s` is the time since the last pair."""
        if self._tracker is None or self._sizes is None or not all(map(has_same_aspect_ratio, sizes, self._sizes)):
            state = AlignmentState.OFF if self.settings.mode == "off" else AlignmentState.SEARCHING
            return Alignment(self._build_initial_warp(sizes), *sizes, state=state)
        if self.settings.mode == "fixed":
            return Alignment(self._tracker.rig, *sizes, self._lenses, AlignmentState.FIXED, 1.0)
        is_tracking = has_images and not self._is_contradicted and self._unconfirmed_s <= TRACKING_TIMEOUT_S
        is_hold_expired = self._unconfirmed_s + self._mismatch_penalty_s + outage_s > HOLD_TIMEOUT_S

        if is_tracking:
            state, evidence_ratio = AlignmentState.TRACKING, self._evidence_ratio
        elif self._is_lost:
            state, evidence_ratio = AlignmentState.LOST, 0.0
        elif is_hold_expired or self._is_contradicted or self._is_provisional:
            state, evidence_ratio = AlignmentState.UNCONFIRMED, 0.0
        else:
            state = AlignmentState.HOLDING
            evidence_ratio = min(self._evidence_ratio, 1) * 0.5 ** (max(outage_s, 0) / CONFIDENCE_HALF_LIFE_S)

        return Alignment(
            self._tracker.warp.compose_with(skew_motion),
            *sizes,
            self._lenses,
            state,
            evidence_ratio**2 / (1 + evidence_ratio**2),
        )

    def _build_initial_warp(self, sizes: tuple[Size, Size]) -> Warp:
        """Build the warp to use before a lock: centred and scaled by the focal lengths if known, else stretched."""
        orientation, focal_ratio = self._build_orientation_warp(*sizes), self._focal_ratio
        if focal_ratio and self._sizes and all(map(has_same_aspect_ratio, sizes, self._sizes)):
            nominal = orientation.apply_zoom(focal_ratio)
            if self.settings.mode == "auto" and nominal.is_valid():
                return nominal
        return orientation.stretch_to_visible()

    def _build_orientation_warp(self, visible_size: Size, thermal_size: Size) -> Warp:
        """Build the warp that applies only the `rotate_deg` and `mirror` settings."""
        rotation = build_similarity(1, -math.radians(self.settings.rotate_deg)).round()
        flip = np.diag([-1 if self.settings.mirror else 1, 1, 1])
        return Warp(flip @ rotation, Box.from_image_size(visible_size), Box.from_image_size(thermal_size))

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)


def _test_hypothesis(pair: ImagePair, warp: Warp, expected_ratio: float) -> tuple[Evidence, Warp, float]:
    """Fit `warp` to `pair` and verify it. Return the pair's evidence, the fitted warp and its evidence ratio."""
    tracker = RegistrationTracker(warp)
    evidence_ratio = tracker.fit_pair(pair)
    evidence = classify_evidence(pair, tracker.warp, evidence_ratio, expected_ratio, is_suspect=True)
    return evidence, tracker.warp, evidence_ratio


def _describe_aspect_mismatch(calibration: Registration, sizes: tuple[Size, Size]) -> str:
    """Return why `calibration` cannot be rescaled to the visible and thermal `sizes`, or "" if it can."""
    for camera, calibration_size, size in zip(
        Camera, (calibration.visible_size, calibration.thermal_size), sizes, strict=True
    ):
        if not has_same_aspect_ratio(calibration_size, size):
            return (
                f"it was made for {camera.value} images of {calibration_size[0]}x{calibration_size[1]}, "
                f"and these are {size[0]}x{size[1]}; "
                "a different aspect ratio implies a different sensor crop, so it cannot be rescaled"
            )
    return ""
