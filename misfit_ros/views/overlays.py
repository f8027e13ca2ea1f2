"""Overlays drawn in place on a pane: the isotherm, and the outline of the thermal field of view."""

import math
from dataclasses import replace

import cv2
import numpy as np

from misfit_ros.frames import Array, Camera, get_image_size
from misfit_ros.pipeline import Result
from misfit_ros.settings.view import ViewSettings
from misfit_ros.views.text import BLACK, WHITE, get_stroke_width_px

ISOTHERM_COLOUR = (255, 0, 200)
_DASHES_PER_SIDE = 24
_UNIT_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
_UNIT_DASH_ENDS = np.concatenate(
    np.linspace(_UNIT_CORNERS[:-1], _UNIT_CORNERS[1:], 2 * _DASHES_PER_SIDE, endpoint=False, axis=1)
)


def draw_isotherm(image: Array, camera: Camera, result: Result, view: ViewSettings) -> None:
    """Tint the pixels of `image` whose thermal level or temperature reaches the isotherm threshold in `view`.

    `image` shows the field of view of `camera`. A Celsius isotherm draws nothing if thermal units are not declared.
    """
    if view.isotherm == "level":
        above_threshold = result.thermal_grey >= 255 * view.isotherm_level
    elif result.celsius is not None:
        above_threshold = result.celsius >= view.isotherm_celsius
    else:
        return
    mask: Array = above_threshold.view(np.uint8) * np.uint8(255)
    thermal_extent_px = (
        np.ptp(result.mesh.nodes.reshape(-1, 2), axis=0).max() if camera is Camera.VISIBLE else max(mask.shape)
    )
    downsample_factor = math.ceil(thermal_extent_px / max(image.shape[:2]) - 0.01)
    if downsample_factor > 1:  # dilate, or downsampling could drop a single-pixel target
        mask = cv2.dilate(mask, np.ones((downsample_factor + 1, downsample_factor + 1), np.uint8))
    mask = (
        result.mesh.warp_image(mask, get_image_size(image))
        if camera is Camera.VISIBLE
        else cv2.resize(mask, get_image_size(image))
    )
    rows, columns = np.divmod(np.flatnonzero(mask > 63), image.shape[1])
    image[rows, columns] = image[rows, columns] // 4 + np.array(ISOTHERM_COLOUR) * 3 // 4


def draw_thermal_outline(image: Array, result: Result) -> None:
    """Draw the thermal image's border as a dashed line on `image`, which shows the visible camera's field of view.

    The line ignores the alignment's corrections at people, and is not antialiased, because both are slow.
    """
    alignment, stroke_px = replace(result.alignment, anchors=None), get_stroke_width_px(image)
    points = alignment.to_visible(_UNIT_DASH_ENDS * get_image_size(result.thermal_grey) - 0.5)
    points = (points + 0.5) * get_image_size(image) / get_image_size(result.visible) - 0.5
    dashes = np.rint(np.fmin(np.fmax(points, -1e5), 1e5)).astype(np.int32).reshape(-1, 2, 2)  # NaN becomes -1e5
    for offset_px in range(2 * stroke_px):  # adjacent 1 px lines are quicker than one thick line
        cv2.polylines(image, list(dashes + offset_px), False, WHITE if offset_px < stroke_px else BLACK)
