"""Panes, the base images that each view mode places side by side before overlays are drawn."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from misfit_ros.frames import Array, Camera, Size, get_image_size
from misfit_ros.imaging.resizing import resize_image
from misfit_ros.pipeline import Result
from misfit_ros.views.palettes import apply_palette, render_attention_map

MIN_PANE_HEIGHT_PX = 240
"""Smaller images are upsampled to this height, to leave room for text."""
MAX_ROW_WIDTH_PX = 1920
"""Maximum total width of a multi-pane view, unless the visible image alone is wider."""
CHECKERBOARD_ROW_COUNT = 8


@dataclass(frozen=True)
class Pane:
    """One image of a view mode: how to render it at a given size, and its caption."""

    camera: Camera
    """The camera whose field of view the pane shows."""
    render_image: Callable[[Result, Size], Array]
    caption: str = ""


def compute_pane_sizes(result: Result, panes: tuple[Pane, ...], max_side_px: int | None) -> list[Size]:
    """Return a (width, height) for each pane, with a common height and each source's aspect ratio.

    The height is that of the tallest source, subject to MIN_PANE_HEIGHT_PX, MAX_ROW_WIDTH_PX and `max_side_px`, which
    limits the whole row.
    """
    source_sizes = [
        get_image_size(result.visible if pane.camera is Camera.VISIBLE else result.thermal_grey) for pane in panes
    ]
    aspect_ratios = [width / height for width, height in source_sizes]
    height = max(MIN_PANE_HEIGHT_PX, *(height for _, height in source_sizes))
    if len(panes) == 1 and panes[0].camera is Camera.THERMAL:
        height = max(height, 2 * MIN_PANE_HEIGHT_PX)
    if len(panes) > 1:
        height = min(height, int(max(MAX_ROW_WIDTH_PX, result.visible.shape[1]) / sum(aspect_ratios)))
    if max_side_px:
        height = min(height, max_side_px, int(max_side_px / sum(aspect_ratios) + 1e-6))
    return [(max(int(height * aspect_ratio + 1e-6), 1), max(height, 1)) for aspect_ratio in aspect_ratios]


def _render_fused(result: Result, size: Size) -> Array:
    return result.fusion.render_at_size(size) if result.fusion else resize_image(result.fused, size)


def _render_visible(result: Result, size: Size) -> Array:
    return resize_image(result.visible, size)


def _create_thermal_pane(palette: str, caption: str = "") -> Pane:
    return Pane(
        Camera.THERMAL, lambda result, size: apply_palette(resize_image(result.thermal_grey, size), palette), caption
    )


def _render_visible_attention(result: Result, size: Size) -> Array:
    return render_attention_map(_render_visible(result, size), result.attention_visible)


def _render_thermal_attention(result: Result, size: Size) -> Array:
    return render_attention_map(result.mesh.warp_image(result.thermal_grey, size), result.attention_thermal)


def _render_checkerboard(result: Result, size: Size) -> Array:
    """Render a checkerboard of visible and aligned thermal squares, across which edges are continuous if aligned."""
    x, y = result.mesh.compute_remap_coordinates(size)
    square_px = max(size[1] // CHECKERBOARD_ROW_COUNT, 1)
    columns, rows = (np.arange(length) // square_px % 2 == 1 for length in size)
    thermal_mask = (rows[:, None] ^ columns) & (result.mesh.compute_edge_distance_px(x, y) >= 0)
    thermal = apply_palette(
        cv2.remap(result.thermal_grey, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE), "white_hot"
    )
    return cv2.copyTo(thermal, thermal_mask.view(np.uint8), _render_visible(result, size))


PANES_BY_MODE: dict[str, tuple[Pane, ...]] = {
    "fused": (Pane(Camera.VISIBLE, _render_fused),),
    "visible": (Pane(Camera.VISIBLE, _render_visible),),
    "white_hot": (_create_thermal_pane("white_hot"),),
    "black_hot": (_create_thermal_pane("black_hot"),),
    "iron": (_create_thermal_pane("iron"),),
    "side_by_side": (Pane(Camera.VISIBLE, _render_visible, "visible"), _create_thermal_pane("white_hot", "thermal")),
    "attention": (
        Pane(Camera.VISIBLE, _render_visible_attention, "visible attention"),
        Pane(Camera.VISIBLE, _render_thermal_attention, "thermal attention"),
    ),
    "alignment": (Pane(Camera.VISIBLE, _render_checkerboard, "alignment check"),),
}
"""The panes of each `view.mode`, from left to right."""
