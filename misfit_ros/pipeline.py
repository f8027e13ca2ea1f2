"""The frame pipeline that the node and every command share."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import fields, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from misfit_ros.alignment import Aligner, AlignmentState
from misfit_ros.alignment.person_matcher import PersonMatcher
from misfit_ros.coverage import SearchCoverage, SkipReason
from misfit_ros.detection import Detections, PersonDetector, get_score_threshold
from misfit_ros.detection.detector import select_detector_weights
from misfit_ros.detection.size_gate import demote_oversized_detections
from misfit_ros.errors import ImageError, SettingsError
from misfit_ros.frames import SECOND_NS, Array, Camera, CameraState, Capture, Pair
from misfit_ros.fusion import FusionBackend, FusionOutput, create_backend
from misfit_ros.fusion.emphasis import FADE_OUT_TIME_CONSTANT_S, Emphasis, EmphasisEstimator
from misfit_ros.geolocation import CameraProjection, Geolocator, ProjectionResult
from misfit_ros.hot_spots import HotSpot, create_hot_spots, create_visible_hot_spots
from misfit_ros.inference.devices import get_thread_count
from misfit_ros.preprocessing.aligned_pair import AlignedPair
from misfit_ros.preprocessing.preparer import Preparer, create_pair
from misfit_ros.preprocessing.preprocessor import PreprocessedPair, ThermalFrame
from misfit_ros.result import Result
from misfit_ros.settings import Settings
from misfit_ros.tracking import CONTINUATION_SCORE_RATIO, Tracker, TrackingResult, TrackSnapshot
from misfit_ros.tracking.sensor_association import SensorAssociator, VisibleSupport
from misfit_ros.tracking.visible_search import VisibleSearch, VisibleTracks

__all__ = ["Pipeline", "Preparer", "Result"]
RECENT_TRACK_S = 1.0
"""The minimum time for which a track stays in `Result.glimpses` after it was last reported."""
_REFINABLE_STATES = (AlignmentState.TRACKING, AlignmentState.HOLDING)
_SKIP_REASONS = {CameraState.LOST: SkipReason.UNREADABLE, CameraState.BLANK: SkipReason.BLANK}


class Pipeline:
    """Runs every stage on a stream of pairs. It owns all state between pairs, and uses stamps, not the wall clock."""

    def __init__(
        self,
        settings: Settings,
        worker: Executor | None = None,
        backend: FusionBackend | None = None,
        *,
        has_still_photos: bool = False,
    ) -> None:
        """If `worker` is given, alignment searches run on it, and no pair waits for one or for GPU initialisation.

        `has_still_photos` makes `hot_spots.model: auto` select the large detector.
        """
        live = worker is not None
        self.backend = backend or create_backend(settings, live=live)
        device = self.backend.device
        weights = select_detector_weights(settings.hot_spots, prefer_large=has_still_photos or device == "cuda")
        self.detector = PersonDetector(weights, get_thread_count(settings), device, live=live)
        self.preparer = Preparer(settings, worker, self.detector.is_black_hot)
        self._geolocator = Geolocator(settings)
        self._last_output_ns: int | None = None
        self._reset_tracking()

    @classmethod
    def create(cls, settings: Mapping[str, object] | None = None) -> "Pipeline":
        """Create a pipeline with the default settings, overridden by `settings`, whose keys are dotted names."""
        return cls(Settings().apply_changes(settings or {}))

    @property
    def settings(self) -> Settings:
        return self.preparer.settings

    @property
    def aligner(self) -> Aligner:
        return self.preparer.aligner

    @property
    def record(self) -> SearchCoverage:
        """The search coverage since the last `reset` or `reset_coverage`."""
        return self._coverage

    def process(
        self,
        visible: Array | None,
        thermal: Array | None,
        stamp_ns: int,
        *,
        skew_ns: int = 0,
        restart: bool = False,
        search: bool = True,
        capture: Capture | None = None,
    ) -> Result:
        """Run `process_pair` on an RGB uint8 image and a thermal image of any size and depth.

        None stands for a lost camera. `skew_ns` is thermal time minus visible time, `restart` marks a separate photo,
        and `capture` describes the visible camera.
        """
        return self.process_pair(create_pair(visible, thermal, stamp_ns, skew_ns, restart, capture), search=search)

    def process_pair(
        self, pair: Pair, *, search: bool = True, skip_reason: SkipReason = SkipReason.NOT_REQUESTED
    ) -> Result:
        """Preprocess, align, search, track, geolocate and fuse one pair. `search=False` skips detection and tracking.

        A usable frame that is not searched is recorded with `skip_reason`. If this raises an ImageError, the pair is
        recorded as unreadable. After any other exception it is not recorded.
        """
        frames = self.preprocess_pair(pair)
        aligned = self.align_pair(frames)
        geolocation = self.compute_projection(frames, aligned)
        visible_tracks = self.search_visible(frames, aligned, geolocation.visible_projection, search=search)
        detections = self.detect_people(aligned) if search and self._needs_detection(frames.thermal) else None
        tracks = self.update_tracks(frames, detections, geolocation.projection, aligned, visible_tracks)
        aligned = self.refine_alignment(aligned, tracks)
        support = self.associate_sensors(aligned, tracks, visible_tracks)
        self.geolocate_tracks(aligned, tracks, support, geolocation)
        fusion = self.fuse_images(aligned, tracks) if aligned.pictured else None
        self._record_coverage(pair, frames.thermal.state, None if tracks else skip_reason)
        self._record_visible_coverage(pair, frames.visible_state, None if visible_tracks.is_searched else skip_reason)
        return self.create_result(
            aligned,
            tracks,
            support,
            geolocation,
            fusion,
            is_visible_searched=visible_tracks.is_searched,
            is_visible_only=pair.is_visible_only,
        )

    def try_process_pair(
        self, pair: Pair, *, search: bool = True, skip_reason: SkipReason = SkipReason.NOT_REQUESTED
    ) -> Result | None:
        """Run `process_pair`, but return None instead of raising ImageError if the pair has no readable image."""
        try:
            return self.process_pair(pair, search=search, skip_reason=skip_reason)
        except ImageError:
            return None

    def preprocess_pair(self, pair: Pair) -> PreprocessedPair:
        """Decode and tone-map `pair`. After a time jump or at a still photo, also restart coverage and tracking."""
        preprocessor = self.preparer.preprocessor
        if preprocessor.is_restart(pair):
            self._coverage.restart(pair.stamp_ns)
        try:
            frames = preprocessor.process_pair(pair, self.settings)
        except ImageError:
            self._record_coverage(pair, CameraState.LOST, SkipReason.UNREADABLE)
            self._record_visible_coverage(pair, CameraState.LOST, SkipReason.UNREADABLE)
            raise
        if frames.restart:
            self._tracker.restart(has_visible=frames.are_both_live)
            self._visible_search.restart()
            self._associator.restart()
            self._person_matcher.restart()
            self._emphasis_estimator.restart()
            self._last_output_ns = None
        return frames

    def align_pair(self, frames: PreprocessedPair) -> AlignedPair:
        return self.preparer.align_pair(frames)

    def detect_people(self, aligned: AlignedPair, min_score: float | None = None) -> Detections:
        """Detect people in one pair, without tracking. `min_score` defaults to the score that continues a track."""
        threshold = get_score_threshold(aligned.settings.hot_spots.sensitivity)
        return self.detector.detect_people(aligned, threshold, min_score or CONTINUATION_SCORE_RATIO * threshold)

    def compute_projection(self, frames: PreprocessedPair, aligned: AlignedPair) -> ProjectionResult:
        """Compute each camera's projection to the ground, and measure the ground from the image's motion."""
        pair, thermal, alignment = frames.pair, frames.thermal, aligned.alignment
        lenses = self.aligner.get_lenses((alignment.visible_size, alignment.thermal_size))
        geolocation = self._geolocator.compute_projection(pair, alignment, lenses)
        if pair.thermal and not pair.is_thermal_repeat:
            motion = thermal.motion if thermal.state is CameraState.LIVE else None
            self._geolocator.measure_ground(geolocation.projection, motion)
        return geolocation

    def search_visible(
        self, frames: PreprocessedPair, aligned: AlignedPair, projection: CameraProjection | None, *, search: bool
    ) -> VisibleTracks:
        """Search the visible image for clothing if that is due, and return its tracks.

        Without a thermal camera, the visible image's motion also measures the ground.
        """
        if not frames.settings.hot_spots.visible_search:
            self._visible_search.restart()
            return VisibleTracks()
        tracks = self._visible_search.update(frames, aligned.alignment, projection, search=search)
        if frames.pair.is_visible_only:
            self._geolocator.measure_ground(projection, tracks.motion)
        return tracks

    def update_tracks(
        self,
        frames: PreprocessedPair,
        detections: Detections | None,
        projection: CameraProjection | None,
        aligned: AlignedPair,
        visible_tracks: VisibleTracks,
    ) -> TrackingResult | None:
        """Associate `detections` with the tracks, and return the thermal frame's tracks; None if it was not searched.

        Where `projection` gives the range, a detection too large to be a person ranks last. A thermal frame that an
        earlier pair carried returns the tracks from that pair. A new track on one of `visible_tracks` continues its id.
        """
        thermal = frames.thermal
        if thermal.is_searchable and thermal not in self._tracks_by_frame:
            self._tracker.add_camera_motion(thermal.motion)
            self._tracks_by_frame[thermal] = None
        if detections is not None:
            threshold = get_score_threshold(frames.settings.hot_spots.sensitivity)
            if projection and thermal.state is CameraState.LIVE:
                min_pixel_sizes_m, _ = projection.compute_pixel_sizes_m(detections.centres)
                detections = demote_oversized_detections(detections, min_pixel_sizes_m, threshold)
            inherit_track_id = partial(self._associator.inherit_track_id, visible_tracks, aligned.alignment)
            tracks = self._tracker.update(detections, thermal.grey, thermal.time_ns, threshold, inherit_track_id)
            self._tracks_by_frame[thermal] = tracks
        return self._tracks_by_frame.get(thermal)

    def refine_alignment(self, aligned: AlignedPair, tracks: TrackingResult | None) -> AlignedPair:
        """Correct the warp locally at each tracked person, whose parallax differs from the ground's."""
        if not (tracks and aligned.usable and aligned.alignment.state in _REFINABLE_STATES):
            return aligned
        people = [(track.track_id, track.centre, track.size) for track in tracks.reported]
        alignment = self._person_matcher.refine_alignment(
            aligned.alignment, aligned.visible, aligned.thermal_grey, people, aligned.stamp_ns
        )
        return replace(aligned, alignment=alignment)

    def associate_sensors(
        self, aligned: AlignedPair, tracks: TrackingResult | None, visible_tracks: VisibleTracks
    ) -> VisibleSupport:
        """Divide `visible_tracks` into those that support one of the thermal `tracks` and those that stand alone."""
        threshold = get_score_threshold(aligned.settings.hot_spots.sensitivity)
        return self._associator.associate_tracks(tracks, visible_tracks, aligned.alignment, aligned.stamp_ns, threshold)

    def geolocate_tracks(
        self,
        aligned: AlignedPair,
        tracks: TrackingResult | None,
        support: VisibleSupport,
        geolocation: ProjectionResult,
    ) -> None:
        """Update the ground position of each reported track, unless the image is frozen and so has an earlier pose.

        A retracted track's observations are discarded. While thermal is live, colours do not alter the ground model.
        """
        self._geolocator.remove_tracks((tracks.osd_track_ids if tracks else ()) + support.osd_track_ids)
        update_targets = partial(self._geolocator.update_targets, stamp_ns=aligned.stamp_ns, is_photo=aligned.restart)
        is_thermal_live = aligned.thermal_state is CameraState.LIVE
        if geolocation.projection and tracks and is_thermal_live:
            update_targets(geolocation.projection, {track.track_id: track.centre for track in tracks.reported})
        if geolocation.visible_projection and support.visible_only:
            pixels = {track.track_id: track.centre for track in support.visible_only}
            update_targets(geolocation.visible_projection, pixels, measures_ground=not is_thermal_live)

    def fuse_images(self, aligned: AlignedPair, tracks: TrackingResult | None = None) -> FusionOutput:
        """Compute the fused image and attention maps of one pair, with the thermal `tracks` as bright silhouettes.

        Without thermal, the image is a copy of visible.
        """
        if aligned.displays_thermal:
            emphasis, tint = self._estimate_emphasis(aligned, tracks), aligned.settings.warm_tint
            return self.backend.fuse_pair(aligned.visible, aligned.thermal_grey, aligned.mesh, emphasis, tint=tint)
        height, width = (max(length // 8, 1) for length in aligned.visible.shape[:2])
        attention = np.stack([np.ones((height, width), np.float32), np.zeros((height, width), np.float32)])
        return FusionOutput(aligned.visible.copy(), attention)

    def create_result(
        self,
        aligned: AlignedPair,
        tracks: TrackingResult | None,
        support: VisibleSupport,
        geolocation: ProjectionResult,
        fusion: FusionOutput | None,
        *,
        is_visible_searched: bool,
        is_visible_only: bool,
    ) -> Result:
        """Assemble the stages' outputs, with the tracks converted to hot spots in visible pixels."""
        to_visible, get_target = aligned.alignment.to_visible, self._geolocator.get_target
        reported = tracks.reported if tracks else ()
        hot_spots = (
            create_hot_spots(reported, to_visible, aligned.celsius, get_target, support.scores) if reported else ()
        ) + self._create_visible_hot_spots(aligned, support.visible_only)
        return Result(
            **{field.name: getattr(aligned, field.name) for field in fields(AlignedPair)},
            fusion=fusion,
            searched=tracks is not None,
            hot_spots=tuple(sorted(hot_spots, key=lambda hot_spot: hot_spot.sort_key)),
            candidates=create_hot_spots(tracks.unreported, to_visible) if tracks and fusion else (),
            glimpses=self._create_glimpses(aligned, hot_spots) if fusion else (),
            osd_track_ids=(tracks.osd_track_ids if tracks else ()) + support.osd_track_ids,
            coverage=self._coverage.get_snapshot(),
            projection=geolocation.projection,
            not_located=geolocation.failure_reason,
            visible_searched=is_visible_searched,
            is_visible_only=is_visible_only,
            visible_projection=geolocation.visible_projection,
        )

    def get_decode_error(self, camera: Camera) -> str | None:
        """Return the error message of `camera`'s latest image, or None if that image was decoded."""
        return self.preparer.preprocessor.get_decode_error(camera)

    def warm_up(self) -> None:
        """Run the stages on random images, so that lazy initialisation does not delay the first real pairs."""
        rng = np.random.default_rng(0)
        visible, thermal = rng.integers(0, 256, (120, 160, 3), np.uint8), rng.integers(0, 999, (96, 128), np.uint16)
        preparer = Preparer(Settings())
        for stamp_ns in (0, SECOND_NS // 10):
            aligned = preparer.prepare(visible, thermal, stamp_ns, skew_ns=1)
        self.detect_people(aligned)
        self.backend.fuse_pair(aligned.visible, aligned.thermal_grey, aligned.mesh)

    def change(self, changes: Mapping[str, object]) -> None:
        """Apply `changes` to live settings from the next pair on. If any raises SettingsError, none is applied."""
        settings, old_values = self.settings.apply_changes(changes), self.settings.get_values()
        declarations = settings.get_declarations()
        changed_names = [name for name, value in settings.get_values().items() if value != old_values[name]]
        if read_only_names := [name for name in changed_names if not declarations[name].live]:
            raise SettingsError(f"{', '.join(read_only_names)} can only be set at the start")
        self.preparer.settings = settings

    def reset(self) -> None:
        """Discard all state from earlier pairs, except a calibration loaded from a file."""
        self.preparer.reset()
        self.detector.reset()
        self._geolocator.reset()
        self._reset_tracking()

    def reset_coverage(self) -> SearchCoverage:
        """Start an empty search coverage for a new stream, and return it."""
        self._coverage = SearchCoverage()
        return self._coverage

    def _reset_tracking(self) -> None:
        self._tracker, self._person_matcher = Tracker(), PersonMatcher()
        self._visible_search, self._associator = VisibleSearch(), SensorAssociator(self._tracker.allocate_track_id)
        self._tracks_by_frame: WeakKeyDictionary[ThermalFrame, TrackingResult | None] = WeakKeyDictionary()
        """The tracks of each thermal frame that is still cached; None for one that has not been searched."""
        self._emphasis_estimator = EmphasisEstimator()
        self._last_output_ns = None
        self.reset_coverage()

    def _estimate_emphasis(self, aligned: AlignedPair, tracks: TrackingResult | None) -> Emphasis:
        reported, unreported = (tracks.reported, tracks.unreported) if tracks else ((), ())
        recent = self._tracker.get_recent_tracks(aligned.stamp_ns, 4 * FADE_OUT_TIME_CONSTANT_S)
        reported_ids, settings = {track.track_id for track in reported}, aligned.settings
        return self._emphasis_estimator.update(
            (aligned.visible, aligned.thermal_grey),
            aligned.stamp_ns,
            [*reported, *unreported],
            [track for track in recent if track.track_id not in reported_ids],
            get_score_threshold(settings.hot_spots.sensitivity),
            settings.person_emphasis,
        )

    def _needs_detection(self, thermal: ThermalFrame) -> bool:
        return thermal.is_searchable and self._tracks_by_frame.get(thermal) is None

    def _record_coverage(self, pair: Pair, thermal_state: CameraState, skip_reason: SkipReason | None) -> None:
        """Count the pair's thermal frame as searched or skipped, unless an earlier pair has counted it."""
        if pair.thermal is None:
            self._coverage.record_missing_thermal(pair.stamp_ns, is_expected=not pair.is_visible_only)
        elif not pair.is_thermal_repeat:
            self._coverage.record_frame(
                pair.stamp_ns + pair.skew_ns,
                skip_reason and _SKIP_REASONS.get(thermal_state, skip_reason),
                file=pair.thermal.photo_filename,
                frozen=not skip_reason and thermal_state is CameraState.FROZEN,
            )

    def _record_visible_coverage(self, pair: Pair, state: CameraState, skip_reason: SkipReason | None) -> None:
        """Count the pair's visible frame, if it has one, as searched or skipped."""
        if pair.visible:
            self._coverage.record_frame(
                pair.stamp_ns,
                skip_reason and _SKIP_REASONS.get(state, skip_reason),
                file=pair.visible.photo_filename,
                frozen=state is CameraState.FROZEN,
                camera=Camera.VISIBLE,
            )

    def _create_visible_hot_spots(self, aligned: AlignedPair, tracks: Sequence[TrackSnapshot]) -> tuple[HotSpot, ...]:
        return create_visible_hot_spots(tracks, aligned.alignment, self._geolocator.get_target)

    def _create_glimpses(self, aligned: AlignedPair, reported: Sequence[HotSpot]) -> tuple[HotSpot, ...]:
        """Return the tracks, other than those `reported`, that this output image should still mark.

        The period covers the interval since the previous output image and that of the radio JPEG, so that a person
        detected only between two images is marked in the next one.
        """
        interval_s = 0 if self._last_output_ns is None else (aligned.stamp_ns - self._last_output_ns) / SECOND_NS
        self._last_output_ns = aligned.stamp_ns
        if aligned.restart:
            return ()
        period_s = max(RECENT_TRACK_S, 1.2 / aligned.settings.view.jpeg_max_hz, 1.2 * interval_s)
        marked_ids = {hot_spot.track_id for hot_spot in reported}
        thermal = self._tracker.get_recent_tracks(aligned.stamp_ns, period_s)
        thermal = [track for track in thermal if track.track_id not in marked_ids]
        marked_ids |= {track.track_id for track in thermal}
        visible = self._associator.select_recent_tracks(
            self._visible_search.get_recent_tracks(aligned.stamp_ns, period_s),
            marked_ids,
            get_score_threshold(aligned.settings.hot_spots.sensitivity),
        )
        return create_hot_spots(
            thermal, aligned.alignment.to_visible, get_target=self._geolocator.get_target
        ) + self._create_visible_hot_spots(aligned, visible)
