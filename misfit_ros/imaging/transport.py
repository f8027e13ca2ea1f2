"""Decoding of the sensor_msgs/CompressedImage payloads that image_transport plugins produce."""

import struct
import zlib
from typing import Any

import numpy as np

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array
from misfit_ros.imaging.codecs import JPEG_MAGIC, ZSTD_MAGIC, decompress_image, zstd
from misfit_ros.imaging.limits import MAX_IMAGE_BYTES, check_image_size
from misfit_ros.imaging.raw import PIXEL_FORMATS, RawImage, convert_to_rgb

LOSSLESS_RECORDING_HINT = "Record the raw topic, or set the compressed transport's format to png"
_ZSTD_HEADER = struct.Struct("<IIBII")
_DEPTH_HEADER = struct.Struct("<iff")


def decode_zstd_payload(data: bytes) -> RawImage:
    """Decompress a payload of the `zstd` transport. Older releases of that plugin write gzip, which is accepted."""
    try:
        height, width, is_bigendian, step, name_length = _ZSTD_HEADER.unpack_from(data)
        check_image_size(width, height)
        data_offset = _ZSTD_HEADER.size + name_length
        compressed = data[data_offset:]
        decompressor = zstd.ZstdDecompressor() if compressed.startswith(ZSTD_MAGIC) else zlib.decompressobj(wbits=47)
        max_row_bytes = min(max(step, 1), 16 * width + 4096)
        pixels = decompressor.decompress(
            compressed, min(3 * max_row_bytes * height, MAX_IMAGE_BYTES)
        )  # nv24 has three planes
    except (struct.error, zlib.error, zstd.ZstdError) as error:
        raise ImageError(f"the zstd image is damaged: {error}") from error
    encoding = data[_ZSTD_HEADER.size : data_offset].decode(errors="replace").lower()
    return RawImage(encoding, width, height, step, bool(is_bigendian), np.frombuffer(pixels, np.uint8))


def decode_payload(format: str, data: bytes) -> Array:
    """Decode the `data` of a CompressedImage to grey or RGB.

    `format` is in lower case, and is "ORIGINAL; CODEC compressed STORED", only a codec, or empty. ORIGINAL and STORED
    are the encodings before and after the plugin's colour conversion.
    """
    original_encoding = format.partition(";")[0].strip()
    if "compresseddepth" in format:
        return _decode_depth_payload(format, data)
    try:
        samples = decompress_image(data)
    except ImageError as error:
        raise ImageError(f"{error} (format {format!r})" if format else str(error)) from error
    _, plugin, stored_encoding = (part.strip() for part in format.partition(" compressed"))
    is_unconverted = plugin and stored_encoding in ("", original_encoding)
    if samples.ndim == 2:
        is_bayer = (
            is_unconverted
            and original_encoding.startswith("bayer")
            and original_encoding in PIXEL_FORMATS
            and samples.dtype.kind == "u"
        )
        return convert_to_rgb(samples, PIXEL_FORMATS[original_encoding]) if is_bayer else samples
    if is_unconverted and original_encoding.startswith("rgb") and "tiff" in format:
        # The plugin passes RGB to OpenCV's TIFF encoder as if it were BGR.
        return samples
    return convert_to_rgb(samples, PIXEL_FORMATS["bgr8"])


def describe_bit_depth_loss(message: Any) -> str | None:
    """Return a warning if a CompressedImage's transport has degraded its thermal values, and None otherwise."""
    format = message.format.lower()
    pixel_format = PIXEL_FORMATS.get(format.partition(";")[0].strip())
    if "compresseddepth" in format:
        return (
            f"thermal was sent as compressedDepth, which zeroes every value beyond its depth_max. "
            f"{LOSSLESS_RECORDING_HINT}"
        )
    if pixel_format and pixel_format.dtype != "u1" and bytes(message.data[:3]) == JPEG_MAGIC:
        return (
            f"thermal depth was lost when it was sent as 8-bit JPEG ({format!r}): little contrast is left, "
            f"and no temperatures. {LOSSLESS_RECORDING_HINT}"
        )
    return None


def _decode_depth_payload(format: str, data: bytes) -> Array:
    """Decode a compressedDepth PNG payload. For 32FC1, invert its inverse-depth quantisation; zeros become NaN."""
    if "rvl" in format:
        raise ImageError(
            f"compressedDepth with rvl is for depth cameras and is not supported. {LOSSLESS_RECORDING_HINT}"
        )
    values = decompress_image(data[_DEPTH_HEADER.size :])
    if not values.any():
        raise ImageError(
            f"compressedDepth zeroed every pixel, because all exceed its depth_max. {LOSSLESS_RECORDING_HINT}"
        )
    if not format.startswith("32f"):
        return values
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    return scale / np.where(values > 0, values.astype(np.float32) - offset, np.float32("nan"))
