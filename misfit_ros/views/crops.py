"""Magnified crops of one hot spot from the visible, thermal and fused images."""

from collections.abc import Callable

import cv2
import numpy as np

from misfit_ros.frames import Array, CameraState, get_image_size
from misfit_ros.hot_spots import HotSpot
from misfit_ros.pipeline import Result
from misfit_ros.views.rings import get_ring_colour
from misfit_ros.views.text import BLACK

CROP_TO_TARGET_RATIO = 4
"""Side of a crop as a multiple of the longer side of the hot spot's box."""
MIN_CROP_THERMAL_PX = 40
MIN_CROP_VISIBLE_PX = 96
"""Minimum side of the crop of a visible-only hot spot, whose box may cover just one piece of clothing."""
ALERT_SIDE_RANGE_PX, MAX_ALERT_BYTES = (96, 256), 12_000
_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
_BICUBIC_RADIUS_PX = 2
_RowReader = Callable[[int, int], Array]
"""Returns an image's rows from a start row to a stop row."""


def is_in_visible_view(result: Result, hot_spot: HotSpot) -> bool:
    """Return whether the visible camera is live and the hot spot's centre lies inside its image."""
    width, height = get_image_size(result.visible)
    return (
        result.visible_state is CameraState.LIVE
        and -0.5 <= hot_spot.x < width - 0.5
        and -0.5 <= hot_spot.y < height - 0.5
    )


def _is_in_thermal_view(result: Result, hot_spot: HotSpot) -> bool:
    """Return whether thermal detected the hot spot, or is live and has its centre inside its image."""
    width, height = get_image_size(result.thermal_grey)
    return hot_spot.sensor != "visible" or (
        result.thermal_state is CameraState.LIVE
        and -0.5 <= hot_spot.thermal_x < width - 0.5
        and -0.5 <= hot_spot.thermal_y < height - 0.5
    )


def render_crop_strip(result: Result, hot_spot: HotSpot, side_px: int) -> Array:
    """Render visible, thermal and fused crops of the same ground area side by side, each `side_px` square.

    Pixels outside a camera's image are black.
    """
    get_fused_rows = result.fusion.get_rows if result.fusion else _create_row_reader(result.fused)
    readers = [_create_row_reader(result.visible), None, get_fused_rows]
    return cv2.hconcat(_render_crops(result, hot_spot, side_px, readers))


def encode_alert_jpeg(result: Result, hot_spot: HotSpot) -> bytes:
    """Encode a hot spot's visible and thermal crops as one JPEG of at most MAX_ALERT_BYTES.

    A camera's crop is omitted if the hot spot is outside its image. Crops have the resolution of the finer camera,
    limited to ALERT_SIDE_RANGE_PX, so only a large target is downsampled.
    """
    in_visible_view, (span_px, _) = is_in_visible_view(result, hot_spot), _compute_crop_lengths_px(hot_spot)
    readers: list[_RowReader | None] = [_create_row_reader(result.visible)]
    if hot_spot.sensor == "visible":
        native_side_px = span_px
    else:
        native_side_px = span_px * max(_linearize_alignment(result, hot_spot)[1] * in_visible_view, 1)
        readers *= in_visible_view
    readers += [None] * _is_in_thermal_view(result, hot_spot)
    crops = _render_crops(result, hot_spot, round(np.clip(native_side_px, *ALERT_SIDE_RANGE_PX)), readers)
    bgr = cv2.cvtColor(cv2.hconcat(crops), cv2.COLOR_RGB2BGR)
    jpegs = (cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1] for quality in (85, 65, 45, 25, 10, 2))
    return next(jpeg for jpeg in jpegs if jpeg.size <= MAX_ALERT_BYTES).tobytes()


def _create_row_reader(image: Array) -> _RowReader:
    return lambda start_row, stop_row: image[start_row:stop_row]


def _compute_crop_lengths_px(hot_spot: HotSpot) -> tuple[float, float]:
    """Return the side of the square to crop around `hot_spot`, and the longer side of its box.

    Both are in visible pixels for a visible-only hot spot, and otherwise in thermal pixels.
    """
    if hot_spot.sensor == "visible":
        box_px = max(hot_spot.right - hot_spot.left, hot_spot.bottom - hot_spot.top)
        return max(CROP_TO_TARGET_RATIO * box_px, MIN_CROP_VISIBLE_PX), box_px
    return max(CROP_TO_TARGET_RATIO * max(hot_spot.thermal_size), MIN_CROP_THERMAL_PX), max(hot_spot.thermal_size)


def _linearize_alignment(result: Result, hot_spot: HotSpot) -> tuple[Array, float]:
    """Linearise the thermal-to-visible mapping at a hot spot, by central differences over its crop.

    Returns the 2 x 2 Jacobian, and the scale in visible pixels per thermal pixel.
    """
    radius_px = max(CROP_TO_TARGET_RATIO * max(hot_spot.thermal_size), MIN_CROP_THERMAL_PX) / 2
    thermal_points = np.array([hot_spot.thermal_x, hot_spot.thermal_y]) + radius_px * np.array(
        [(1, 0), (0, 1), (-1, 0), (0, -1)]
    )
    visible_points = result.alignment.to_visible(thermal_points)
    jacobian = (visible_points[:2] - visible_points[2:]).T / (2 * radius_px)
    return jacobian, float(np.sqrt(abs(np.linalg.det(jacobian))))


def _render_crops(result: Result, hot_spot: HotSpot, side_px: int, readers: list[_RowReader | None]) -> list[Array]:
    """Render one `side_px` square crop per entry of `readers`, with corner brackets around the hot spot.

    Each entry reads an image on the visible grid, or None for the thermal image, whose crop is warped to match.
    """
    span_px, box_px = _compute_crop_lengths_px(hot_spot)
    scale, thermal = 1.0, np.zeros((side_px, side_px), np.uint8)
    if _is_in_thermal_view(result, hot_spot):
        jacobian, thermal_scale = _linearize_alignment(result, hot_spot)
        scale = 1.0 if hot_spot.sensor == "visible" else thermal_scale
        thermal_centre = np.array([hot_spot.thermal_x, hot_spot.thermal_y])
        crop_to_thermal = np.linalg.pinv(jacobian) * scale * span_px / side_px
        thermal = _warp_crop(result.thermal_grey, thermal_centre, crop_to_thermal, side_px)
    visible_centre, crop_to_visible = np.array([hot_spot.x, hot_spot.y]), np.eye(2) * scale * span_px / side_px
    radius_px, height = scale * span_px / 2 + _BICUBIC_RADIUS_PX, len(result.visible)
    start_row = int(np.clip(hot_spot.y - radius_px, 0, height - 1))
    stop_row = int(np.clip(hot_spot.y + radius_px + 1, start_row + 1, height))
    crops = [
        _warp_crop(get_rows(start_row, stop_row), visible_centre - (0, start_row), crop_to_visible, side_px)
        if get_rows
        else cv2.cvtColor(thermal, cv2.COLOR_GRAY2RGB)
        for get_rows in readers
    ]
    bracket_offset_px = side_px * (0.75 * box_px + span_px / 20) / span_px
    brackets = [
        np.rint((side_px - 1) / 2 + bracket_offset_px * corner * [(0.55, 1), (1, 1), (1, 0.55)]).astype(np.int32)
        for corner in _CORNER_SIGNS
    ]
    for crop in crops:
        for colour, thickness in ((BLACK, 3), (get_ring_colour(hot_spot), 1)):
            cv2.polylines(crop, brackets, False, colour, thickness + side_px // 300)
    return crops


def _warp_crop(image: Array, centre: Array, jacobian: Array, side_px: int) -> Array:
    """Sample a `side_px` square around `centre` of `image` with a bicubic affine warp.

    `jacobian` is the 2 x 2 matrix that maps a displacement in the crop to a displacement in `image`.
    """
    matrix = np.column_stack([jacobian, centre - jacobian.sum(axis=1) * (side_px - 1) / 2])
    return cv2.warpAffine(image, matrix, (side_px, side_px), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
