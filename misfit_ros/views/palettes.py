"""Colour maps for single-channel images: thermal palettes and attention heat maps."""

from functools import cache

import cv2
import numpy as np

from misfit_ros.frames import Array, get_image_size

_IRON_COLOURS = (0, 0, 10), (40, 0, 120), (150, 0, 155), (215, 50, 70), (245, 120, 0), (255, 200, 10), (255, 255, 245)


def apply_palette(grey: Array, palette: str) -> Array:
    """Convert a white-hot uint8 image to RGB with the palette "white_hot", "black_hot", "iron" or "turbo"."""
    if palette in ("white_hot", "black_hot"):
        return cv2.cvtColor(grey if palette == "white_hot" else ~grey, cv2.COLOR_GRAY2RGB)
    return cv2.applyColorMap(grey, _build_lookup_table(palette))


def render_attention_map(image: Array, attention: Array) -> Array:
    """Blend a uint8 attention map of any size over a grey copy of `image`, from blue (0) to red (255).

    The colour scale is fixed, not normalised to the map.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    return cv2.addWeighted(
        apply_palette(cv2.resize(attention, get_image_size(image)), "turbo"),
        0.6,
        apply_palette(grey, "white_hot"),
        0.4,
        0,
    )


@cache
def _build_lookup_table(palette: str) -> Array:
    """Build the 256 x 1 x 3 RGB lookup table of the "turbo" or "iron" palette, ordered from cold to hot."""
    levels = np.arange(256, dtype=np.uint8)
    if palette == "turbo":
        return cv2.cvtColor(cv2.applyColorMap(levels[:, None], cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    channels = [
        np.interp(levels, np.linspace(0, 255, len(_IRON_COLOURS)), channel) for channel in np.transpose(_IRON_COLOURS)
    ]
    return np.stack(channels, axis=-1).round().astype(np.uint8)[:, None]
