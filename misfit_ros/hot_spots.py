"""The reported form of a track: its box in visible pixels, its temperature and its position on the ground."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

import numpy as np

from misfit_ros.alignment import Alignment
from misfit_ros.alignment.geometry import transform_points
from misfit_ros.frames import Array, Camera, Sensor
from misfit_ros.geolocation import Bearing, GeoPosition, TargetState
from misfit_ros.tracking import TrackSnapshot

_CENTRE_AND_CORNERS = np.array([(0, 0), (-1, -1), (1, -1), (-1, 1), (1, 1)])


@dataclass(frozen=True)
class HotSpot:
    """A detected person candidate. Its centre and box are in visible pixels, and may lie outside the image."""

    track_id: int
    """Constant while the tracker follows the candidate from frame to frame."""
    x: float
    y: float
    left: float
    top: float
    right: float
    bottom: float
    score: float
    """0 to 1; higher is more like a person. It rises with repeated detections, and is a rank, not a probability."""
    temperature_c: float | None
    """Maximum temperature in the box; None unless the thermal camera's units are declared."""
    thermal_x: float
    thermal_y: float
    thermal_size: tuple[float, float]
    """Width and height in thermal pixels. A visible-only box is mapped there, and may lie outside the thermal image."""
    target_id: int = 0
    """Shared by all tracks at one ground position; equal to the `track_id` of the first of them."""
    place: GeoPosition | None = None
    """The target's ground position at its latest observation, with the time of that and any direction and speed."""
    bearing: Bearing | None = None
    """The direction from the aircraft to the target, if its range is too uncertain for a `place`."""
    size_m: float | None = None
    """Length of the box's longer side at the target's range; None unless that range is measured."""
    sensor: Sensor = "thermal"
    """The cameras that detect the candidate."""

    @property
    def sort_key(self) -> tuple[int, float]:
        """The key that sorts the best hot spot first: by `sensor` (both, thermal, visible), then by score."""
        return get_args(Sensor).index(self.sensor), -self.score


def create_hot_spots(
    tracks: Sequence[TrackSnapshot],
    to_visible: Callable[[Array], Array],
    celsius: Array | None = None,
    get_target: Callable[[int], TargetState] | None = None,
    visible_scores: Mapping[int, float] | None = None,
) -> tuple[HotSpot, ...]:
    """Convert thermal `tracks` to hot spots, in the same order.

    `to_visible` maps N x 2 thermal pixels to visible pixels, `celsius` is the temperature image, and `get_target` maps
    a track id to the state of its target. `visible_scores` holds the score of any visible support, by track id.
    """
    if not tracks:
        return ()
    hot_spots = []
    for track, (x, y, left, top, right, bottom) in zip(tracks, _map_boxes(tracks, to_visible), strict=True):
        visible_score = visible_scores.get(track.track_id, 0.0) if visible_scores else 0.0
        score = track.score + (1 - track.score) * visible_score
        temperature_c = None if celsius is None else _get_max_temperature(celsius, track)
        target = get_target(track.track_id) if get_target else TargetState(0)
        size_m = _compute_size_m(track, target, Camera.THERMAL)
        hot_spots.append(
            HotSpot(track.track_id, x, y, left, top, right, bottom, score, temperature_c, *track.centre, track.size,
                    target.target_id, target.position, target.bearing, size_m, "both" if visible_score else "thermal")
        )  # fmt: skip
    return tuple(hot_spots)


def create_visible_hot_spots(
    tracks: Sequence[TrackSnapshot], alignment: Alignment, get_target: Callable[[int], TargetState]
) -> tuple[HotSpot, ...]:
    """Convert visible-only `tracks` to hot spots, in the same order.

    Thermal pixels come from the homography of `alignment`, which unlike its lens model holds outside the thermal image.
    """
    if not tracks:
        return ()
    hot_spots = []
    for track, (thermal_x, thermal_y, left, top, right, bottom) in zip(
        tracks, _map_boxes(tracks, partial(transform_points, alignment.homography)), strict=True
    ):
        (x, y), (width, height), target = track.centre, track.size, get_target(track.track_id)
        hot_spots.append(
            HotSpot(track.track_id, x, y, x - width / 2, y - height / 2, x + width / 2, y + height / 2, track.score,
                    None, thermal_x, thermal_y, (right - left, bottom - top), target.target_id, target.position,
                    target.bearing, _compute_size_m(track, target, Camera.VISIBLE), "visible")
        )  # fmt: skip
    return tuple(hot_spots)


def _map_boxes(tracks: Sequence[TrackSnapshot], map_points: Callable[[Array], Array]) -> list[list[float]]:
    """Return the x, y, left, top, right and bottom of each track's box under `map_points`, a map of N x 2 pixels."""
    centres, sizes = np.array([(track.centre, track.size) for track in tracks]).transpose(1, 0, 2)
    points = map_points((centres[:, None] + sizes[:, None] / 2 * _CENTRE_AND_CORNERS).reshape(-1, 2)).reshape(-1, 5, 2)
    return np.hstack([points[:, 0], points.min(axis=1), points.max(axis=1)]).tolist()


def _compute_size_m(track: TrackSnapshot, target: TargetState, camera: Camera) -> float | None:
    """Return the length of a box in `camera`'s pixels, if that camera's observation measured the target's range."""
    return float(target.pixel_size_m * max(track.size)) if target.pixel_size_m and target.camera is camera else None


def _get_max_temperature(celsius: Array, track: TrackSnapshot) -> float | None:
    """Return the highest finite value of `celsius` in the track's box, or None if it has none."""
    columns, rows = (
        slice(max(round(centre - length / 2), 0), round(centre + length / 2) + 1)
        for centre, length in zip(track.centre, track.size, strict=True)
    )
    temperatures = celsius[rows, columns][np.isfinite(celsius[rows, columns])]
    return float(temperatures.max()) if temperatures.size else None
