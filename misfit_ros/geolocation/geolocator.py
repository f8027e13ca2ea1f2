"""The pipeline stage that assigns ground positions and target IDs to tracks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product

from misfit_ros.alignment import Alignment, AlignmentState
from misfit_ros.alignment.lens import Lens
from misfit_ros.frames import SECOND_NS, Array, Camera, Capture, Frame, Pair
from misfit_ros.geolocation.ground_model import BAROMETER_ERROR_M, IMAGE_MOTION_SOURCE_ID, GroundModel
from misfit_ros.geolocation.ground_probe import GroundProbe
from misfit_ros.geolocation.intrinsics import NOMINAL_FOCAL_ERROR, CameraIntrinsics, derive_intrinsics
from misfit_ros.geolocation.pose import PoseEstimator
from misfit_ros.geolocation.projection import CameraProjection
from misfit_ros.geolocation.surfaces import TRIANGULATION
from misfit_ros.geolocation.target_registry import TargetRegistry, TargetState
from misfit_ros.settings import Settings

OBSERVATION_INTERVAL_NS = SECOND_NS // 3
"""Minimum time between two position updates of one track in video."""
MAX_UPDATE_RATES_HZ = {Camera.THERMAL: 20, Camera.VISIBLE: 6}
"""Limit on the position updates of each camera's known tracks together, which bounds the cost of a crowd."""
NO_POSITION, NO_ATTITUDE = "the aircraft's position is not known", "the camera's attitude is not known"
NO_FOCAL_LENGTH = "the focal length is not known; set ground.thermal_fov_deg"
NO_VISIBLE_FOCAL_LENGTH = "the focal length is not known; set ground.visible_fov_deg"
NO_HEIGHT = "the height above the ground is not known"


@dataclass(frozen=True)
class ProjectionResult:
    """Each camera's projection onto the ground, and a message that names any missing input.

    Without a height there is still a projection, which gives bearings and can triangulate.
    """

    projection: CameraProjection | None
    """The projection of thermal pixels."""
    failure_reason: str = ""
    visible_projection: CameraProjection | None = None


class Geolocator:
    """Projects tracks to the ground, and merges the tracks of one target into a single position estimate."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._ground_model = settings, GroundModel(settings.ground)
        self.reset()

    def reset(self) -> None:
        """Discard all targets and everything that was measured of the ground."""
        self._ground_model.reset()
        self._pose_estimator, self._ground_probe, self._registry = PoseEstimator(), GroundProbe(), TargetRegistry()
        self._last_observed_ns: dict[Camera, dict[int, int]] = {camera: {} for camera in Camera}
        self._last_frame_ns = dict.fromkeys(Camera, 0)

    def compute_projection(self, pair: Pair, alignment: Alignment, lenses: Mapping[Camera, Lens]) -> ProjectionResult:
        """Return the projection from each camera's pixels to the ground, or the reason why there is none.

        `lenses` holds the lens models from CameraInfo, which take precedence over other focal lengths. Pairs must be
        passed in order, because the aircraft's velocity and earlier laser ranges carry over.
        """
        frames = [frame for frame in (pair.thermal, pair.visible) if frame]
        if not (frames := [frame for frame in frames if frame.capture.latitude_deg is not None]):
            return ProjectionResult(None, NO_POSITION)
        if not (frames := [frame for frame in frames if _has_attitude(frame.capture)]):
            return ProjectionResult(None, NO_ATTITUDE)
        known_lenses = self._get_focal_lengths(pair) | dict(lenses)
        if pair.is_visible_only:  # it may come from a third lens, which the calibration and alignment do not describe
            lens = pair.reference_frame.capture.focal_length or known_lenses.get(Camera.VISIBLE)
            known_lenses = {Camera.VISIBLE: lens} if lens else {}
            alignment = replace(alignment, state=AlignmentState.OFF)
        frames.sort(key=lambda frame: (not _has_height(frame.capture), frame.capture.attitude_borrowed))
        no_focal_length = NO_FOCAL_LENGTH if pair.thermal else NO_VISIBLE_FOCAL_LENGTH
        for camera, frame in product((Camera.THERMAL, Camera.VISIBLE), frames):
            if intrinsics := self._derive_intrinsics(camera, pair, frame, alignment, known_lenses):
                break
        else:
            return ProjectionResult(None, no_focal_length)
        pose = self._pose_estimator.estimate_pose(pair, frame)
        ground, projection = self._ground_model.update(pose), None
        reason = "" if ground.is_known or frame.capture.range_m else NO_HEIGHT
        if camera is Camera.THERMAL:
            projection = CameraProjection(pose, intrinsics, ground, alignment.thermal_size)
            if pair.visible:
                intrinsics = self._derive_intrinsics(Camera.VISIBLE, pair, frame, alignment, known_lenses)
        if not (pair.visible and intrinsics):
            return ProjectionResult(projection, reason if projection and pair.thermal else no_focal_length)
        visible_projection = CameraProjection(pose, intrinsics, ground, alignment.visible_size, Camera.VISIBLE)
        return ProjectionResult(
            projection, reason if projection or not pair.thermal else no_focal_length, visible_projection
        )

    def measure_ground(self, projection: CameraProjection | None, motion: Array | None) -> None:
        """Triangulate the ground from a new frame's 3 x 3 image `motion`. None stands for an unknown input."""
        if not projection:
            self._ground_probe = GroundProbe()
        elif point := self._ground_probe.update(projection, motion):
            self._ground_model.add_point(projection.pose, *point, IMAGE_MOTION_SOURCE_ID)

    def update_targets(
        self,
        projection: CameraProjection,
        track_pixels: Mapping[int, tuple[float, float]],
        stamp_ns: int,
        is_photo: bool,
        *,
        measures_ground: bool = True,
    ) -> None:
        """Update the targets from one frame's tracks. `track_pixels` maps each track ID to (x, y) in `projection`.

        In video, a known track is observed at most once per OBSERVATION_INTERVAL_NS, the least recent first. If
        `measures_ground`, triangulated targets also become points of the ground model.
        """
        camera, last_frame_ns = projection.camera, self._last_frame_ns[projection.camera]
        last_observed_ns = {} if is_photo or stamp_ns < last_frame_ns else self._last_observed_ns[camera]
        last_observed_ns = {
            track_id: observed_ns
            for track_id, observed_ns in last_observed_ns.items()
            if track_id in track_pixels or stamp_ns - observed_ns < OBSERVATION_INTERVAL_NS
        }
        for track_id in self._registry.split_targets(track_pixels.keys()):
            last_observed_ns.pop(track_id, None)
        stale_ids = [
            track_id
            for track_id in sorted(last_observed_ns, key=last_observed_ns.__getitem__)
            if stamp_ns - last_observed_ns[track_id] >= OBSERVATION_INTERVAL_NS
        ]
        max_count = _count_allowed_updates(camera, last_frame_ns, stamp_ns)
        due_ids = [track_id for track_id in track_pixels if track_id not in last_observed_ns] + stale_ids[:max_count]
        self._last_observed_ns[camera] = last_observed_ns | dict.fromkeys(due_ids, stamp_ns)
        self._last_frame_ns[camera] = stamp_ns
        if not due_ids:
            return
        observations = {track_id: projection.create_observation(track_pixels[track_id]) for track_id in due_ids}
        estimates = self._registry.add_observations(projection, observations, track_pixels.keys(), is_photo)
        for target_id, estimate in estimates.items():
            if measures_ground and estimate.method == TRIANGULATION and estimate.is_range_improved:
                error_m = math.hypot(BAROMETER_ERROR_M, estimate.range_error_m)
                self._ground_model.add_point(projection.pose, estimate.offset_m, error_m, target_id)

    def remove_tracks(self, track_ids: Iterable[int]) -> None:
        """Discard all that was observed of retracted tracks, including any ground point that they triangulated."""
        for track_id in track_ids:
            self._ground_model.remove_point(self._registry.get_target(track_id).target_id)
            self._registry.remove_track(track_id)
            for last_observed_ns in self._last_observed_ns.values():
                last_observed_ns.pop(track_id, None)

    def get_target(self, track_id: int) -> TargetState:
        """Return the state of the track's target at its latest observation."""
        return self._registry.get_target(track_id)

    def _derive_intrinsics(
        self, camera: Camera, pair: Pair, frame: Frame, alignment: Alignment, lenses: Mapping[Camera, Lens | float]
    ) -> CameraIntrinsics | None:
        """Return `camera`'s intrinsics for the pose of `frame`, from `lenses` or else a vendor's typical lens."""
        posed_camera = frame.camera.other if frame.capture.attitude_borrowed else frame.camera
        distortions = {each.camera: each.capture.radial_distortion for each in (pair.visible, pair.thermal) if each}
        intrinsics = derive_intrinsics(camera, posed_camera, alignment, lenses, distortions, self._settings.alignment)
        if intrinsics or frame is not pair.thermal or not frame.capture.typical_focal_length:
            return intrinsics
        lenses = {Camera.THERMAL: frame.capture.typical_focal_length}
        intrinsics = derive_intrinsics(camera, posed_camera, alignment, lenses, distortions, self._settings.alignment)
        return intrinsics and replace(intrinsics, focal_error=NOMINAL_FOCAL_ERROR)

    def _get_focal_lengths(self, pair: Pair) -> dict[Camera, Lens | float]:
        """Return each camera's focal length in image widths, from frame metadata or else the field-of-view settings."""
        ground = self._settings.ground
        fovs_deg = {Camera.VISIBLE: ground.visible_fov_deg, Camera.THERMAL: ground.thermal_fov_deg}
        declared = {
            camera: 0.5 / math.tan(math.radians(fov_deg / 2)) for camera, fov_deg in fovs_deg.items() if fov_deg
        }
        frames: list[Frame] = [frame for frame in (pair.visible, pair.thermal) if frame]
        return {
            **declared,
            **{frame.camera: frame.capture.focal_length for frame in frames if frame.capture.focal_length},
        }


def _count_allowed_updates(camera: Camera, last_frame_ns: int, stamp_ns: int) -> int:
    """Return how many known tracks a frame may observe under MAX_UPDATE_RATES_HZ. A thermal frame may observe one."""
    rate_hz = MAX_UPDATE_RATES_HZ[camera]
    if camera is Camera.THERMAL:
        return max(round(rate_hz * (stamp_ns - last_frame_ns) / SECOND_NS), 1)
    return max(rate_hz * stamp_ns // SECOND_NS - rate_hz * last_frame_ns // SECOND_NS, 0)


def _has_attitude(capture: Capture) -> bool:
    """Return whether `capture` has a yaw and a pitch. All-zero angles are how cameras record an unknown attitude."""
    angles = capture.yaw_deg, capture.pitch_deg, capture.roll_deg
    return None not in angles[:2] and any(angles)


def _has_height(capture: Capture) -> bool:
    return bool(capture.height_m or capture.range_m)
