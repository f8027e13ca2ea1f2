"""Drawing of text on opaque boxes, legible on any background and scaled with the image size."""

from functools import lru_cache

import cv2
import numpy as np

from misfit_ros.frames import Array

Colour = tuple[int, int, int]
BLACK, WHITE, AMBER = (0, 0, 0), (255, 255, 255), (255, 190, 0)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_CACHE_SIZE = 128


def get_stroke_width_px(image: Array) -> int:
    """Return the line width for drawing on `image`. All marker and text sizes are multiples of it."""
    return max(round(min(image.shape[:2]) / 500), 1)


def measure_text_box(image: Array, text: str) -> tuple[int, int]:
    """Return the (width, height) in pixels of the box that `draw_text_box` draws for `text` on `image`."""
    return _measure_text_box(text, get_stroke_width_px(image))


def draw_text_box(
    image: Array, text: str, left: int, top: int, colour: Colour = WHITE, background: Colour = BLACK
) -> None:
    """Draw `text` in place on a filled rectangle whose top left corner is at the non-negative (`left`, `top`)."""
    tile = _render_text_box(text, get_stroke_width_px(image), colour, background)
    window = image[top : top + tile.shape[0], left : left + tile.shape[1]]
    window[:] = tile[: window.shape[0], : window.shape[1]]


def draw_caption(image: Array, text: str) -> None:
    """Draw `text` in the bottom left corner of `image`, in place."""
    draw_text_box(image, text, 0, max(image.shape[0] - measure_text_box(image, text)[1], 0))


@lru_cache(maxsize=_CACHE_SIZE)
def _measure_text_box(text: str, stroke_px: int) -> tuple[int, int]:
    return cv2.getTextSize(text, _FONT, 0.45 * stroke_px, stroke_px)[0][0] + 6 * stroke_px, 17 * stroke_px


@lru_cache(maxsize=_CACHE_SIZE)
def _render_text_box(text: str, stroke_px: int, colour: Colour, background: Colour) -> Array:
    """Render `text` on a filled rectangle. The result is cached, because most text repeats from frame to frame."""
    width, height = _measure_text_box(text, stroke_px)
    tile = np.full((height, width, 3), background, np.uint8)
    cv2.putText(tile, text, (3 * stroke_px, 13 * stroke_px), _FONT, 0.45 * stroke_px, colour, stroke_px, cv2.LINE_AA)
    return tile
