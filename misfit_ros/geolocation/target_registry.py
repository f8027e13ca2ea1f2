"""Association of tracks with previously observed targets, and each target's current state."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from misfit_ros.frames import Array, Camera
from misfit_ros.geolocation.coordinates import Bearing, GeoPosition
from misfit_ros.geolocation.estimate import TargetEstimate, estimate_target, select_keyframes
from misfit_ros.geolocation.pose import CameraPose
from misfit_ros.geolocation.projection import CameraProjection, Observation
from misfit_ros.geolocation.surfaces import LEVEL_GROUND

MAX_ERROR_M = 250.0
"""Error radius above which a target gets a bearing and no position."""
MAX_RELATIVE_RANGE_ERROR = 0.25
"""Relative standard deviation of a measured range above which a target's size is unknown."""
SAME_PASS_TIMEOUT_S, SAME_PASS_GATE_M, LATER_PASS_GATE_M = 10.0, 2.0, 6.0
"""Maximum distances for associating a new track with a target.

The gate is tighter within SAME_PASS_TIMEOUT_S of the last observation, because errors change little in one pass.
"""
TARGET_TIMEOUT_S = 1800.0
"""Time after which a position is no evidence that a new track is the same person."""
MAX_ASSOCIATION_ERROR_M = 60.0
"""Error radius above which two positions within the gate are more likely a coincidence than one target."""
MAX_TRACK_COUNT, MAX_HISTORY_COUNT = 20_000, 1000
"""The numbers of tracks that keep their target, and of targets that keep their earlier observations."""
_CELL_SIZE_M = 30.0


class TargetState(NamedTuple):
    """What is known of a track's target. At most one of `position` and `bearing` is set."""

    target_id: int
    position: GeoPosition | None = None
    bearing: Bearing | None = None
    pixel_size_m: float | None = None
    """Metres that one pixel of `camera` spans at the target, if its range is measured."""
    camera: Camera = Camera.THERMAL
    """The camera of the latest observation."""


class _Fix(NamedTuple):
    """A target's state after one observation, with what association needs of it."""

    state: TargetState
    time_s: float = 0.0
    ecef_m: Array | None = None
    """None if the position is too uncertain for association."""
    ecef_velocity_m_s: Array | None = None


@dataclass(eq=False)
class _Target:
    """One physical target."""

    fix: _Fix
    """The latest one. Its target ID is that of the target's first track."""
    camera: Camera
    """Thermal if that camera has ever observed the target, and otherwise visible."""
    fixes_by_track: dict[int, _Fix] = field(default_factory=dict)
    """The fix after each track's latest observation, oldest first."""
    keyframes: list[tuple[int, Observation]] = field(default_factory=list)
    """Selected observations, oldest first, each with its track's ID."""
    grid_cell: tuple[int, ...] = ()


class TargetRegistry:
    """Groups tracks into targets by greedy nearest-neighbour association, using a spatial hash grid.

    Two tracks that appear in the same frame are never assigned to the same target. A new track joins only a target
    of its own camera, so that a thermal track is never filed under a flower, nor its position moved by one.
    """

    def __init__(self) -> None:
        self._targets_by_track: dict[int, _Target] = {}
        self._targets_by_cell: dict[tuple[int, ...], set[_Target]] = defaultdict(set)
        self._targets_with_history: dict[_Target, None] = {}

    def get_target(self, track_id: int) -> TargetState:
        """Return the state of the track's target. An unknown track is its own target, with no position."""
        target = self._targets_by_track.get(track_id)
        return target.fix.state if target else TargetState(track_id)

    def split_targets(self, frame_track_ids: Collection[int]) -> list[int]:
        """Give a new target to each track that shares one with another in the same frame.

        Returns the IDs of the tracks whose target changed, and which therefore need a new observation.
        """
        owners: dict[_Target, int] = {}
        changed_ids: list[int] = []
        # A target's first track has the lowest ID, so it keeps the target.
        for track_id in sorted(frame_track_ids):
            if (target := self._targets_by_track.get(track_id)) and owners.setdefault(target, track_id) != track_id:
                keyframes = [keyframe for keyframe in target.keyframes if keyframe[0] == track_id]
                self.remove_track(track_id)
                fix = _Fix(TargetState(track_id))
                self._targets_by_track[track_id] = _Target(fix, target.camera, {track_id: fix}, keyframes)
                changed_ids += [owners[target], track_id]
        return changed_ids

    def add_observations(
        self,
        projection: CameraProjection,
        observations: Mapping[int, Observation],
        frame_track_ids: Collection[int],
        is_photo: bool,
    ) -> dict[int, TargetEstimate]:
        """Update targets from `observations`, keyed by track ID, and return their estimates by target ID.

        `frame_track_ids` lists every track in the frame, observed or not. Still photos always use LATER_PASS_GATE_M.
        """
        camera = projection.camera
        for track_id in observations if camera is Camera.THERMAL else ():
            if (target := self._targets_by_track.get(track_id)) and target.camera is Camera.VISIBLE:
                self.remove_track(track_id)  # thermal has taken the track over, so it is associated anew
        new_estimates = {
            track_id: estimate_target([observation], projection.compute_range_prior(observation.ray, track_id))
            for track_id, observation in observations.items()
            if track_id not in self._targets_by_track
        }
        occupied_targets = {self._targets_by_track.get(track_id) for track_id in frame_track_ids}
        matches = [
            (distance_m, track_id, target.fix.state.target_id, target)
            for track_id, estimate in new_estimates.items()
            for distance_m, target in self._find_matches(projection.pose, estimate, is_photo)
            if target.camera is camera
        ]
        for _, track_id, _, target in sorted(matches, key=lambda match: match[:3]):
            if track_id in new_estimates and target not in occupied_targets:
                occupied_targets.add(target)
                self._targets_by_track[track_id] = target
                del new_estimates[track_id]
        estimates = {}
        for track_id, observation in observations.items():
            target = self._targets_by_track.setdefault(track_id, _Target(_Fix(TargetState(track_id)), camera))
            target_id, history = target.fix.state.target_id, self._add_keyframe(target, track_id, observation)
            estimates[target_id] = new_estimates.get(track_id) or estimate_target(
                history, projection.compute_range_prior(observation.ray, target_id)
            )
            target.fixes_by_track.pop(track_id, None)
            target.fixes_by_track[track_id] = _create_fix(target_id, observation, estimates[target_id], camera)
            self._set_fix(target, target.fixes_by_track[track_id])
        while len(self._targets_by_track) > MAX_TRACK_COUNT:
            self.remove_track(next(iter(self._targets_by_track)))
        return estimates

    def remove_track(self, track_id: int) -> None:
        """Discard a track's observations, if it has any. Its target returns to the latest fix of its other tracks."""
        if target := self._targets_by_track.pop(track_id, None):
            target.fixes_by_track.pop(track_id, None)
            target.keyframes = [keyframe for keyframe in target.keyframes if keyframe[0] != track_id]
            self._set_fix(target, next(reversed(target.fixes_by_track.values()), _Fix(target.fix.state)))

    def _find_matches(self, pose: CameraPose, estimate: TargetEstimate, is_photo: bool) -> list[tuple[float, _Target]]:
        """Return the targets that could be the same person as `estimate`, each with its distance in metres."""
        if not estimate.method or estimate.error_m > MAX_ASSOCIATION_ERROR_M:
            return []
        ecef_m, matches = pose.convert_enu_to_ecef(estimate.offset_m[:2]), []
        for cell in product(*((index - 1, index, index + 1) for index in _get_grid_cell(ecef_m))):
            for target in self._targets_by_cell.get(cell, ()):
                fix = target.fix
                assert fix.ecef_m is not None
                interval_s, predicted_m = pose.time_s - fix.time_s, fix.ecef_m
                is_same_pass = abs(interval_s) <= SAME_PASS_TIMEOUT_S
                gate_m = SAME_PASS_GATE_M if is_same_pass and not is_photo else LATER_PASS_GATE_M
                if fix.ecef_velocity_m_s is not None:
                    if not is_same_pass:  # a walker has left, so whoever is there now is someone else
                        continue
                    predicted_m, gate_m = (
                        predicted_m + interval_s * fix.ecef_velocity_m_s,
                        gate_m + abs(interval_s) / 3,
                    )
                if abs(interval_s) <= TARGET_TIMEOUT_S and (distance_m := math.dist(ecef_m, predicted_m)) < gate_m:
                    matches.append((distance_m, target))
        return matches

    def _add_keyframe(self, target: _Target, track_id: int, observation: Observation) -> list[Observation]:
        """Add `observation` to the target's keyframes, and return their observations."""
        keyframes = [
            keyframe for keyframe in target.keyframes if keyframe[1].pose.flight_index == observation.pose.flight_index
        ] + [(track_id, observation)]
        target.keyframes = [keyframes[index] for index in select_keyframes([keyframe[1] for keyframe in keyframes])]
        # Both dictionaries are in order of last use, so that eviction spares active targets.
        self._targets_by_track[track_id] = self._targets_by_track.pop(track_id)
        self._targets_with_history[target] = self._targets_with_history.pop(target, None)
        if len(self._targets_with_history) > MAX_HISTORY_COUNT:
            oldest = next(iter(self._targets_with_history))
            oldest.keyframes = []
            del self._targets_with_history[oldest]
        return [keyframe[1] for keyframe in target.keyframes]

    def _set_fix(self, target: _Target, fix: _Fix) -> None:
        """Make `fix` the target's latest, and index the target by its position, if it has one."""
        self._targets_by_cell[target.grid_cell].discard(target)
        if not self._targets_by_cell[target.grid_cell]:
            del self._targets_by_cell[target.grid_cell]
        target.fix = fix
        if fix.ecef_m is not None:
            target.grid_cell = _get_grid_cell(fix.ecef_m)
            self._targets_by_cell[target.grid_cell].add(target)


def _create_fix(target_id: int, observation: Observation, estimate: TargetEstimate, camera: Camera) -> _Fix:
    """Convert `estimate` to a fix, which has an ECEF position only if that is accurate enough for association."""
    pose, velocity_m_s = observation.pose, estimate.velocity_m_s
    state = _create_state(target_id, observation, estimate)._replace(camera=camera)
    if not (state.position and estimate.error_m <= MAX_ASSOCIATION_ERROR_M):
        return _Fix(state, pose.time_s)
    ecef_velocity_m_s = None if velocity_m_s is None else pose.convert_enu_to_ecef(velocity_m_s) - pose.ecef_m
    return _Fix(state, pose.time_s, pose.convert_enu_to_ecef(estimate.offset_m[:2]), ecef_velocity_m_s)


def _create_state(target_id: int, observation: Observation, estimate: TargetEstimate) -> TargetState:
    """Convert `estimate` to a geodetic position, or to a bearing if its error is unbounded."""
    pose = observation.pose
    if not (estimate.method and estimate.error_m <= MAX_ERROR_M):
        return TargetState(target_id, bearing=_create_bearing(observation))
    latitude_deg, longitude_deg = pose.origin.convert_to_geodetic(estimate.offset_m[:2]).tolist()
    velocity_m_s, range_m = estimate.velocity_m_s, float(np.linalg.norm(estimate.offset_m))
    motion = (None, None) if velocity_m_s is None else (math.hypot(*velocity_m_s), _compute_azimuth_deg(velocity_m_s))
    position = GeoPosition(
        latitude_deg, longitude_deg, estimate.error_m, estimate.method, pose.stamp_ns, pose.time, *motion
    )
    is_measured = estimate.method != LEVEL_GROUND and estimate.range_error_m < MAX_RELATIVE_RANGE_ERROR * range_m
    return TargetState(target_id, position, None, float(range_m * observation.pixel_angle_rad) if is_measured else None)


def _create_bearing(observation: Observation) -> Bearing:
    pose, (east, north, _) = observation.pose, observation.ray
    horizontal = max(math.hypot(east, north), 1e-6)
    lateral_errors = np.array([north, -east, 0]) / horizontal @ observation.ray_jacobian
    sine = 1.96 * math.hypot(*lateral_errors, observation.angle_noise_rad) / horizontal
    error_deg = math.degrees(math.asin(sine)) if sine < 1 and horizontal > 0.05 else 180.0
    return Bearing(*pose.origin, _compute_azimuth_deg(observation.ray), error_deg, pose.stamp_ns, pose.time)


def _compute_azimuth_deg(east_north: Array) -> float:
    return (math.degrees(math.atan2(east_north[0], east_north[1])) + 360) % 360


def _get_grid_cell(ecef_m: Array) -> tuple[int, ...]:
    return tuple((ecef_m // _CELL_SIZE_M).astype(int).tolist())
