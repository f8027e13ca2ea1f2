"""Association of visible tracks with thermal tracks, so that one person has one id and one entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.frames import SECOND_NS, Array
from misfit_ros.tracking.track import TrackSnapshot
from misfit_ros.tracking.tracker import CONTINUATION_SCORE_RATIO, TrackingResult
from misfit_ros.tracking.visible_search import VisibleTracks

GATE_LENGTHS, GATE_MARGIN_PX = 0.5, 5
"""Two tracks match within this many lengths of the thermal box, plus this many thermal pixels of alignment error."""
MATCHED_GATE_SCALE = 3
"""Tracks that already share an id keep it within this many gates, so that an alignment error raises no new alert."""
SUPPORT_TIMEOUT_NS = SECOND_NS // 2
"""The time for which visible support carries over to thermal frames that have no visible image."""
MAX_STORED_IDS = 2000


@dataclass(frozen=True)
class VisibleSupport:
    """What the visible camera adds to one pair's thermal tracks. Its scores are below any thermal track's."""

    scores: Mapping[int, float] = field(default_factory=dict)
    """The visible score of each thermal track that both cameras detect, by track id."""
    visible_only: Sequence[TrackSnapshot] = ()
    """The other visible tracks, in visible pixels."""
    osd_track_ids: tuple[int, ...] = ()


class SensorAssociator:
    """Gives visible tracks their public ids. It never moves, drops or lowers a thermal track."""

    def __init__(self, allocate_track_id: Callable[[], int]) -> None:
        self._allocate_track_id = allocate_track_id
        self._public_ids: dict[int, int] = {}
        """The public id of each visible track that has been reported, by its private id, least recent first."""
        self._shared_tracks: set[int] = set()
        """The private ids of the visible tracks whose public id is also a thermal track's."""
        self.restart()

    def restart(self) -> None:
        """Discard the support from earlier pairs."""
        self._latest_scores: Mapping[int, float] = {}
        self._latest_ns = 0

    def inherit_track_id(self, visible: VisibleTracks, alignment: Alignment, centre: Array, size: Array) -> int | None:
        """Return the id of the visible-only track that a new thermal track with this box continues, if there is one."""
        tracks = [
            track
            for track in visible.reported
            if track.track_id in self._public_ids and track.track_id not in self._shared_tracks
        ]
        distances = _compute_gate_distances(np.array([(centre, size)]), tracks, alignment)[0]
        if not tracks or distances.min() >= 1:
            return None
        self._shared_tracks.add(private_id := tracks[distances.argmin()].track_id)
        return self._public_ids[private_id]

    def associate_tracks(
        self,
        thermal: TrackingResult | None,
        visible: VisibleTracks,
        alignment: Alignment,
        stamp_ns: int,
        score_threshold: float,
    ) -> VisibleSupport:
        """Match each visible track to the nearest free thermal track within its gate, and report the others."""
        if thermal and thermal.osd_track_ids:
            for private_id in [key for key, value in self._public_ids.items() if value in thermal.osd_track_ids]:
                self._remove_id(private_id)
        if not visible.is_searched:
            return VisibleSupport(self._latest_scores if stamp_ns - self._latest_ns <= SUPPORT_TIMEOUT_NS else {})
        thermal_tracks = thermal.reported if thermal else ()
        matches, covered_ids = self._match_tracks(thermal_tracks, visible.reported, alignment)
        used_ids = {track.track_id for track in thermal_tracks}
        scores, visible_only = {}, []
        for track in visible.reported:
            private_id, score = track.track_id, _scale_score(track.score, score_threshold)
            if private_id in matches:
                self._store_id(private_id, matches[private_id])
                self._shared_tracks.add(private_id)
                scores[matches[private_id]] = score
            elif private_id not in covered_ids:
                if self._public_ids.get(private_id) in used_ids:  # it has separated from the track that it matched
                    self._remove_id(private_id)
                used_ids.add(public_id := self._public_ids.get(private_id) or self._allocate_track_id())
                self._store_id(private_id, public_id)
                visible_only.append(replace(track, track_id=public_id, score=score))
        self._latest_scores, self._latest_ns = scores, stamp_ns
        osd_ids = (self._public_ids.get(key) for key in visible.osd_track_ids if key not in self._shared_tracks)
        return VisibleSupport(scores, visible_only, tuple(filter(None, osd_ids)))

    def select_recent_tracks(
        self, tracks: Sequence[TrackSnapshot], marked_ids: set[int], score_threshold: float
    ) -> list[TrackSnapshot]:
        """Return those visible `tracks` that have a public id other than `marked_ids`, with that id and its score."""
        tracks_by_id = {self._public_ids.get(track.track_id): track for track in reversed(tracks)}
        return [
            replace(track, track_id=public_id, score=_scale_score(track.score, score_threshold))
            for public_id, track in tracks_by_id.items()
            if public_id and public_id not in marked_ids
        ]

    def _match_tracks(
        self, thermal: Sequence[TrackSnapshot], visible: Sequence[TrackSnapshot], alignment: Alignment
    ) -> tuple[dict[int, int], set[int]]:
        """Return the thermal id of each matched visible id, and the visible ids that lie on some thermal box."""
        if not (thermal and visible):
            return {}, set()
        distances = _compute_gate_distances(
            np.array([(each.centre, each.size) for each in thermal]), visible, alignment
        )
        covered_ids = {track.track_id for track, column in zip(visible, distances.T, strict=True) if column.min() < 0.6}
        public_ids = [self._public_ids.get(track.track_id, 0) for track in visible]
        distances[np.equal.outer([track.track_id for track in thermal], public_ids)] /= MATCHED_GATE_SCALE
        matches: dict[int, int] = {}
        for row, column in sorted(np.argwhere(distances < 1).tolist(), key=lambda cell: distances[tuple(cell)]):
            if thermal[row].track_id not in matches.values():
                matches.setdefault(visible[column].track_id, thermal[row].track_id)
        return matches, covered_ids

    def _store_id(self, private_id: int, public_id: int) -> None:
        self._public_ids.pop(private_id, None)
        self._public_ids[private_id] = public_id
        if len(self._public_ids) > MAX_STORED_IDS:
            self._remove_id(next(iter(self._public_ids)))

    def _remove_id(self, private_id: int) -> None:
        del self._public_ids[private_id]
        self._shared_tracks.discard(private_id)


def _scale_score(visible_score: float, score_threshold: float) -> float:
    """Scale a visible track's score to below that of the weakest thermal track that can be reported."""
    return 0.99 * CONTINUATION_SCORE_RATIO * score_threshold * visible_score


def _compute_gate_distances(thermal_boxes: Array, visible: Sequence[TrackSnapshot], alignment: Alignment) -> Array:
    """Return the N x M distances, in gates, from N x 2 x 2 `thermal_boxes` (centre, size) to M `visible` tracks."""
    if not visible:
        return np.zeros((len(thermal_boxes), 0))
    centres, sizes = thermal_boxes.transpose(1, 0, 2)
    gates_px = GATE_LENGTHS * sizes.max(axis=1, keepdims=True) + GATE_MARGIN_PX
    centres, edges = alignment.to_visible(np.stack([centres, centres + gates_px * (1, 0)])).reshape(2, -1, 1, 2)
    distances_px = np.linalg.norm(centres - [track.centre for track in visible], axis=2)
    return distances_px / np.linalg.norm(edges - centres, axis=2)
