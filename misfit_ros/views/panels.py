"""A tiled panel of the two input images, the fused image and the two attention maps."""

import cv2

from misfit_ros.frames import Array
from misfit_ros.imaging.resizing import letterbox_image, resize_image
from misfit_ros.views.palettes import apply_palette, render_attention_map
from misfit_ros.views.text import draw_caption


def render_panel(
    visible: Array,
    thermal_grey: Array,
    fused: Array,
    attention_visible: Array,
    attention_thermal: Array,
    width_px: int = 1280,
) -> Array:
    """Render the fused image at double size between the inputs (left) and the uint8 attention maps (right).

    The panel's width and height are even, as video encoders require, and depend only on `width_px` and the shape of
    `fused`.
    """
    tile_size = width_px // 4, max(round(width_px / 4 * fused.shape[0] / fused.shape[1]), 1)
    background = resize_image(fused, tile_size)
    tiles = {
        "visible": resize_image(visible, tile_size),
        "thermal": letterbox_image(apply_palette(thermal_grey, "white_hot"), tile_size),
        "fused": resize_image(fused, (2 * tile_size[0], 2 * tile_size[1])),
        "visible attention": render_attention_map(background, attention_visible),
        "thermal attention": render_attention_map(background, attention_thermal),
    }
    for name, image in tiles.items():
        draw_caption(image, name)
    images = list(tiles.values())
    return cv2.hconcat([cv2.vconcat(images[:2]), images[2], cv2.vconcat(images[3:])])
