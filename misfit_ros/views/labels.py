"""Labels, edge arrows, the warning banner and captions, each placed where it covers no target and no other mark."""

import cv2
import numpy as np

from misfit_ros.frames import Array, Size
from misfit_ros.hot_spots import HotSpot
from misfit_ros.views.layout import Box, PaneLayout, PaneTarget, Point
from misfit_ros.views.rings import get_ring_colour
from misfit_ros.views.text import AMBER, BLACK, draw_text_box, get_stroke_width_px, measure_text_box

MAX_LABEL_COUNT = 12
SENSOR_LABELS = {"thermal": "IR", "visible": "VIS", "both": "IR+VIS"}
_COMPASS_POINTS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
_LABEL_ANCHORS = (
    (0.5, 0, 0.5, 1), (0.5, 1, 0.5, 0), (1, 0.5, 0, 0.5), (0, 0.5, 1, 0.5),
    (0, 0, 0, 1), (1, 0, 1, 1), (0, 1, 0, 0), (1, 1, 1, 0),
    (1, 0, 0, 0), (0, 0, 1, 0), (1, 1, 0, 1), (0, 1, 1, 1),
)  # fmt: skip
"""Label positions in order of preference: a point of the marker's box and the point of the label that touches it, each
as fractions of the width and height."""
_CORNER_ROW_COUNT = 4
_ARROW_STEPS = np.array(sorted(range(-12, 13), key=abs))[:, None]


def format_label(hot_spot: HotSpot) -> str:
    """Return the track ID and sensor, followed by any temperature, speed and compass direction, or bearing."""
    parts, position = [_format_short_label(hot_spot)], hot_spot.place
    if hot_spot.temperature_c is not None:
        parts.append(f"{hot_spot.temperature_c:.0f} C")
    if position and position.speed_m_s is not None and position.course_deg is not None:
        parts.append(f"{position.speed_m_s:.1f} m/s {_COMPASS_POINTS[round(position.course_deg / 45) % 8]}")
    if hot_spot.bearing:
        parts.append(f"BRG {round(hot_spot.bearing.azimuth_deg) % 360:03}")
    return "  ".join(parts)


def _format_short_label(hot_spot: HotSpot) -> str:
    return f"#{hot_spot.track_id} {SENSOR_LABELS[hot_spot.sensor]}"


def draw_label(image: Array, layout: PaneLayout, hot_spot: HotSpot, marker_box: Box) -> None:
    """Draw the label of `hot_spot` beside `marker_box`. It is shortened, and then omitted, if no position is free."""
    left, top, right, bottom = marker_box
    for text in dict.fromkeys([format_label(hot_spot), _format_short_label(hot_spot), f"#{hot_spot.track_id}"]):
        width, height = size = measure_text_box(image, text)
        top_lefts = (
            (left + x * (right - left) - label_x * width, top + y * (bottom - top) - label_y * height)
            for x, y, label_x, label_y in _LABEL_ANCHORS
        )
        if box := layout.allocate_free_box(top_lefts, size):
            draw_text_box(image, text, box[0], box[1], get_ring_colour(hot_spot))
            return


def draw_edge_arrow(image: Array, layout: PaneLayout, target: PaneTarget) -> Box | None:
    """Draw an arrowhead that points at `target`, which is outside `image`, at the nearest free part of the border.

    Returns the arrow's box, or None if no position is free.
    """
    stroke_px = get_stroke_width_px(image)
    side_px, centre = 20 * stroke_px, np.reshape(target.box, (2, 2)).mean(axis=0)
    nearest = centre.clip(0, layout.pane_size)
    edge_direction = np.eye(2)[np.abs(centre - nearest).argmin()]
    box = layout.allocate_free_box(nearest - side_px / 2 + side_px * _ARROW_STEPS * edge_direction, (side_px, side_px))
    if box:
        arrow_centre = np.add(box[:2], (side_px - 1) / 2)
        axis = (centre - arrow_centre) / max(np.linalg.norm(centre - arrow_centre), 1) * 0.4 * side_px
        normal = np.array([axis[1], -axis[0]])
        arrow = np.rint(arrow_centre + np.array([axis, 0.7 * (normal - axis), -0.7 * (normal + axis)])).astype(np.int32)
        cv2.fillConvexPoly(image, arrow, get_ring_colour(target.hot_spot))
        cv2.polylines(image, [arrow], True, BLACK, stroke_px)
    return box


def draw_warning(image: Array, layout: PaneLayout, text: str) -> None:
    """Draw the banner line `text` in the top left corner, or else at the first free position."""
    size = measure_text_box(image, text)
    left, top, _, _ = layout.allocate_box(_list_banner_positions(layout.pane_size, size), size)
    draw_text_box(image, text, left, top, BLACK, AMBER)


def draw_pane_caption(image: Array, layout: PaneLayout, text: str) -> None:
    """Draw `text` in the bottom left corner, or else at the first free position, if there is one."""
    size = measure_text_box(image, text)
    max_top = layout.pane_size[1] - size[1]
    top_lefts = ((left, max_top - top) for left, top in _list_banner_positions(layout.pane_size, size))
    if box := layout.allocate_free_box(top_lefts, size):
        draw_text_box(image, text, box[0], box[1])


def _list_banner_positions(pane_size: Size, size: Size) -> list[Point]:
    """Return top left corners for a line of `size`: the rows in each corner of the pane, and then all other rows."""
    max_left, max_top, height = pane_size[0] - size[0], pane_size[1] - size[1], size[1]
    offsets = range(0, _CORNER_ROW_COUNT * height, height)
    corners: list[Point] = [
        (left, abs(edge - offset)) for edge in (0, max_top) for left in (0, max_left) for offset in offsets
    ]
    return corners + [(left, top) for top in range(0, max_top, height) for left in (0, max_left, max_left // 2)]
