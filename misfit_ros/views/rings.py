"""Rings around targets, and their glow. Where rings overlap, only the outline of their union is drawn."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.frames import Array
from misfit_ros.hot_spots import HotSpot
from misfit_ros.tracking.tracker import CONTINUATION_SCORE_RATIO
from misfit_ros.views.layout import Box, PaneTarget, do_boxes_overlap
from misfit_ros.views.text import BLACK, WHITE, Colour

RING_COLOUR = (0, 255, 255)
"""Cyan, which occurs in no thermal palette and is rare in terrain."""
VISIBLE_ONLY_RING_COLOUR = WHITE
GLOW_COLOUR = (255, 0, 255)
"""Magenta, which does not occur in natural terrain."""
SCORE_OPACITIES = (0.0, 0.6, 0.95)
"""Glow opacity at three scores: the track continuation threshold, the track start threshold, and halfway on to 1."""
CLEARANCE_STROKES = 6
"""Distance from a box's corners to its ring's inner edge, in stroke widths. It keeps JPEG colour bleed off the box."""
MAX_CORNER_RADIUS_STROKES = 14
"""A box with a larger half-diagonal gets a rounded rectangle, which fits a near person better than a circle."""
_SUBPIXEL_BITS = 4
_SUBPIXEL_SCALE = 2**_SUBPIXEL_BITS
_ARC_ANGLES = (np.linspace(0, np.pi / 2, 6) + np.arange(4)[:, None] * np.pi / 2).ravel()
_VERTEX_BASIS = np.column_stack(
    [np.cos(_ARC_ANGLES), np.sin(_ARC_ANGLES), np.repeat([(1, 1), (-1, 1), (-1, -1), (1, -1)], 6, axis=0), np.ones(24)]
)
"""For each vertex of a contour: its (x, y) direction from its arc's centre, the signs of that corner, and 1."""


@dataclass(frozen=True)
class Ring:
    """A circle or rounded rectangle around a target's box, in pane pixels."""

    hot_spot: HotSpot
    centre: tuple[float, float]
    arc_offset: tuple[float, float]
    """The (dx, dy) from `centre` to the centre of the bottom right arc. It is zero for a circle."""
    radius_px: float
    """Radius of the inner edge's corner arcs."""
    stroke_px: int
    bounds: Box
    """The box that contains the ring and its glow."""

    @classmethod
    def create(cls, target: PaneTarget, stroke_px: int) -> "Ring":
        """Create the ring whose inner edge clears the corners of the box of `target` by CLEARANCE_STROKES."""
        left, top, right, bottom = target.box
        x, y, width, height = (left + right - 1) / 2, (top + bottom - 1) / 2, right - left, bottom - top
        half_diagonal_px = max(math.hypot(width, height) / 2, 1)
        corner_radius_px = min(half_diagonal_px, MAX_CORNER_RADIUS_STROKES * stroke_px)
        straight_fraction = 1 - corner_radius_px / half_diagonal_px
        dx, dy = straight_fraction * width / 2, straight_fraction * height / 2
        radius_px = corner_radius_px + CLEARANCE_STROKES * stroke_px
        extent_x, extent_y = (offset + radius_px + 3 * stroke_px + 4 for offset in (dx, dy))
        bounds = int(x - extent_x), int(y - extent_y), int(x + extent_x) + 2, int(y + extent_y) + 2
        return cls(target.hot_spot, (x, y), (dx, dy), radius_px, stroke_px, bounds)

    def compute_polygon(self, offset_px: float, origin: tuple[int, int] = (0, 0)) -> Array:
        """Return the contour `offset_px` outside the inner edge as N x 2 fixed-point vertices relative to `origin`."""
        radius_px, (dx, dy), (x, y) = self.radius_px + offset_px, self.arc_offset, self.centre
        weights = np.array([radius_px, 0, 0, radius_px, dx, 0, 0, dy, x - origin[0], y - origin[1]], float)
        return _VERTEX_BASIS.dot(_SUBPIXEL_SCALE * weights.reshape(5, 2)).astype(np.int32)


def select_overlapping_rings(rings: list[Ring], neighbours: list[Ring]) -> list[Ring]:
    """Return those of `rings` whose bounds overlap the bounds of another ring in `neighbours`."""
    return [
        ring
        for ring in rings
        if any(other is not ring and do_boxes_overlap(ring.bounds, other.bounds) for other in neighbours)
    ]


def get_ring_colour(hot_spot: HotSpot) -> Colour:
    return VISIBLE_ONLY_RING_COLOUR if hot_spot.sensor == "visible" else RING_COLOUR


def draw_rings(image: Array, rings: list[Ring]) -> None:
    """Draw `rings` on `image` in place, each with a black border. The first ring is drawn on top."""
    polygons = [ring.compute_polygon(ring.stroke_px + 1) for ring in rings]
    for ring, polygon in zip(rings, polygons, strict=True):
        cv2.polylines(image, [polygon], True, BLACK, 2 * ring.stroke_px + 2, cv2.LINE_8, _SUBPIXEL_BITS)
    for ring, polygon in zip(rings[::-1], polygons[::-1], strict=True):
        colour = get_ring_colour(ring.hot_spot)
        cv2.polylines(image, [polygon], True, colour, ring.stroke_px + 1, cv2.LINE_8, _SUBPIXEL_BITS)


def draw_glow(image: Array, ring: Ring, score_threshold: float, *, is_reported: bool) -> None:
    """Blend a magenta line along `ring` into `image` in place, with an opacity that rises with the score.

    If the target `is_reported`, the line lies just outside the ring that `draw_rings` draws.
    """
    scores = CONTINUATION_SCORE_RATIO * score_threshold, score_threshold, (1 + score_threshold) / 2
    opacity = float(np.interp(ring.hot_spot.score, scores, SCORE_OPACITIES))
    window, origin = get_window(image, ring.bounds)
    if opacity and window.size:
        polygon = ring.compute_polygon(2 * ring.stroke_px + 2.5 if is_reported else ring.stroke_px, origin)
        overlay = cv2.polylines(
            window.copy(), [polygon], True, GLOW_COLOUR, ring.stroke_px + 1, cv2.LINE_8, _SUBPIXEL_BITS
        )
        cv2.addWeighted(overlay, opacity, window, 1 - opacity, 0, dst=window)


@contextmanager
def preserve_interiors(image: Array, rings: Iterable[Ring]) -> Iterator[None]:
    """Restore the pixels of `image` inside each of `rings` when the block ends."""
    windows = [(ring, *get_window(image, ring.bounds)) for ring in rings]
    originals = [window.copy() for _, window, _ in windows]
    yield
    for (ring, window, origin), original in zip(windows, originals, strict=True):
        if window.size:
            mask = np.zeros(window.shape[:2], np.uint8)
            cv2.fillConvexPoly(mask, ring.compute_polygon(-1, origin), 1, cv2.LINE_8, _SUBPIXEL_BITS)
            cv2.copyTo(original, mask, window)


@contextmanager
def preserve_boxes(image: Array, boxes: Iterable[Box]) -> Iterator[None]:
    """Restore the pixels of `image` inside each of `boxes` when the block ends."""
    windows = [get_window(image, box)[0] for box in boxes]
    originals = [window.copy() for window in windows]
    yield
    for window, original in zip(windows, originals, strict=True):
        window[:] = original


def get_window(image: Array, box: Box) -> tuple[Array, tuple[int, int]]:
    """Return the view of the part of `image` inside `box`, which may be empty, and its top left (x, y)."""
    left, top = max(box[0], 0), max(box[1], 0)
    return image[top : max(box[3], 0), left : max(box[2], 0)], (left, top)
