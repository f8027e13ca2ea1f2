"""Local refinement of the warp at people, whom parallax or motion between exposures offsets from the background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from misfit_ros.alignment.edges import EdgePyramid, SamplingGrid
from misfit_ros.alignment.geometry import Box, pixels_to_unit, transform_points
from misfit_ros.alignment.result import Alignment
from misfit_ros.frames import Array
from misfit_ros.imaging.silhouettes import get_mask_corners, segment_silhouette, warp_mask

TrackBox = tuple[int, Sequence[float], Sequence[float]]
"""A track ID, and the centre and size of its box in thermal pixels."""

MAX_PERSON_COUNT = 12
MAX_TEMPLATE_PX, MIN_BODY_PX = 48, 14
"""Templates are downsampled to at most MAX_TEMPLATE_PX. Bodies shorter than MIN_BODY_PX are too small to match."""
RADIUS_BODY_FRACTION, MAX_RADIUS_WIDTH_FRACTION = 0.55, 0.04
"""The search radius is the smaller of these fractions of the body length and of the thermal image's width."""
RADIUS_STEP_COUNT = 16
"""Candidate shifts per search radius, along each axis."""
MIN_MATCH_Z, MIN_MARGIN_Z = 5.0, 0.8
"""Minimum z-score for a shift to be applied, and its minimum margin over the z-score of no shift."""
DISTANCE_PENALTY_Z, OFF_AXIS_PENALTY_Z = 1.8, 4.0
"""Z-score penalties at the full search radius: for any shift, and for one perpendicular to earlier shifts."""
PEER_BONUS_Z, PEER_SIGMA = 2.5, 0.15
"""Gaussian z-score bonus near the shift of a person of similar size, who is probably at a similar depth.

PEER_SIGMA is a fraction of the search radius.
"""
MATCH_INTERVAL_NS, MATCH_TIMEOUT_NS = 190_000_000, 1_000_000_000
"""Minimum time between two matches of one track, and the time after which its match state expires."""
SETTLED_MATCH_INTERVAL_NS = 550_000_000
"""The minimum time between two matches of a track that has had SCORE_AVERAGING_WINDOW and whose shift is steady."""
TIME_PER_MATCH_NS = 30_000_000
"""Rate limit: a frame matches one person for each such interval since the previous frame, and at least one."""
SCORE_AVERAGING_WINDOW = 4
"""Effective number of matches in each track's moving average of z-scores."""
_SHIFTS = np.dstack(np.meshgrid(*[np.linspace(-1, 1, 2 * RADIUS_STEP_COUNT + 1)] * 2))
_DISTANCES = np.linalg.norm(_SHIFTS, axis=2)


@dataclass(eq=False)
class _MatchState:
    """The matching state of one track. `radius` and `shift` are in visible unit coordinates, relative to the warp."""

    radius: float
    z_scores: Array
    """The moving average of the match z-score at each shift in `_SHIFTS * radius`."""
    match_count: int
    stamp_ns: int
    shift: Array
    is_independent: bool = False
    """Whether `shift` reaches MIN_MATCH_Z without the bonus from other tracks."""
    is_steady: bool = False
    """Whether the last match changed `shift` by less than two candidate steps."""


class PersonMatcher:
    """Matches each tracked person's thermal silhouette to the visible image, and adds the offsets to an Alignment."""

    def __init__(self) -> None:
        self._match_states: dict[int, _MatchState] = {}
        self._stamp_ns: int | None = None
        self._direction_covariance = np.eye(2)
        """Covariance of the directions of earlier shifts. Parallax is always parallel to the cameras' baseline."""

    def restart(self) -> None:
        """Discard the per-track state. The learned parallax direction is kept."""
        self._match_states, self._stamp_ns = {}, None

    def refine_alignment(
        self, alignment: Alignment, visible: Array, thermal: Array, people: Sequence[TrackBox], stamp_ns: int
    ) -> Alignment:
        """Return `alignment` with anchors that map each person's visible position onto their thermal position.

        `people` is sorted by descending score, and only the first MAX_PERSON_COUNT are used. A person without a match
        in the visible image gets a zero shift. In video, people are matched round-robin.
        """
        states = {
            key: state for key, state in self._match_states.items() if 0 <= stamp_ns - state.stamp_ns < MATCH_TIMEOUT_NS
        }
        self._match_states, people = states, people[:MAX_PERSON_COUNT]
        ages_ns = {key: stamp_ns - states[key].stamp_ns if key in states else MATCH_TIMEOUT_NS for key, _, _ in people}
        due_people = [
            person
            for person in people
            if max(person[2]) >= MIN_BODY_PX and ages_ns[person[0]] >= _get_match_interval_ns(states.get(person[0]))
        ]
        match_budget = (
            max((stamp_ns - self._stamp_ns) // TIME_PER_MATCH_NS, 1) if self._stamp_ns is not None else MAX_PERSON_COUNT
        )
        self._stamp_ns = stamp_ns
        for track_id, centre, size in sorted(due_people, key=lambda person: -ages_ns[person[0]])[:match_budget]:
            self._match_person(track_id, alignment, visible, thermal, np.array([*centre, *size]), stamp_ns)
        shifts = np.array([states[key].shift if key in states else (0, 0) for key, _, _ in people])
        if not shifts.any():
            return alignment
        centres, sizes = (np.array([person[index] for person in people], float) for index in (1, 2))
        shifted_centres = alignment.warp.to_thermal(_to_visible_unit(alignment, centres) + shifts)
        anchor_centres = transform_points(
            np.linalg.inv(pixels_to_unit(alignment.thermal_size)), alignment.lenses[1].distort(shifted_centres)
        )
        return replace(alignment, anchors=np.hstack([anchor_centres, sizes / 2, centres - anchor_centres]))

    def _match_person(
        self, track_id: int, alignment: Alignment, visible: Array, thermal: Array, box: Array, stamp_ns: int
    ) -> None:
        """Match one person and update the track's scores and shift. `box` is centre and size in thermal pixels."""
        radius = (
            min(RADIUS_BODY_FRACTION * box[2:].max() / alignment.thermal_size[0], MAX_RADIUS_WIDTH_FRACTION)
            / alignment.warp.scale
        )
        state = self._match_states.get(track_id)
        if state is None or not 0.75 < radius / state.radius < 1.33:
            state = self._match_states[track_id] = _MatchState(radius, np.zeros(_SHIFTS.shape[:2]), 0, 0, np.zeros(2))
        state.match_count, state.stamp_ns = min(state.match_count + 1, SCORE_AVERAGING_WINDOW), stamp_ns
        new_scores = compute_match_scores(alignment, visible, thermal, box, state.radius)
        state.z_scores += (new_scores - state.z_scores) / state.match_count

        eigenvalues, eigenvectors = np.linalg.eigh(self._direction_covariance)
        off_axis_penalty = (
            OFF_AXIS_PENALTY_Z * (1 - eigenvalues[0] / eigenvalues[1]) * (_SHIFTS @ eigenvectors[:, 0]) ** 2
        )
        independent_scores = state.z_scores - off_axis_penalty - DISTANCE_PENALTY_Z * _DISTANCES
        scores = independent_scores + PEER_BONUS_Z * self._compute_peer_prior(state)
        row, column = divmod(int(scores.argmax()), len(scores))
        hysteresis = 0.75 if state.shift.any() else 1  # prevents toggling between shifted and unshifted
        best_score, is_interior_peak = (
            scores[row, column],
            min(row, column) > 0 and max(row, column) < 2 * RADIUS_STEP_COUNT,
        )
        previous_shift, state.shift, state.is_independent = state.shift, np.zeros(2), False
        if (
            is_interior_peak
            and best_score >= hysteresis * MIN_MATCH_Z
            and best_score - scores[RADIUS_STEP_COUNT, RADIUS_STEP_COUNT] >= hysteresis * MIN_MARGIN_Z
        ):
            state.shift, state.is_independent = (
                state.radius * _SHIFTS[row, column],
                independent_scores[row, column] >= MIN_MATCH_Z,
            )
            direction = state.shift / np.linalg.norm(state.shift)
            self._direction_covariance = (
                0.99 * self._direction_covariance + 0.01 * np.eye(2) + 0.1 * np.outer(direction, direction)
            )
        state.is_steady = math.dist(previous_shift, state.shift) < 2 * state.radius / RADIUS_STEP_COUNT

    def _compute_peer_prior(self, state: _MatchState) -> Array:
        """Return a weight from 0 to 1 for each of `_SHIFTS`, peaking at the shifts of tracks of similar size."""
        prior = np.zeros_like(state.z_scores)
        for other in self._match_states.values():
            if other is not state and other.is_independent and 0.6 < other.radius / state.radius < 1.67:
                distances = np.linalg.norm(_SHIFTS - other.shift / state.radius, axis=2)
                prior = np.maximum(prior, np.exp(-0.5 * (distances / PEER_SIGMA) ** 2))
        return prior


def _get_match_interval_ns(state: _MatchState | None) -> int:
    is_settled = state and state.is_steady and state.match_count == SCORE_AVERAGING_WINDOW
    return SETTLED_MATCH_INTERVAL_NS if is_settled else MATCH_INTERVAL_NS


def compute_match_scores(alignment: Alignment, visible: Array, thermal: Array, box: Array, radius: float) -> Array:
    """Cross-correlate the thermal edges of the person in `box` with the visible edges, and return z-scores.

    `box` is centre and size in thermal pixels. The result has one score for each shift in `_SHIFTS * radius`, in
    visible unit coordinates.
    """
    window, mask = segment_silhouette(thermal, box[:2], box[2:])
    corners = _to_visible_unit(alignment, get_mask_corners(window, mask))
    body_box, scale = Box.from_points(corners), alignment.warp.scale
    pitch = max(max(body_box.width, body_box.height) / MAX_TEMPLATE_PX, 1 / alignment.thermal_size[0] / scale)
    template_grid, radius_px = (
        SamplingGrid.from_box(body_box.add_margin(2 * pitch), pitch, 1),
        math.ceil(radius / pitch),
    )
    search_grid = SamplingGrid.from_box(template_grid.box.add_margin(radius_px * pitch), pitch, 1)
    thermal_region = Box.from_points(alignment.warp.to_thermal(search_grid.box.sample_points(2, 2)))
    thermal_edges = EdgePyramid(thermal, alignment.lenses[1], pitch * scale, thermal_region).sample_edge_field(
        template_grid, alignment.warp
    )
    visible_edges = EdgePyramid(visible, alignment.lenses[0], pitch, search_grid.box).sample_edge_field(search_grid)

    weight = cv2.dilate(
        warp_mask(mask, (corners - template_grid.box.bounds[:2]) / pitch - 0.5, template_grid.size), np.ones((3, 3))
    )
    template = thermal_edges * weight
    # A zero-mean template does not match plain vertical edges, such as tree trunks.
    template -= weight * template.sum(axis=(1, 2), keepdims=True) / (weight.sum() + 1e-3)
    correlation = cv2.matchTemplate(cv2.merge(list(visible_edges)), cv2.merge(list(template)), cv2.TM_CCORR)
    noise_sigma = math.sqrt(2 * float(np.square(template).sum() * (np.square(visible_edges).mean() + 0.02)) + 1)
    sample_positions = (radius_px + _SHIFTS * radius / pitch).astype(np.float32)
    return (
        cv2.remap(correlation, sample_positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE) / noise_sigma
    )


def _to_visible_unit(alignment: Alignment, points: Array) -> Array:
    """Map N x 2 thermal pixels to visible unit coordinates."""
    undistorted = alignment.lenses[1].undistort(transform_points(pixels_to_unit(alignment.thermal_size), points))
    return alignment.warp.to_visible(undistorted)
