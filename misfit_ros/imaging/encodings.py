"""Conversion of messages, files and arrays to pipeline input: RGB uint8 for visible, one channel for thermal."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Camera, get_image_size
from misfit_ros.imaging import transport
from misfit_ros.imaging.bit_depth import BitDepthEstimator, is_byte_swapped
from misfit_ros.imaging.codecs import JPEG_MAGIC, decompress_image, read_image_size, swap_red_and_blue
from misfit_ros.imaging.limits import check_image_size
from misfit_ros.imaging.palettes import remove_palette
from misfit_ros.imaging.raw import DTYPES_BY_CV_DEPTH, PIXEL_FORMATS, RawImage

log = logging.getLogger(__name__)

WarningCallback = Callable[[str], None]
STACKED_FRAME_SIZE = (256, 384)
"""Frame size of the Topdon TC001 and InfiRay P2 Pro: a preview above 16-bit temperatures, all labelled YUYV."""


@lru_cache(maxsize=32)
def warn_once(text: str) -> None:
    """Log `text` as a warning, unless it is among the 32 most recently used warnings."""
    log.warning(text)


def decode_message(
    message: Any, camera: Camera, report: WarningCallback = warn_once, depth: BitDepthEstimator | None = None
) -> Array:
    """Decode an Image or CompressedImage message, from rclpy or rosbags, to the pipeline's format for `camera`.

    `report` receives warnings about images that are degraded but usable. `depth` holds the bit depth of a 16-bit
    visible stream between calls. Raises ImageError if the image is unusable.
    """
    pixels = extract_pixels(message, camera)
    if camera is Camera.THERMAL and hasattr(message, "format") and (loss := transport.describe_bit_depth_loss(message)):
        report(loss)
    return convert_for_camera(pixels, camera, report, depth)


def extract_pixels(message: Any, camera: Camera = Camera.VISIBLE) -> Array:
    """Return the pixels of an Image or CompressedImage message as grey or RGB, at their stored bit depth.

    The result is a view of `message.data` if no conversion is needed.
    """
    data = np.frombuffer(message.data, np.uint8)
    if not hasattr(message, "format"):
        encoding = message.encoding.strip().lower()
        raw = RawImage(encoding, message.width, message.height, message.step, bool(message.is_bigendian), data)
    elif message.format.strip().lower() == "zstd":
        raw = transport.decode_zstd_payload(data.tobytes())
    else:
        return transport.decode_payload(message.format.lower(), data.tobytes())
    return _decode_raw_image(raw, camera)


def decode_file(data: bytes, camera: Camera) -> Array:
    """Decode the contents of an image file to the pipeline's format for `camera`."""
    return convert_for_camera(swap_red_and_blue(decompress_image(data)), camera)


def validate_image(image: object, camera: Camera) -> Array:
    """Validate a caller's array and convert it to the pipeline's format for `camera`.

    Raises an ImageError that states the expected type, shape or dtype.
    """
    if not isinstance(image, np.ndarray):
        raise ImageError(f"{camera.value} must be a numpy array, or None for a lost camera, not {type(image).__name__}")
    pixels = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ImageError(f"{camera.value} must have the shape (height, width) or (height, width, 3), not {image.shape}")
    check_image_size(*get_image_size(pixels))
    if camera is Camera.VISIBLE and pixels.dtype.str[1:] not in ("u1", "u2"):
        raise ImageError(f"visible must be RGB uint8 from 0 to 255, not {pixels.dtype}")
    if camera is Camera.VISIBLE and pixels.ndim == 2 and pixels.itemsize > 1:
        raise ImageError("visible must be RGB uint8, not one channel of 16 bits; are the two arrays swapped?")
    if pixels.dtype.kind not in "uif" or (pixels.ndim == 3 and pixels.dtype.str[1:] not in ("u1", "u2", "f4")):
        raise ImageError(f"thermal must be one channel of integers or floats, not {image.shape} of {pixels.dtype}")
    return convert_for_camera(np.asarray(pixels, pixels.dtype.newbyteorder("=")), camera)


def convert_for_camera(
    pixels: Array, camera: Camera, report: WarningCallback = warn_once, depth: BitDepthEstimator | None = None
) -> Array:
    """Convert grey or RGB `pixels` to RGB uint8 for the visible camera, or to one channel for the thermal camera.

    The result is contiguous and writable. `report` receives warnings, and `depth` holds the bit depth of a 16-bit
    visible stream between calls.
    """
    image = (
        _convert_visible(pixels, depth or BitDepthEstimator())
        if camera is Camera.VISIBLE
        else _convert_thermal(pixels, report)
    )
    return np.require(image, requirements=("C", "W", "A"))


def get_ros_encoding(image: Array) -> str:
    """Return the sensor_msgs/Image encoding of a grey or RGB array, such as `rgb8`, `mono16` or `32FC1`."""
    if image.dtype.kind == "u":
        return f"{'rgb' if image.ndim == 3 else 'mono'}{8 * image.itemsize}"
    return next(f"{name.upper()}C1" for name, dtype in DTYPES_BY_CV_DEPTH.items() if image.dtype == dtype)


def _decode_raw_image(raw: RawImage, camera: Camera) -> Array:
    """Decode `raw` to grey or RGB, allowing for JPEG data under a raw encoding and for stacked thermal frames."""
    if raw.data[:3].tobytes() == JPEG_MAGIC:  # usb_cam's raw_mjpeg mode labels JPEG data with a raw encoding
        with suppress(ImageError):
            read_image_size(raw.data.tobytes())
            return transport.decode_payload("", raw.data.tobytes())
    is_packed_yuv = raw.encoding in PIXEL_FORMATS and PIXEL_FORMATS[raw.encoding].channels == 2
    if camera is Camera.THERMAL and is_packed_yuv and (raw.width, raw.height) == STACKED_FRAME_SIZE:
        return raw.read_samples(PIXEL_FORMATS[raw.encoding]).view("<u2")[raw.height // 2 :, :, 0]
    return raw.decode_pixels()


def _convert_visible(pixels: Array, depth: BitDepthEstimator) -> Array:
    """Convert 8-bit or 16-bit grey or RGB `pixels` to RGB uint8."""
    if pixels.dtype == np.uint16:
        pixels = depth.convert_to_uint8(pixels)
    if pixels.dtype != np.uint8:
        raise ImageError(f"the visible image has dtype {pixels.dtype}, not uint8 or uint16; are the cameras swapped?")
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def _convert_thermal(pixels: Array, report: WarningCallback) -> Array:
    """Convert `pixels` to one channel of thermal intensity, correcting byte order and inverting any palette."""
    if pixels.ndim == 2:
        if pixels.dtype == np.uint16 and is_byte_swapped(pixels):
            report("the 16-bit thermal values have the wrong byte order, so their bytes were swapped")
            return pixels.byteswap()
        if pixels.dtype.str[1:] in ("u1", "u2", "i2", "i4", "f4"):
            return pixels
        with np.errstate(over="ignore", invalid="ignore"):
            return pixels.astype(np.float32)
    if pixels.dtype != np.uint8:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    if get_image_size(pixels) == STACKED_FRAME_SIZE:
        report("the driver converted a stacked 256x384 thermal frame to colour, losing its temperatures; send YUYV")
        pixels = pixels[: len(pixels) // 2]
    return remove_palette(pixels, report)
