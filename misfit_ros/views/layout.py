"""The positions of targets in a pane, and collision-free placement of text and arrows among them.

A pane has few boxes, for which plain Python is several times quicker than numpy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from misfit_ros.frames import Camera, CameraState, Size
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result

Box = tuple[int, int, int, int]
"""Left, top, right and bottom in pane pixels. Right and bottom are exclusive."""
Point = tuple[float, float]
MAX_CANDIDATE_COUNT = 64
_MAX_COORDINATE_PX = 30_000


@dataclass(frozen=True)
class PaneTarget:
    """A hot spot with the box of all pane pixels that its detection touches. The box may lie outside the pane."""

    hot_spot: HotSpot
    box: Box

    def is_in_pane(self, pane_size: Size) -> bool:
        """Return whether any part of the box lies in a pane of `pane_size`."""
        return do_boxes_overlap(self.box, (0, 0, *pane_size))


def do_boxes_overlap(box: Box, other: Box) -> bool:
    return box[0] < other[2] and other[0] < box[2] and box[1] < other[3] and other[1] < box[3]


def locate_targets(result: Result, camera: Camera, pane_size: Size) -> tuple[list[PaneTarget], list[PaneTarget]]:
    """Return the reported targets and the candidates of `result` in a pane that shows `camera` at `pane_size`.

    Reported targets are the hot spots followed by the glimpses. A glimpse or candidate whose box contains the centre
    of a hot spot is omitted as a duplicate, because keeping marks off its box would erase that hot spot's ring.
    """
    source = result.visible if camera is Camera.VISIBLE else result.thermal_grey
    scales = (pane_size[0] / source.shape[1], pane_size[1] / source.shape[0]) * 2
    has_visible_only_boxes = camera is Camera.VISIBLE or result.thermal_state is CameraState.LIVE

    def locate(hot_spots: tuple[HotSpot, ...]) -> list[PaneTarget]:
        return [
            PaneTarget(hot_spot, _scale_to_box(edges, scales))
            for hot_spot in hot_spots
            if (has_visible_only_boxes or hot_spot.sensor != "visible")
            and math.isfinite(sum(edges := _get_edges(hot_spot, camera)))
        ]

    def remove_duplicates(targets: list[PaneTarget], reported: list[PaneTarget]) -> list[PaneTarget]:
        centres = [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in (t.box for t in reported)]
        return [
            target
            for target in targets
            if not any(target.box[0] < x < target.box[2] and target.box[1] < y < target.box[3] for x, y in centres)
        ]

    reported = locate(result.hot_spots)
    reported += remove_duplicates(locate(result.glimpses), reported)
    candidates = remove_duplicates(locate(result.candidates[:MAX_CANDIDATE_COUNT]), reported)
    return reported, [candidate for candidate in candidates if candidate.is_in_pane(pane_size)]


def _get_edges(hot_spot: HotSpot, camera: Camera) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of `hot_spot` in pixels of `camera`."""
    if camera is Camera.VISIBLE:
        return hot_spot.left, hot_spot.top, hot_spot.right, hot_spot.bottom
    x, y, (width, height) = hot_spot.thermal_x, hot_spot.thermal_y, hot_spot.thermal_size
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _scale_to_box(edges: tuple[float, ...], scales: tuple[float, ...]) -> Box:
    """Convert the left, top, right and bottom `edges` in source pixels to the box of pane pixels that they touch."""
    left, top, right, bottom = (
        math.floor(min(max((edge + 0.5) * scale, -_MAX_COORDINATE_PX), _MAX_COORDINATE_PX))
        for edge, scale in zip(edges, scales, strict=True)
    )
    return left, top, right + 1, bottom + 1


class PaneLayout:
    """The occupied boxes of one pane. It allocates further boxes that overlap none of them."""

    def __init__(self, pane_size: Size, occupied_boxes: list[Box]) -> None:
        self.pane_size = pane_size
        self._occupied_boxes = list(occupied_boxes)

    def allocate_free_box(self, top_lefts: Iterable[Point], size: Size) -> Box | None:
        """Occupy and return a box of `size` at the first free one of `top_lefts`, or None if none is free.

        Each position is first moved into the pane.
        """
        for top_left in top_lefts:
            box = self._create_box(top_left, size)
            if not any(do_boxes_overlap(box, occupied) for occupied in self._occupied_boxes):
                self._occupied_boxes.append(box)
                return box
        return None

    def allocate_box(self, top_lefts: list[Point], size: Size) -> Box:
        """Allocate like `allocate_free_box`, but take the least overlapping position if none is free."""
        if box := self.allocate_free_box(top_lefts, size):
            return box
        box = min((self._create_box(top_left, size) for top_left in top_lefts), key=self._compute_overlap)
        self._occupied_boxes.append(box)
        return box

    def _create_box(self, top_left: Point, size: Size) -> Box:
        left = int(max(min(top_left[0], self.pane_size[0] - size[0]), 0))
        top = int(max(min(top_left[1], self.pane_size[1] - size[1]), 0))
        return left, top, left + size[0], top + size[1]

    def _compute_overlap(self, box: Box) -> float:
        """Sum the fractions of the occupied boxes that `box` covers, so that a small target costs the most."""
        return sum(
            (min(right, box[2]) - max(left, box[0]))
            * (min(bottom, box[3]) - max(top, box[1]))
            / max((right - left) * (bottom - top), 1)
            for left, top, right, bottom in self._occupied_boxes
            if do_boxes_overlap(box, (left, top, right, bottom))
        )
