"""Application of the `thermal.` settings to an image: telemetry rows, polarity, range and temperature units."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, get_image_size
from misfit_ros.imaging.tone_mapping import ToneCurve, ToneMapper
from misfit_ros.settings.thermal import ThermalSettings

log = logging.getLogger(__name__)

SENSOR_HEIGHT_BY_WIDTH = {80: 60, 160: 120, 320: 256, 640: 512}
"""Native height for each width, for sensors that can append up to four telemetry rows."""


def crop_telemetry_rows(image: Array, settings: ThermalSettings) -> Array:
    """Return a view of `image` without the top and bottom rows that `settings` declares as telemetry."""
    top, bottom = settings.crop_top_rows, settings.crop_bottom_rows
    if top + bottom >= len(image):
        raise ImageError(
            f"thermal.crop_top_rows and thermal.crop_bottom_rows remove all {len(image)} rows of the thermal image"
        )
    return image[top : len(image) - bottom]


def warn_on_settings_mismatch(
    image: Array, settings: ThermalSettings, report: Callable[[str], None] = log.warning
) -> None:
    """Call `report` if the cropped `image` appears to have telemetry rows, or is 8-bit but `settings` needs more."""
    width, height = get_image_size(image)
    if 0 < (extra_rows := height - SENSOR_HEIGHT_BY_WIDTH.get(width, height)) <= 4:
        report(
            f"thermal is {width}x{height}, so {extra_rows} rows are probably telemetry. "
            f"Set thermal.crop_bottom_rows or thermal.crop_top_rows to {extra_rows}"
        )
    if image.dtype == np.uint8 and (settings.celsius_per_count or settings.range != "auto"):
        report("thermal has only 8 bits, so it gives no temperatures and thermal.range does not apply")


def is_polarity_unknown(image: Array, settings: ThermalSettings) -> bool:
    """Return whether polarity must be estimated, which is the case for 8-bit images with `thermal.polarity` auto.

    Images of more than 8 bits are white-hot unless declared otherwise.
    """
    return settings.polarity == "auto" and image.dtype == np.uint8


def get_raw_data_settings(settings: ThermalSettings, raw_units: str) -> ThermalSettings:
    """Return `settings` adapted to a file's embedded raw data, whose `raw_units` are `counts` or `celsius`.

    Raw data is always white-hot: a declared polarity applies only to the file's rendered image.
    """
    settings = replace(settings, polarity="white_hot")
    return replace(settings, celsius_per_count=1.0, celsius_at_zero=0.0) if raw_units == "celsius" else settings


def convert_to_grey(image: Array, settings: ThermalSettings, mapper: ToneMapper, stamp_ns: int) -> Array:
    """Convert a thermal image to white-hot uint8, with a fixed range or the adaptive tone `mapper`.

    An 8-bit image has already been tone-mapped by the camera, so only its polarity is corrected.
    """
    is_black_hot = settings.polarity == "black_hot"
    if image.dtype == np.uint8:
        return ~image if is_black_hot else image
    if settings.range == "fixed":
        range_limits = np.array([settings.range_min, settings.range_max])
        if settings.celsius_per_count:
            range_limits = (range_limits - settings.celsius_at_zero) / settings.celsius_per_count
        return ToneCurve(range_limits, np.array([255, 0] if is_black_hot else [0, 255])).map_image(image)
    if is_black_hot:
        image = -image if image.dtype.kind == "f" else ~image
    return mapper.map_image(image, stamp_ns, hold=settings.range == "hold")


def convert_to_celsius(image: Array, settings: ThermalSettings) -> Array | None:
    """Convert a thermal image to float32 Celsius, or return None if `settings` declares no units.

    Also returns None for an 8-bit image, which has lost its units to contrast stretching or JPEG compression.
    """
    if not settings.celsius_per_count or image.dtype == np.uint8:
        return None
    return image.astype(np.float32) * np.float32(settings.celsius_per_count) + np.float32(settings.celsius_at_zero)
