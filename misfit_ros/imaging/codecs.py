"""In-memory decoding and encoding of JPEG, PNG, TIFF, BMP, PPM and WebP images."""

import io
import sys
import warnings

import cv2
import numpy as np
from PIL import Image

from misfit_ros.errors import ImageError
from misfit_ros.frames import Array, Size
from misfit_ros.imaging.limits import MAX_PIXELS, check_image_size

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

JPEG_MAGIC = b"\xff\xd8\xff"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP")
ORIENTATION_TAG = 0x0112
MAX_MISSING_PIXEL_FRACTION = 0.01
"""Maximum fraction of pixels that a truncated JPEG may lack. Some cameras omit the last few."""
_STRIP_ROW_COUNT = 16
_JPEG_END_MARKER, _JPEG_FILL_VALUE = b"\xff\xd9", 128

warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow mostly parses headers here; faults raise ImageError


def read_image_size(data: bytes) -> Size:
    """Return (width, height) from the header of an encoded image, without decoding pixels."""
    return _open_image(io.BytesIO(data)).size


def decompress_image(data: bytes) -> Array:
    """Decode an encoded image to grey or BGR at its stored bit depth, and apply its EXIF orientation.

    Raises ImageError if the image is corrupt, too large, or truncated beyond repair.
    """
    file = _open_image(stream := io.BytesIO(data))
    width, height = file.size
    check_image_size(width, height)
    is_truncated = data.startswith(JPEG_MAGIC) and data.find(_JPEG_END_MARKER, stream.tell()) < 0
    orient_manually = is_truncated or file.format == "PNG"  # OpenCV 4.5 ignores a PNG's EXIF orientation
    try:
        if file.format == "TIFF" and file.mode[0] == "I":
            # OpenCV rejects some integer TIFFs, and OpenCV 4.5 reads signed ones as floats.
            image = np.asarray(file)
            return image.astype(image.dtype.newbyteorder("="))
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION * orient_manually
        decoded = cv2.imdecode(np.frombuffer(data + _JPEG_END_MARKER * is_truncated, np.uint8), flags)
        if is_truncated and decoded is not None:
            decoded = _repair_truncated_jpeg(decoded)
        if decoded is not None:
            # If a PNG's header has no EXIF, getexif() would decode the whole image to look for it.
            return apply_exif_orientation(
                decoded, file.getexif().get(ORIENTATION_TAG, 1) if orient_manually and "exif" in file.info else 1
            )
    except (cv2.error, OSError, ValueError, SyntaxError):
        pass
    raise ImageError(f"the {width}x{height} image is damaged or cut off after {len(data)} bytes")


def swap_red_and_blue(image: Array) -> Array:
    """Convert a BGR `image` to RGB in place, and return it. A grey image is returned unchanged.

    Converting in strips avoids a second full-size buffer, whose page faults cost as much as the conversion.
    """
    for row in range(0, len(image) * (image.ndim == 3), _STRIP_ROW_COUNT):
        strip = image[row : row + _STRIP_ROW_COUNT]
        cv2.cvtColor(strip, cv2.COLOR_BGR2RGB, strip)
    return image


def apply_exif_orientation(image: Array, orientation: object) -> Array:
    """Rotate and flip `image` upright according to an EXIF `orientation` of 1 to 8. Other values change nothing."""
    image = image.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else image
    row_step, column_step = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(image[::row_step, ::column_step])


def _open_image(stream: io.BytesIO) -> Image.Image:
    """Parse the image header with Pillow, converting its exceptions to ImageError."""
    try:
        return Image.open(stream, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ImageError(f"the image exceeds the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (OSError, ValueError) as error:
        raise ImageError(
            f"the data ({len(stream.getvalue())} bytes) is not a complete {', '.join(FORMATS)} image"
        ) from error


def _repair_truncated_jpeg(image: Array) -> Array | None:
    """Replace the grey fill at the end of a truncated JPEG, in place, with the last valid pixel of each column.

    Returns None if more than MAX_MISSING_PIXEL_FRACTION or a whole column is missing, or the height is under 64.
    """
    fill_mask = (np.atleast_3d(image) == _JPEG_FILL_VALUE).all(axis=2)
    missing_mask = np.logical_and.accumulate(fill_mask[::-1], axis=0)[::-1]  # fill that reaches the bottom row
    if missing_mask.mean() > MAX_MISSING_PIXEL_FRACTION or len(image) < 64 or missing_mask[0].any():
        return None
    rows, columns = np.nonzero(missing_mask)
    image[rows, columns] = image[missing_mask.argmax(axis=0)[columns] - 1, columns]
    return image


def compress_image(image: Array, suffix: str) -> Array:
    """Encode an RGB or grey `image` in the format of the file `suffix`, and return the bytes as a uint8 array.

    Signed integer images are always encoded as TIFF.
    """
    if image.dtype.kind == "i":  # OpenCV 4.5 would clip it to 8 bits
        Image.fromarray(image.astype(np.int32)).save(file := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
        return np.frombuffer(file.getvalue(), np.uint8)
    pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    return cv2.imencode(suffix, pixels)[1].ravel()


def is_upright(data: bytes) -> bool:
    """Return whether an encoded image has the default EXIF orientation, and so needs no rotation or flip."""
    return Image.open(io.BytesIO(data), formats=FORMATS).getexif().get(ORIENTATION_TAG, 1) == 1
