"""The operator view: the panes of a view mode with their overlays and warning banner, and its JPEG encoding."""

import cv2

from misfit_ros.detection import get_score_threshold
from misfit_ros.frames import Array, Camera, CameraState, get_image_size
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.settings.view import ViewSettings
from misfit_ros.views.labels import MAX_LABEL_COUNT, draw_edge_arrow, draw_label, draw_pane_caption, draw_warning
from misfit_ros.views.layout import PaneLayout, locate_targets
from misfit_ros.views.overlays import draw_isotherm, draw_thermal_outline
from misfit_ros.views.panes import PANES_BY_MODE, Pane, compute_pane_sizes
from misfit_ros.views.rings import (
    Ring,
    draw_glow,
    draw_rings,
    preserve_boxes,
    preserve_interiors,
    select_overlapping_rings,
)
from misfit_ros.views.text import get_stroke_width_px

JPEG_QUALITIES = (80, 60, 40, 25)
"""JPEG qualities to try, in order. Below the last, block artefacts hide small targets, so downsampling is better."""
_ALIGNMENT_WARNINGS = {"off": "ALIGNMENT OFF", "lost": "ALIGNMENT LOST", "unconfirmed": "ALIGNMENT UNCONFIRMED"}


def render(result: Result, view: ViewSettings, max_side_px: int | None = None) -> Array:
    """Render the operator view of `result` as a new RGB uint8 image, with no side above `max_side_px` if given.

    Markers are drawn after downsampling, so they stay legible.
    """
    panes = PANES_BY_MODE[view.mode]
    images: list[Array] = []
    for pane, size in zip(panes, compute_pane_sizes(result, panes, max_side_px), strict=True):
        image = pane.render_image(result, size)
        if view.isotherm != "off" and result.thermal_state is CameraState.LIVE:
            draw_isotherm(image, pane.camera, result, view)
        _draw_marks(image, pane, result, view, [] if images else list_warnings(result, view))
        images.append(image)
    return images[0] if len(images) == 1 else cv2.hconcat(images)


def _draw_marks(image: Array, pane: Pane, result: Result, view: ViewSettings, warnings: list[str]) -> None:
    """Draw the thermal outline, glows, rings, `warnings`, edge arrows, labels and caption on `image`, in place.

    No line crosses a target's box, no ring crosses another, and text and arrows go only where the pane is free.
    The one exception is a warning for which no position is free.
    """
    size, stroke_px = get_image_size(image), get_stroke_width_px(image)
    reported, candidates = locate_targets(result, pane.camera, size)
    rings = [Ring.create(target, stroke_px) for target in reported if view.rings and target.is_in_pane(size)]
    glows = [Ring.create(candidate, stroke_px) for candidate in candidates if view.rings and view.glow]
    boxes = [target.box for target in reported + candidates]
    threshold = get_score_threshold(result.settings.hot_spots.sensitivity)
    has_outline = view.outline and pane.camera is Camera.VISIBLE and result.thermal_state is CameraState.LIVE
    with preserve_boxes(image, boxes), preserve_interiors(image, select_overlapping_rings(rings, rings + glows)):
        with preserve_interiors(image, select_overlapping_rings(glows, glows)):
            if has_outline and (result.aligned or result.alignment.state == "unconfirmed"):
                draw_thermal_outline(image, result)
            for glow in glows:
                draw_glow(image, glow, threshold, is_reported=False)
        for ring in rings if view.glow else ():
            draw_glow(image, ring, threshold, is_reported=True)
        draw_rings(image, rings)

    layout = PaneLayout(size, boxes + [ring.bounds for ring in rings + glows])
    for warning in warnings:
        draw_warning(image, layout, warning)
    markers = [(ring.hot_spot, ring.bounds) for ring in rings]
    for target in reported if view.rings else ():
        if not target.is_in_pane(size) and (arrow_box := draw_edge_arrow(image, layout, target)):
            markers.append((target.hot_spot, arrow_box))
    for hot_spot, marker_box in markers[:MAX_LABEL_COUNT]:
        draw_label(image, layout, hot_spot, marker_box)
    if pane.caption:
        draw_pane_caption(image, layout, pane.caption)


def locate_in_view(result: Result, view: ViewSettings, hot_spot: HotSpot) -> tuple[float, float, float]:
    """Return the (x, y, radius) of `hot_spot` in the first pane that `render` draws.

    All three are in units of the view's height, from its top left corner. The centre is clamped to the pane, and the
    radius is half the longer side of the box.
    """
    if PANES_BY_MODE[view.mode][0].camera is Camera.VISIBLE:
        source, x, y, size = (
            result.visible,
            hot_spot.x,
            hot_spot.y,
            max(hot_spot.right - hot_spot.left, hot_spot.bottom - hot_spot.top),
        )
    else:
        source, x, y, size = result.thermal_grey, hot_spot.thermal_x, hot_spot.thermal_y, max(hot_spot.thermal_size)
    height, width = source.shape[:2]
    return min(max(x + 0.5, 0), width) / height, min(max(y + 0.5, 0), height) / height, size / 2 / height


def list_warnings(result: Result, view: ViewSettings) -> list[str]:
    """Return the banner lines for `result`: camera faults, alignment state, skipped frames, polarity and units."""
    lines = _list_camera_warnings(result)
    if result.usable and not result.alignment.locked:
        lines.append(_ALIGNMENT_WARNINGS.get(result.alignment.state, "ALIGNMENT NOT LOCKED"))
    if result.thermal_state in (CameraState.LOST, CameraState.BLANK) or (
        result.coverage.recent_miss and not result.searched
    ):
        lines.append(
            "ONLY THE VISIBLE IMAGE WAS SEARCHED" if result.visible_searched else "THIS PICTURE WAS NOT SEARCHED"
        )
    if skip_reason := result.coverage.recent_miss:
        skipped_count = result.coverage.skipped_count
        lines.append(f"{skipped_count} FRAME{'S' * (skipped_count != 1)} NOT SEARCHED: {skip_reason.name}")
    if result.polarity_inverted:
        lines.append("THERMAL TAKEN AS BLACK-HOT")
    if view.isotherm == "celsius" and result.thermal_state is CameraState.LIVE and result.celsius is None:
        lines.append("NO ISOTHERM: UNITS NOT DECLARED")
    return lines


def _list_camera_warnings(result: Result) -> list[str]:
    """Return a line for each camera that is not live. One that has never sent a frame is absent, not lost."""
    cameras = (
        (Camera.VISIBLE, result.visible_state, not result.coverage.visible_frames),
        (Camera.THERMAL, result.thermal_state, result.is_visible_only or not result.coverage.thermal_frames),
    )
    return [
        f"{camera.other.name} ONLY" if is_absent and state is CameraState.LOST else f"{camera.name} CAMERA {state.name}"
        for camera, state, is_absent in cameras
        if state is not CameraState.LIVE
    ]


def radio_jpeg(result: Result, view: ViewSettings) -> bytes:
    """Encode the operator view as a JPEG within `view.jpeg_max_side_px` and `view.jpeg_max_kb` (1 kB = 1,000 bytes).

    The quality is lowered first, and then the resolution, until the JPEG fits.
    """
    max_bytes, side_px = 1000 * view.jpeg_max_kb, view.jpeg_max_side_px
    while True:
        bgr = cv2.cvtColor(render(result, view, side_px), cv2.COLOR_RGB2BGR)
        for quality in JPEG_QUALITIES:
            jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
            if jpeg.size <= max_bytes:
                return jpeg.tobytes()
        side_px = int(max(bgr.shape[:2]) * 0.9 * (max_bytes / jpeg.size) ** 0.5)
